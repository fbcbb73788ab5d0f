"""Puts finished rollups in their sources' place. All that can be done before the lock is done before it."""

import time
from dataclasses import replace

from auditroll.db.locks import lock_briefly
from auditroll.db.names import Name, literal
from auditroll.rollup import children
from auditroll.rollup.access import read_access
from auditroll.rollup.build import Build
from auditroll.rollup.bulk import total_bytes
from auditroll.rollup.catalog import Day, DayTable, Recipe
from auditroll.rollup.job import Job, Table
from auditroll.rollup.master import Tier
from auditroll.rollup.mirror import mirror_statements
from auditroll.rollup.plan import resume_day
from auditroll.rollup.records import note_move, save_days
from auditroll.rollup.strays import add_moved, span, stray_days, take_strays
from auditroll.rollup.triggers import OURS, drop_triggers, read_our_triggers, user_triggers_off

ARMED = f"{OURS}armed"
QUICK_PASS_SECONDS = 0.05
MOST_PASSES = 10


async def swap(job: Job, table: Table, builds: list[Build]) -> tuple[int, int]:
    """Returns the bytes of the sources and of the rollups."""
    session = table.session
    job.progress("Swapping", len(builds), len(builds))
    old_tables = [own.name for build in builds for own in build.day.tables.values()]
    days = as_swapped(table, [build.day for build in builds], builds[0].tier)
    await save_days(table, days)
    leaving, entering = await _statements(table, builds, days, old_tables)
    bytes_in = await total_bytes(session, [build.source.name for build in builds])
    bytes_out = await total_bytes(session, [build.name for build in builds])

    async def get_close() -> None:
        await _converge(table, builds)
        if any(not build.frozen for build in builds):
            for build in builds:
                await build.freeze()
            await _converge(table, builds)

    locked = [*old_tables, *children.also_locked(table)]
    await lock_briefly(session, table.master.name, locked, "ACCESS EXCLUSIVE", before_each_try=get_close)
    await _catch_up(table, builds)
    for build in builds:
        await build.freeze()
    await session.run_all(leaving)
    await _bring_in_strays(table, builds)
    await session.run_all(entering)
    return bytes_in, bytes_out


def as_swapped(table: Table, sources: list[Day], tier: Tier) -> list[Day]:
    daily_start = resume_day(table.days, Tier.DAILY, table.checkpoint(Tier.DAILY).read())
    days = []
    for day in sources:
        tables = {level: own._replace(attached=False) for level, own in day.tables.items()}
        tables[tier] = DayTable(table.master.child(tier, day.date), tier, True, table.bounds(day))
        shape = table.shape(day)
        recipe = Recipe(table.width(day, tier), shape.dimensions, shape.measures)
        detail_name = table.name(day, Tier.DETAIL)
        days.append(
            replace(
                day,
                tables=tables,
                recipes={level: made for level, made in day.recipes.items() if level <= day.tier} | {tier: recipe},
                detail_name=detail_name if detail_name != table.master.child(Tier.DETAIL, day.date) else None,
                held=False,
                filled_late=tier is Tier.HOURLY and daily_start is not None and day.date < daily_start,
            )
        )
    return days


async def _statements(
    table: Table, builds: list[Build], days: list[Day], old_tables: list[Name]
) -> tuple[list[str], list[str]]:
    """In between the two lists no trigger of ours is in place, so strays can be added to each table directly."""
    carrier, access = await read_access(table, old_tables)
    ours = await read_our_triggers(table.session, old_tables)
    leaving, entering = [], []
    for build, day in zip(builds, days, strict=True):
        bounds = table.bounds(day)
        if build.source.attached:
            leaving += children.detach(table, build.source.name, bounds)
        for own in build.day.tables.values():
            leaving += drop_triggers(own.name, list(ours[own.name]))
            leaving += carrier.grants(own.name, access[own.name])
            leaving += carrier.rules(own.name, access[own.name], attached=False)
        entering += children.attach(table, build.name, bounds)
        entering += [*carrier.for_new(build.name), *build.layout.refer(build.name)]
        entering += mirror_statements(table, day, table.shape(day), {})
    return leaving, entering


async def _converge(table: Table, builds: list[Build]) -> None:
    """Each pass has only what arrived during the last, so little is left for the one under the lock."""
    for _ in range(MOST_PASSES):
        started = time.monotonic()
        await _catch_up(table, builds)
        if time.monotonic() - started < QUICK_PASS_SECONDS:
            return


async def _catch_up(table: Table, builds: list[Build]) -> None:
    changes = dict(await table.session.rows("SELECT table_name, count(*) FROM auditroll.changes GROUP BY 1"))
    for build in builds:
        if count := changes.get(str(build.source.name)):
            await build.catch_up(count)


async def _bring_in_strays(table: Table, builds: list[Build]) -> None:
    """Not frozen: an older snapshot still sees them in the master."""
    strays = await stray_days(table, span(table, [build.day.date for build in builds]))
    for build in builds:
        day = build.day
        if day.date in strays and table.master.stray_table:
            additions = [add_moved(table, day, own.name) for own in day.tables.values()]
            noted = "".join(
                f", noted_{tier.label} AS (INSERT INTO auditroll.late_writes (table_name, new_row) "
                f"SELECT {literal(str(table.name(day, tier)))}, to_jsonb(moved.*) FROM moved)"
                for tier in day.archives
            )
            async with user_triggers_off(table.session, [table.master.stray_table]):
                moved, merged, groups, *_ = await table.session.row(
                    f"""{take_strays(table, table.bounds(day))}{noted}
                        SELECT (SELECT count(*) FROM moved), {add_moved(table, day, build.name, bucket=build.bucket)},
                               (SELECT count(*) FROM ({build.shape.regroup("moved", build.bucket)}) groups),
                               {", ".join(additions)}"""
                )
            await note_move(table, [day.date])
            build.rows_in += moved
            build.rows_out += groups - (merged or 0)
