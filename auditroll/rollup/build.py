"""Builds one rollup while its source is being written to, and catches up with those writes."""

import json
import math
import re
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise

from psycopg import errors

from auditroll.days import show_day
from auditroll.db.names import Name, identifiers, literal
from auditroll.errors import AuditrollError
from auditroll.rollup.bulk import Spool, analyze, plan_scan, refreeze, with_fast_sums
from auditroll.rollup.catalog import Day, DayTable
from auditroll.rollup.children import Layout
from auditroll.rollup.job import Table
from auditroll.rollup.master import Tier
from auditroll.rollup.shape import Shape

# Past these numbers of changes, aggregating the day again is quicker.
MOST_ADDED = 20_000
MOST_RECOUNTED = 1_000
MOST_LOOKED_UP = 40


@dataclass
class Build:
    table: Table
    day: Day
    tier: Tier
    source: DayTable
    shape: Shape
    layout: Layout
    rows_in: int = 0
    rows_out: int = 0
    frozen: bool = True

    @property
    def name(self) -> Name:
        return self.table.master.child(self.tier, self.day.date)

    @property
    def bucket(self) -> str:
        return self.table.bucket(self.day, self.tier)

    @property
    def _changes(self) -> str:
        return f"auditroll.changes WHERE table_name = {literal(str(self.source.name))}"

    async def aggregate(self, *, again: bool = False) -> None:
        session = self.table.session
        scan = await plan_scan(session, self.source.name, self.shape, self.bucket)
        with Spool(session, self.shape.columns) as spool:

            async def read(fast: bool) -> None:
                spool.seek(0)
                spool.truncate()
                self.rows_in = self.rows_out = 0
                for part in self._parts(scan.parts):
                    groups = self.shape.regroup_day(
                        self.source.name, self.bucket, fast=fast, extra=('count(*) "~n"',), where=part
                    )
                    async with session.tuned(scan.settings):
                        copied, rows_in = await spool.fill_counting(f"({groups}) groups", '"~n"')
                    self.rows_in, self.rows_out = self.rows_in + rows_in, self.rows_out + copied.rows
                    await self._discard_changes(part, copied.snapshot)

            try:
                await with_fast_sums(session, read)
                creation = self.layout.create(self.name, self.table.bounds(self.day))
                await session.run_all([*[f"DROP TABLE {self.name}"] * again, *creation])
                await spool.freeze_into(self.name)
            except errors.NumericValueOutOfRange as error:
                raise self._overflow(error) from None
        # For a small table, starting workers to sort it takes longer than sorting it.
        async with session.tuned({"min_parallel_table_scan_size": "32MB"}):
            await self.layout.index(self.name)
        await analyze(session, self.name)
        self.frozen = True

    async def catch_up(self, changes: int) -> None:
        try:
            left = changes
            if changes <= MOST_ADDED:
                async with self._looking_up(changes):
                    left = await self._add_growth()
            if changes > MOST_ADDED or left > MOST_RECOUNTED:
                await self.aggregate(again=True)
            elif left:
                async with self._looking_up(left):
                    await self._recount_groups()
        except errors.NumericValueOutOfRange as error:
            raise self._overflow(error) from None

    async def freeze(self) -> None:
        if not self.frozen:
            await refreeze(self.table.session, self.name, self.shape.columns)
            self.frozen = True

    def _parts(self, count: int) -> list[str]:
        """Conditions that divide all rows among them, between buckets."""
        time, bounds, width = self.table.time, self.table.bounds(self.day), self.table.width(self.day, self.tier)
        step = math.ceil(bounds.width / width / count) * width
        from_cut = [f"{time.sql} >= {time.constant(cut)}" for cut in range(bounds.starts + step, bounds.ends, step)]
        if not from_cut:
            return ["true"]
        between = [f"{low} AND NOT {high}" for low, high in pairwise(from_cut)]
        return [f"(NOT {from_cut[0]} OR {time.sql} IS NULL)", *between, from_cut[-1]]

    async def _discard_changes(self, part: str, snapshot: str) -> None:
        """Those that this part has counted. One that moved a row to another part stays, and is recounted."""
        await self.table.session.run(
            f"""DELETE FROM {self._changes} AND pg_visible_in_snapshot(xid, {literal(snapshot)}) AND NOT EXISTS (
                    SELECT FROM unnest(ARRAY[old_row, new_row]) "~row",
                                jsonb_to_record("~row") AS "~fields" ({self.table.time.sql} {self.table.time.type})
                    WHERE "~row" IS NOT NULL AND ({part}) IS NOT TRUE)"""
        )

    def _looking_up(self, groups: int) -> AbstractAsyncContextManager[None]:
        """The planner cannot tell how few rows a jsonb value holds, and would scan a whole table for them."""
        by_index = groups <= MOST_LOOKED_UP and self.layout.indexes_time
        joins = {"enable_hashjoin": "off", "enable_mergejoin": "off", "enable_seqscan": "off"}
        return self.table.session.tuned(joins) if by_index else nullcontext()

    async def _add_growth(self) -> int:
        """Folds in the changes that only add something, at a cost that does not depend on the day's size.

        A snapshot older than our commit sees every frozen row and none of our ordinary writes. So the growth goes in
        as frozen rows of its own, which such a snapshot counts beside the original ones; for newer snapshots, an
        ordinary DELETE and UPDATE merge each pair. Returns the number of changes that it had to leave.
        """
        session, name = self.table.session, self.name
        shape = json.dumps(self.shape.for_server() | {"keyed": True})
        growth_sql = await session.value(
            "SELECT auditroll.growth_sql($1, $2)", shape, json.dumps(dict.fromkeys(self.shape.columns))
        )
        grown = f"jsonb_populate_recordset(NULL::{name}, (SELECT jsonb_agg(growth) FROM seen WHERE growth IS NOT NULL))"
        ids, left, inserted, growth = await session.row(
            f"""WITH seen AS MATERIALIZED (
                    SELECT id, old_row IS NULL AS inserted,
                           CASE WHEN old_row IS NULL THEN new_row WHEN new_row IS NOT NULL THEN
                               (SELECT {growth_sql} FROM jsonb_populate_record(NULL::{name}, old_row) a,
                                                         jsonb_populate_record(NULL::{name}, new_row) b) END AS growth
                    FROM {self._changes})
                SELECT array_agg(id) FILTER (WHERE growth IS NOT NULL), count(*) FILTER (WHERE growth IS NULL),
                       count(*) FILTER (WHERE inserted),
                       (SELECT jsonb_agg(g.*) FROM ({self.shape.regroup(grown, self.bucket)}) g)::text
                FROM seen"""
        )
        if not ids:
            return int(left)
        rows = f"jsonb_populate_recordset(NULL::{name}, {literal(growth)})"
        try:
            async with session.savepoint():
                originals = await session.value(
                    f"""WITH gone AS (DELETE FROM {name} a USING {rows} b WHERE {self.shape.same_key} RETURNING a.*)
                        SELECT jsonb_agg(gone.*)::text FROM gone"""
                )
                await self._try_constraints(rows)
        except (errors.IntegrityError, errors.DataError):
            return len(ids) + int(left)
        with Spool(session, self.shape.columns) as spool:
            added = await spool.fill(rows)
            await spool.freeze_into(name)
        merged = await session.value("SELECT auditroll.add_rows($1, $2, $3)", str(name), shape, originals or "[]")
        await session.run(f"DELETE FROM {self._changes} AND id = ANY ($1::bigint[])", ids)
        self.rows_in += inserted
        self.rows_out += added.rows - merged
        return int(left)

    async def _try_constraints(self, rows: str) -> None:
        """A negative difference may break a CHECK that the totals meet, and COPY FREEZE allows no savepoint."""
        columns = identifiers(self.shape.columns)
        async with self.table.session.trial():
            await self.table.session.run(f"INSERT INTO {self.name} ({columns}) SELECT {columns} FROM {rows}")

    async def _recount_groups(self) -> None:
        """Counts the changed groups again. One statement, so that it takes exactly the changes that it sees."""
        session, name, time = self.table.session, self.name, self.table.time
        same_bucket = time.same_bucket(self.table.bounds(self.day).starts, self.table.width(self.day, self.tier))
        same_group = " AND ".join([same_bucket, *self.shape.equal(self.shape.dimensions)])
        keys = ", ".join(self.shape.group(f"{self.bucket} AS {time.sql}"))
        affected = f"(SELECT a.* FROM changed b JOIN ONLY {self.source.name} a ON {same_group}) affected"
        removed, added, inserted = await session.row(
            f"""WITH taken AS (DELETE FROM {self._changes} RETURNING old_row, new_row),
                changed AS MATERIALIZED (
                    SELECT DISTINCT {keys} FROM jsonb_populate_recordset(NULL::{name}, (
                        SELECT jsonb_agg(version) FROM taken, unnest(ARRAY[old_row, new_row]) version
                        WHERE version IS NOT NULL))),
                removed AS (DELETE FROM {name} a USING changed b WHERE {self.shape.same_key} RETURNING 1),
                added AS (INSERT INTO {name} ({identifiers(self.shape.columns)})
                          SELECT * FROM ({self.shape.regroup(affected, self.bucket)}) groups
                          WHERE (SELECT count(*) FROM removed) >= 0 RETURNING 1)
                SELECT (SELECT count(*) FROM removed), (SELECT count(*) FROM added),
                       (SELECT count(new_row) - count(old_row) FROM taken)"""
        )
        self.rows_in += inserted
        self.rows_out += added - removed
        self.frozen = False

    def _overflow(self, error: errors.NumericValueOutOfRange) -> AuditrollError:
        context = error.diag.context or ""
        named = [m.column for m in self.shape.measures if re.search(rf" {re.escape(m.column)}: ", context)]
        return AuditrollError(
            f"The sum of {named[0] if named else 'a column'} overflows its type on {show_day(self.day.date)}: "
            f"{error.diag.message_primary or error}. Correct the rows, or give the column a wider type."
        )
