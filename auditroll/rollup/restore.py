"""Puts a day's detail back under the master and drops its rollups."""

import json
from dataclasses import replace
from datetime import date

from auditroll.days import show_day
from auditroll.db.locks import keep_maintenance_away, lock_briefly
from auditroll.db.names import Name, identifier, literal
from auditroll.errors import AuditrollError
from auditroll.rollup import children
from auditroll.rollup.access import read_access
from auditroll.rollup.archive import load_archive
from auditroll.rollup.bulk import analyze, refreeze
from auditroll.rollup.catalog import Day, DayTable
from auditroll.rollup.job import Job, Table
from auditroll.rollup.master import Tier
from auditroll.rollup.mirror import mirror_statements, server_shape
from auditroll.rollup.records import note_move, outwait_snapshots, save_days
from auditroll.rollup.refusals import refuse_long_range
from auditroll.rollup.router import renew_router
from auditroll.rollup.strays import move_strays, settle_strays
from auditroll.rollup.triggers import read_our_triggers, user_triggers_off
from auditroll.rollup.upkeep import keep_up
from auditroll.rollup.verify import require_equal

# What the master has gained or lost since the table left it, and would now refuse it for.
MISMATCHES = """
    SELECT format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(oid)) FROM pg_constraint
    WHERE conrelid = $1 AND contype = 'c' AND NOT connoinherit
      AND conname NOT IN (SELECT conname FROM pg_constraint WHERE conrelid = $2)
    UNION ALL
    SELECT format(CASE WHEN wanted.attname IS NULL THEN 'DROP COLUMN %I' ELSE 'ALTER COLUMN %I SET NOT NULL' END,
                  has.attname)
    FROM pg_attribute has LEFT JOIN pg_attribute wanted ON wanted.attrelid = $1 AND wanted.attname = has.attname
    WHERE has.attrelid = $2 AND has.attnum > 0 AND NOT has.attisdropped
      AND (wanted.attname IS NULL AND $3 OR wanted.attnotnull AND NOT has.attnotnull)"""


async def restore_days(job: Job, wanted: list[date], tier: Tier) -> None:
    """Back to `tier`: the detail, or the hourly rollup. Days that are there already are skipped."""
    async with job.writing() as table:
        days = [day for day in (table.days[each] for each in wanted) if _needs_restore(day, tier)]
        for day in days:
            if tier not in day.tables and not (tier in day.archives and day.archives[tier].file_name):
                raise AuditrollError(
                    f"Nothing to restore {show_day(day.date)} from: {table.name(day, tier).table} is gone, "
                    "and no archive of it is on record."
                )
        if not any(table.days[each].tables or table.days[each].archives for each in wanted):
            raise AuditrollError(f"Nothing to restore: {show_day(wanted[0])} has no table and no archive.")
        await refuse_long_range(job.session, [table.master.name], len(days))
    dates = [day.date for day in days]
    await keep_up(job, dates)
    unfrozen = []
    for done, day in enumerate(days):
        job.progress(f"Preparing {show_day(day.date)}", done, len(days))
        if tier not in day.tables and await _revive(job, day.date, tier):
            unfrozen.append(day.date)
    for each in dates:
        await _conform(job, each, tier)
    async with job.writing() as table:
        if unfrozen:
            await outwait_snapshots(table, unfrozen)
        days = [day for day in (table.days[each] for each in dates) if _needs_restore(day, tier) and tier in day.tables]
        await keep_maintenance_away(job.session, [own.name for day in days for own in day.tables.values()])
        for done, day in enumerate(days):
            job.progress(f"Verifying {show_day(day.date)}", done, len(days))
            await require_equal(table, day, "nothing was restored")
        if days:
            await _swap_back(table, days, tier)
    job.outcome.days += [day.date for day in days]
    await renew_router(job)
    await settle_strays(job, dates)


def _needs_restore(day: Day, tier: Tier) -> bool:
    return day.tier > tier or (not day.attached and (tier in day.tables or bool(day.archives)))


async def _swap_back(table: Table, days: list[Day], tier: Tier) -> None:
    session = table.session
    names = [own.name for day in days for own in day.tables.values()]
    carrier, access = await read_access(table, names)
    ours = await read_our_triggers(session, names)
    leaving, entering, restored = [], [], []
    for day in days:
        source = day.tables[tier]
        kept = {level: own._replace(attached=level == tier) for level, own in day.tables.items() if level <= tier}
        archives = {level: archive for level, archive in day.archives.items() if level < tier and level not in kept}
        recipes = {level: recipe for level, recipe in day.recipes.items() if level <= tier}
        after = replace(day, tables=kept, archives=archives, recipes=recipes, held=True, filled_late=False)
        restored.append(after)
        leaving += [f"DROP TABLE {own.name} RESTRICT" for level, own in day.tables.items() if level > tier]
        leaving += [_forget_writes(table.name(day, level)) for level in day.archives if level not in archives]
        leaving += mirror_statements(table, after, table.shape(after), ours)
        if not source.attached:
            entering += children.attach(table, source.name, table.bounds(day))
            entering += carrier.triggers(source.name, access[source.name], attached=True)
    await save_days(table, restored)
    await lock_briefly(session, table.master.name, [*names, *children.also_locked(table)], "ACCESS EXCLUSIVE")
    await session.run_all(leaving)
    for day in days:
        if table.master.default_partition and not day.attached:
            await note_move(table, [day.date])
            async with user_triggers_off(session, children.also_locked(table)):
                await move_strays(table, day, day.tables[tier].name)
    await session.run_all(entering)


async def _conform(job: Job, each: date, tier: Tier) -> None:
    """Does the scans that attaching would otherwise do with the master locked."""
    async with job.writing() as table:
        own = table.days[each].tables.get(tier)
        if not own or own.attached:
            return
        if changes := await job.session.column(MISMATCHES, table.master.oid, own.oid, table.master.native):
            await lock_briefly(job.session, own.name, [], "ACCESS EXCLUSIVE")
            await job.session.run(f"ALTER TABLE {own.name} {', '.join(changes)}")
        unproven = await job.session.column(
            "SELECT conname FROM pg_constraint WHERE conrelid = $1 AND conname = $2 AND NOT convalidated",
            own.oid,
            children.BOUNDS_CHECK,
        )
        await job.session.run_all([f"ALTER TABLE {own.name} VALIDATE CONSTRAINT {identifier(c)}" for c in unproven])


async def _revive(job: Job, each: date, tier: Tier) -> bool:
    """Makes the dis-inherited table again, from its archive and the writes noted since.

    True if some of those arrived too late to be frozen, so that older snapshots would miss them.
    """
    async with job.writing() as table:
        session, day = job.session, table.days[each]
        if tier in day.tables:
            return False
        archive, name = day.archives[tier], table.name(day, tier)
        others = [own.name for own in day.tables.values()]
        (layout,) = await children.read_layouts(table, others[:1] or [table.master.name])
        await session.run_all(layout.create(name, archive.bounds))
        await load_archive(table, archive, name)
        await layout.index(name)
        await analyze(session, name)
        shape = json.dumps(server_shape(table, day, table.shape(day)))

        async def replay() -> int:
            replayed: int = await session.value(
                """WITH taken AS (DELETE FROM auditroll.late_writes WHERE table_name = $1 RETURNING *)
                   SELECT count(auditroll.apply_write($1::regclass, $2, old_row, new_row, emptied_group)::text)
                   FROM (SELECT * FROM taken ORDER BY id OFFSET 0) writes""",
                str(name),
                shape,
            )
            return replayed

        if await replay():
            await refreeze(session, name, table.master.stored_columns)
        after = replace(day, held=True, archives={level: a for level, a in day.archives.items() if level != tier})
        after.tables = day.tables | {tier: DayTable(name, tier, False, archive.bounds)}
        await save_days(table, [after])
        carrier, _ = await read_access(table, [])
        statements = carrier.grants(name, carrier.blank) + carrier.rules(name, carrier.blank, attached=False)
        statements += mirror_statements(table, after, table.shape(day), await read_our_triggers(session, others))
        unfrozen = await replay()
        await lock_briefly(session, table.master.name, others, "ACCESS EXCLUSIVE")
        if unfrozen := unfrozen + await replay():
            await note_move(table, [each])
        await session.run_all(statements)
    return bool(unfrozen)


def _forget_writes(name: Name) -> str:
    return f"DELETE FROM auditroll.late_writes WHERE table_name = {literal(str(name))}"
