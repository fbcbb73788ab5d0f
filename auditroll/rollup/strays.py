"""Rows that arrived while their day had no table. They wait in the master, or in its default partition."""

import json
import math
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection
from datetime import date

from psycopg import errors

from auditroll.db.locks import Mode, lock_briefly, take_turn
from auditroll.db.names import Name, identifiers, literal
from auditroll.rollup.catalog import Day
from auditroll.rollup.job import Job, Table
from auditroll.rollup.records import note_move
from auditroll.rollup.refusals import rows_are_filtered
from auditroll.rollup.timeline import Bounds
from auditroll.rollup.triggers import user_triggers_off

QUARTER_HOUR = 900_000
SLICE_SECONDS = 0.08
MOST_PASSES = 3


async def count_strays(table: Table, within: Bounds | None = None, at_most: int | None = None) -> Counter[date | None]:
    """By day; None counts those whose time is no date."""
    counts: Counter[date | None] = Counter()
    holder = table.master.stray_table
    if not holder or await rows_are_filtered(table.session, [holder]):
        return counts
    # Every zone's days begin on a quarter hour.
    quarters = await table.session.rows(
        f"""SELECT floor({table.time.millis(table.time.sql)}::float8 / {QUARTER_HOUR}), count(*)
            FROM (SELECT {table.time.sql} FROM ONLY {holder} WHERE {table.time.within(within) if within else "true"}
                  LIMIT {at_most or "ALL"}) strays GROUP BY 1"""
    )
    known = [(table.bounds(day), day.date) for day in table.days.oldest_first()] if quarters else []
    for quarter, count in quarters:
        day = None
        if quarter is not None and math.isfinite(quarter):
            millis = int(quarter) * QUARTER_HOUR
            place = bisect_right(known, millis, key=lambda entry: entry[0].starts) - 1
            day = known[place][1] if place >= 0 and millis < known[place][0].ends else table.time.day_at(millis)
        counts[day] += count
    return counts


async def stray_days(table: Table, within: Bounds | None = None) -> Counter[date]:
    return Counter({day: count for day, count in (await count_strays(table, within)).items() if day})


def span(table: Table, days: Collection[date]) -> Bounds:
    return Bounds(table.bounds(table.days[min(days)]).starts, table.bounds(table.days[max(days)]).ends)


def take_strays(table: Table, bounds: Bounds, where: str = "true") -> str:
    """A WITH clause named `moved`. Lock writers out first: one that waits on such a row loses its update."""
    # IS TRUE keeps the planner off the time index, which fills with dead entries as rows leave.
    within = table.time.within(bounds) if where == "true" else f"({table.time.within(bounds)}) IS TRUE AND {where}"
    columns = identifiers(table.master.stored_columns)
    return f"WITH moved AS (DELETE FROM ONLY {table.master.stray_table} WHERE {within} RETURNING {columns})"


def add_moved(table: Table, day: Day, target: Name, *, bucket: str | None = None) -> str:
    """An expression that adds `moved` to a table which may hold the same keys, grouped first if `bucket` is given."""
    shape = table.shape(day)
    rows = shape.regroup("moved", bucket or table.time.sql) if bucket or (shape.keyed and not shape.problems) else None
    server_shape = shape.for_server() | ({"keyed": True} if bucket else {})
    return f"""(SELECT auditroll.add_rows({literal(str(target))}, {literal(json.dumps(server_shape))}, jsonb_agg(r.*))
                FROM ({rows or "TABLE moved"}) r HAVING count(*) > 0)"""


async def move_strays(table: Table, day: Day, target: Name, where: str = "true") -> int:
    taken, columns = take_strays(table, table.bounds(day), where), identifiers(table.master.stored_columns)
    try:
        async with table.session.savepoint():
            return await table.session.run(f"{taken} INSERT INTO {target} ({columns}) TABLE moved")
    except errors.UniqueViolation:
        count: int = await table.session.value(f"{taken} SELECT count(*), {add_moved(table, day, target)} FROM moved")
        return count


async def settle_strays(job: Job, only: Collection[date] | None = None) -> int:
    """Moves the strays of days that have a table, a slice to a transaction, so that writers wait only briefly."""
    moved = 0
    for _ in range(MOST_PASSES):
        async with job.reading() as table:
            if table.master.native or only == []:
                break
            waiting = await stray_days(table, span(table, only) if only else None)
            days = sorted(day for day in waiting if table.days[day].in_order and (only is None or day in only))
        if not days:
            break
        moved += await _sweep(job, table, [table.days[day] for day in days])
    return moved


async def _sweep(job: Job, table: Table, days: list[Day]) -> int:
    """Walks the master's pages. A row that an UPDATE puts behind us is left to the next pass."""
    session, master = job.session, table.master.name
    starts = table.time.array([table.bounds(day).starts for day in days])
    wanted = table.time.within(span(table, [day.date for day in days]))
    async with session.transaction():
        page, last = await session.row(
            f"SELECT (min(ctid)::text::point)[0]::bigint, (max(ctid)::text::point)[0]::bigint "
            f"FROM ONLY {master} WHERE {wanted}"
        )
    first, pages, moved = page, 1, 0
    # The first lock also waits out queries that listed the children before their day was among them.
    mode: Mode = "ACCESS EXCLUSIVE"
    while page is not None and page <= last:
        where = f"ctid >= '({page},0)' AND ctid < '({page + pages},0)'"
        job.progress("Moving rows to their days", page - first, last + 1 - first)
        async with session.transaction():
            await take_turn(session, master)
            places = await session.column(
                f"SELECT DISTINCT width_bucket({table.time.sql}, {starts}) FROM ONLY {master} "
                f"WHERE {where} AND ({wanted}) IS TRUE"
            )
            present = [days[place - 1] for place in places]
            seconds = 0.0
            if present:
                await note_move(table, [day.date for day in present])
                await lock_briefly(session, master, [], mode)
                mode, started = "EXCLUSIVE", time.monotonic()
                if not await _unchanged(table, present):
                    break
                async with user_triggers_off(session, [master, *(day.attached[0].name for day in present)]):
                    for day in present:
                        moved += await move_strays(table, day, day.attached[0].name, where)
                seconds = time.monotonic() - started
        page += pages
        pages = max(1, min(round(pages * min(2, SLICE_SECONDS / max(seconds, 0.001))), 512))
    return moved


async def _unchanged(table: Table, days: list[Day]) -> bool:
    """Between slices, another session may add a column, or swap or drop a day."""
    unchanged: bool = await table.session.value(
        """SELECT $2::oid[] <@ ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhrelid = ANY ($2) AND inhparent = $1)
              AND $3::text[] = ARRAY(SELECT attname::text FROM pg_attribute
                                     WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum)""",
        table.master.oid,
        [day.attached[0].oid for day in days],
        list(table.master.columns),
    )
    return unchanged
