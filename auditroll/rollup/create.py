"""Creates day tables: all of them, or none."""

from datetime import date

from psycopg import errors

from auditroll.days import show_day
from auditroll.db.locks import LONGEST_CHILD_WAIT_MILLIS, keep_maintenance_away, lock_briefly
from auditroll.errors import AuditrollError
from auditroll.rollup import children
from auditroll.rollup.access import read_access
from auditroll.rollup.catalog import DayTable
from auditroll.rollup.job import Job, Table
from auditroll.rollup.master import Tier
from auditroll.rollup.plan import plan_creation
from auditroll.rollup.records import note_move, save_days
from auditroll.rollup.refusals import refuse_long_range
from auditroll.rollup.router import install_router
from auditroll.rollup.strays import move_strays, settle_strays, span, stray_days
from auditroll.rollup.triggers import user_triggers_off


async def create_days(job: Job, wanted: list[date]) -> list[date]:
    async with job.writing(creating=True) as table:
        created = await create_tables(job, table, wanted)
    await settle_strays(job, created)
    return created


async def create_tables(job: Job, table: Table, wanted: list[date]) -> list[date]:
    session, master = table.session, table.master
    missing = plan_creation(table.days, table.time, wanted)
    if missing:
        await refuse_long_range(session, [master.name], len(missing))
        await keep_maintenance_away(session, [master.name])
        (layout,) = await children.read_layouts(table, [master.name])
        carrier, _ = await read_access(table, [])
        last_steps = []
        for done, day in enumerate(missing):
            job.progress(f"Creating {show_day(day)}", done, len(missing))
            name, bounds = master.child(Tier.DETAIL, day), table.time.bounds(day)
            try:
                await session.run_all(layout.create(name, bounds, inheriting=not master.native))
            except (errors.DuplicateTable, errors.DuplicateObject):
                raise AuditrollError(
                    f"{name.table} already exists, but is not a child of {master.name.table} with that day's bounds. "
                    "Make it one, or rename it. No table was created."
                ) from None
            await layout.index(name)
            oid = await session.value("SELECT $1::regclass::oid", str(name))
            entry = table.days.entry(day)
            entry.tables[Tier.DETAIL] = DayTable(name, Tier.DETAIL, True, bounds, oid)
            entry.detail_name, entry.held = None, False
            last_steps += [*carrier.for_new(name), *layout.refer(name)]
            last_steps += children.attach(table, name, bounds) if master.native else []
        await save_days(table, [table.days[day] for day in missing])
        if master.default_partition:
            await _empty_default_partition(table, missing)
        async with session.tuned({"lock_timeout": LONGEST_CHILD_WAIT_MILLIS}):
            await session.run_all(last_steps)
    await install_router(table)
    return missing


async def _empty_default_partition(table: Table, days: list[date]) -> None:
    """A partition cannot be attached while the default one holds rows of its day."""

    async def occupied_days() -> list[date]:
        return [day for day in await stray_days(table, span(table, days)) if day in days]

    # Locking the default partition alone lets long queries on other days run on.
    if not await occupied_days():
        await table.session.run("SAVEPOINT default_alone")
        await lock_briefly(table.session, children.also_locked(table)[0], [], "ACCESS EXCLUSIVE")
        if not await occupied_days():
            return
        await table.session.run("ROLLBACK TO default_alone")
    await lock_briefly(table.session, table.master.name, children.also_locked(table), "ACCESS EXCLUSIVE")
    if occupied := await occupied_days():
        await note_move(table, occupied)
        async with user_triggers_off(table.session, children.also_locked(table)):
            for day in occupied:
                await move_strays(table, table.days[day], table.days[day].attached[0].name)
