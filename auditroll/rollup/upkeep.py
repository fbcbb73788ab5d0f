"""Keeps a day's tables in step with the master: columns, access, and the triggers for late writes."""

from collections.abc import Collection
from datetime import date
from typing import NamedTuple

from psycopg.types.json import Jsonb

from auditroll.db.locks import lock_briefly
from auditroll.db.names import Name, literal
from auditroll.rollup.access import read_access
from auditroll.rollup.catalog import Day
from auditroll.rollup.job import Job, Table
from auditroll.rollup.mirror import mirror_statements
from auditroll.rollup.triggers import read_our_triggers

# Days changed under one lock. Few, since everyone waits meanwhile.
DAYS_PER_LOCK = 25

LAGGING = """
    SELECT place, array_remove(array_agg(CASE WHEN has.attname IS NOT NULL THEN format(
               'ALTER COLUMN %I TYPE %s', wanted.attname, format_type(wanted.atttypid, wanted.atttypmod)) END), NULL)
    FROM unnest($2::oid[]) WITH ORDINALITY detached (id, place)
    JOIN pg_attribute wanted ON wanted.attrelid = $1 AND wanted.attnum > 0 AND NOT wanted.attisdropped
    LEFT JOIN pg_attribute has ON has.attrelid = id AND has.attname = wanted.attname
    WHERE (has.atttypid, has.atttypmod) IS DISTINCT FROM (wanted.atttypid, wanted.atttypmod)
    GROUP BY place ORDER BY place"""


class Repair(NamedTuple):
    day: date
    tables: list[Name]
    statements: list[str]


async def keep_up(job: Job, only: Collection[date] | None = None) -> list[date]:
    """Returns the days that needed anything."""
    repaired: set[date] = set()
    # In transactions of their own: widening may rewrite a table, and the other step locks the master.
    for step in (_widen, _renew):
        pending = only
        while pending is None or pending:
            async with job.writing() as table:
                days = [day for day in table.days.oldest_first() if pending is None or day.date in pending]
                changed = await step(table, days)
            repaired.update(changed)
            pending = [day.date for day in days if day.date > changed[-1]] if len(changed) == DAYS_PER_LOCK else []
    return sorted(repaired)


async def _renew(table: Table, days: list[Day]) -> list[date]:
    names = [own.name for day in days for own in day.tables.values()]
    carrier, access = await read_access(table, names)
    await table.session.run_all([statement for name in names for statement in carrier.grants(name, access[name])])
    ours = await read_our_triggers(table.session, names)
    repairs: list[Repair] = []
    for day in days:
        statements = [
            statement
            for own in day.tables.values()
            for statement in carrier.rules(own.name, access[own.name], attached=own.attached)
        ]
        if day.in_order:
            statements += mirror_statements(table, day, table.shape(day), ours)
        if statements:
            repairs.append(Repair(day.date, [own.name for own in day.tables.values()], statements))
        if len(repairs) == DAYS_PER_LOCK:
            break
    # Until every day has lost a revoked grant, it must stay on record.
    carried = carrier.wanted.grants | (frozenset() if days == table.days.oldest_first() else carrier.revoked)
    await table.session.run(
        "UPDATE auditroll.masters SET grants = $2 WHERE id = $1 AND grants <> $2", table.id, Jsonb(sorted(carried))
    )
    if repairs:
        locked = [name for each in repairs for name in each.tables]
        await lock_briefly(table.session, table.master.name, locked, "ACCESS EXCLUSIVE")
        await table.session.run_all([statement for each in repairs for statement in each.statements])
    return [each.day for each in repairs]


async def _widen(table: Table, days: list[Day]) -> list[date]:
    detached = [(day, own) for day in days for own in day.tables.values() if not own.attached]
    changed: list[date] = []
    for place, new_types in await table.session.rows(LAGGING, table.master.oid, [own.oid for _, own in detached]):
        day, own = detached[place - 1]
        if day.date not in changed:
            if len(changed) == DAYS_PER_LOCK:
                break
            changed.append(day.date)
        model = day.attached[0].name if day.attached else table.master.name
        await lock_briefly(table.session, own.name, [], "ACCESS EXCLUSIVE")
        await table.session.run(f"SELECT auditroll.widen({literal(str(own.name))}, {literal(str(model))})")
        await table.session.run_all([f"ALTER TABLE {own.name} {change}" for change in new_types])
    return changed
