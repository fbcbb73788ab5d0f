"""Server settings for reading a whole day, and frozen loads."""

import math
import re
from collections.abc import Awaitable, Callable
from tempfile import SpooledTemporaryFile
from typing import NamedTuple, TypeVar

from psycopg import errors

from auditroll.db.names import Name, identifiers
from auditroll.db.session import Session
from auditroll.db.streams import Copied, copy_in, copy_out
from auditroll.rollup.shape import Shape

Result = TypeVar("Result")

SPOOL_IN_MEMORY = 16 << 20
# Below these sizes, starting a worker or compiling the query costs more than it saves.
PARALLEL_FROM_BYTES = 16 << 20
JIT_FROM_BYTES = 200 << 20
SHARED_FROM_ROWS = 4
# Each part may scan the whole day. Past this, spilling is quicker.
MOST_PARTS = 12


class Scan(NamedTuple):
    """Server settings for grouping a day, and the parts to do it in if its groups are to stay in memory."""

    settings: dict[str, object]
    parts: int


async def plan_scan(session: Session, source: Name, shape: Shape, bucket: str) -> Scan:
    """The planner cannot guess the number of groups, and on stock settings it sorts the whole day on disk."""
    size, allowed = await session.row(
        "SELECT pg_relation_size($1::regclass), current_setting('max_parallel_workers_per_gather')::int", str(source)
    )
    # The leader works too, so this makes as many processes as the server allows workers.
    workers = max(min(allowed, 1), allowed - 1) if size >= PARALLEL_FROM_BYTES else 0
    # A hash table in each process and a second one in the leader, with room for their spill buffers.
    share_kb, parts = session.settings.memory_mb * 1024 // (workers + 3), 1
    if workers:
        rows, rows_per_group = await _sample(session, source, size, shape.group(bucket))
        if rows_per_group < SHARED_FROM_ROWS:
            # Workers would only hand every row on to the leader, and a hash table that fits the cache is the quickest.
            workers, share_kb = 0, min(share_kb, 16 * 1024)
        else:
            group_bytes = 300 + 30 * len(shape.columns)
            parts = math.ceil(rows / rows_per_group * group_bytes / 1024 / share_kb)
    settings = {
        "work_mem": f"{max(share_kb, 64)}kB",
        "hash_mem_multiplier": 1,
        "enable_sort": "off",
        "max_parallel_workers_per_gather": workers,
        "parallel_tuple_cost": 0,
        "jit": "on" if size >= JIT_FROM_BYTES else "off",
        "jit_above_cost": 0,
        "jit_optimize_above_cost": 0,
        "jit_inline_above_cost": -1,
    }
    return Scan(settings, parts if 1 < parts <= MOST_PARTS else 1)


async def _sample(session: Session, source: Name, size: int, group: list[str]) -> tuple[float, float]:
    """The rows in all, and in a group: from how often two rows share a group in the square root of the pages."""
    share = min(1, 0.7 / math.sqrt(max(size / 8192, 1)))
    rows, partners = await session.row(
        f"""SELECT coalesce(sum(n), 0)::float8, coalesce(sum(n * (n - 1)) / sum(n), 0)::float8
            FROM (SELECT count(*) AS n FROM ONLY {source} TABLESAMPLE SYSTEM ({share * 100}) REPEATABLE (0)
                  GROUP BY {", ".join(group)}) groups"""
    )
    return rows / share, 1 + partners / share


async def with_fast_sums(session: Session, attempt: Callable[[bool], Awaitable[Result]]) -> Result:
    """Tries again with exact sums if the fast ones overflow."""
    try:
        async with session.savepoint():
            return await attempt(True)
    except errors.NumericValueOutOfRange:
        return await attempt(False)


class Spool(SpooledTemporaryFile[bytes]):
    """Rows on their way from a query into COPY FREEZE, which can only read from the client."""

    def __init__(self, session: Session, columns: list[str]) -> None:
        super().__init__(SPOOL_IN_MEMORY)
        self._session = session
        self.columns = identifiers(columns)

    async def fill(self, rows: str) -> Copied:
        return await copy_out(self._session, f"SELECT {self.columns} FROM {rows}", "FORMAT text", self.write)

    async def fill_counting(self, rows: str, count: str) -> tuple[Copied, int]:
        """Appends, and sums the column `count`, which on the server would take a second pass."""
        total = 0

        def write(chunk: bytes) -> None:
            nonlocal total
            parts = re.split(rb"\n(\d+)\t", b"\n" + chunk)
            total += sum(map(int, parts[1::2]))
            self.write(b"\n".join(parts[2::2]))

        return await copy_out(self._session, f"SELECT {count}, {self.columns} FROM {rows}", "FORMAT text", write), total

    async def freeze_into(self, target: Name) -> None:
        """FREEZE, or older snapshots would see an empty day. `target` was made in this very transaction."""
        self.seek(0)
        await copy_in(self._session, f"COPY {target} ({self.columns}) FROM STDIN (FREEZE)", self.read)


async def refreeze(session: Session, target: Name, columns: list[str]) -> None:
    """Makes the table's present rows the ones that every snapshot sees."""
    with Spool(session, columns) as spool:
        await spool.fill(f"ONLY {target}")
        await session.run(f"TRUNCATE ONLY {target}")
        await spool.freeze_into(target)


async def analyze(session: Session, target: Name) -> None:
    # A tenth of the usual sample: plans need no more for one day, and ANALYZE would take longer than the load.
    async with session.tuned({"default_statistics_target": 10}):
        await session.run(f"ANALYZE {target}")


async def total_bytes(session: Session, tables: list[Name]) -> int:
    total: int = await session.value(
        "SELECT coalesce(sum(pg_total_relation_size(id)), 0)::bigint FROM unnest($1::text[]::regclass[]) id",
        list(map(str, tables)),
    )
    return total
