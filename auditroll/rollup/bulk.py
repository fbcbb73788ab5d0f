"""Server settings for reading a whole day, and frozen loads."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import TypeVar

from psycopg import errors

from auditroll.db.names import Name, identifiers
from auditroll.db.session import Session
from auditroll.db.streams import Copied, copy_in, copy_out

Result = TypeVar("Result")

SPOOL_IN_MEMORY = 16 << 20
# Below these sizes, starting a worker or compiling the query costs more than it saves.
PARALLEL_FROM_BYTES = 16 << 20
JIT_FROM_BYTES = 200 << 20


@asynccontextmanager
async def scanning(session: Session, source: Name) -> AsyncIterator[None]:
    """The planner cannot guess the number of groups, and on stock settings it sorts the whole day on disk."""
    size, allowed = await session.row(
        "SELECT pg_relation_size($1::regclass), current_setting('max_parallel_workers_per_gather')::int", str(source)
    )
    # The leader works too, so this makes as many processes as the server allows workers.
    workers = max(min(allowed, 1), allowed - 1) if size >= PARALLEL_FROM_BYTES else 0
    # A hash table in each process, the leader's second one, and the rows that it has ready.
    share_kb = session.settings.memory_mb * 1024 // (workers + 3)
    async with session.tuned(
        {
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
    ):
        yield


async def with_fast_sums(session: Session, attempt: Callable[[bool], Awaitable[Result]]) -> Result:
    """Tries again with exact sums if the fast ones overflow."""
    try:
        async with session.savepoint():
            return await attempt(True)
    except errors.NumericValueOutOfRange:
        return await attempt(False)


def announced(columns: str, rows: str, rows_in: str = "0") -> str:
    """A query for copy_out."""
    return f"SELECT {columns} FROM {rows} WHERE (SELECT auditroll.announce_snapshot({rows_in}))"


class Spool(SpooledTemporaryFile[bytes]):
    """Rows on their way from a query into COPY FREEZE, which can only read from the client."""

    def __init__(self, session: Session, columns: list[str]) -> None:
        super().__init__(SPOOL_IN_MEMORY)
        self._session = session
        self.columns = identifiers(columns)

    async def fill(self, query: str) -> Copied:
        self.seek(0)
        self.truncate()
        return await copy_out(self._session, query, "FORMAT text", self.write)

    async def freeze_into(self, target: Name) -> None:
        """FREEZE, or older snapshots would see an empty day. `target` was made in this very transaction."""
        self.seek(0)
        await copy_in(self._session, f"COPY {target} ({self.columns}) FROM STDIN (FREEZE)", self.read)


async def refreeze(session: Session, target: Name, columns: list[str]) -> None:
    """Makes the table's present rows the ones that every snapshot sees."""
    with Spool(session, columns) as spool:
        await spool.fill(announced(spool.columns, f"ONLY {target}"))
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
