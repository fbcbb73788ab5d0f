"""Taking locks without making others wait. PostgreSQL queues everyone behind a waiting lock, so we wait outside."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

from psycopg import errors

from auditroll.db.names import Name
from auditroll.db.session import Session
from auditroll.errors import BlockedError
from auditroll.logs import log

Mode = Literal["SHARE ROW EXCLUSIVE", "EXCLUSIVE", "ACCESS EXCLUSIVE"]

FIRST_WAIT_MILLIS = 50
# Below deadlock_timeout, so that in a deadlock it is we who give way.
LONGEST_CHILD_WAIT_MILLIS = 400
COMPATIBLE: dict[Mode, list[str]] = {
    "SHARE ROW EXCLUSIVE": ["AccessShareLock", "RowShareLock"],
    "EXCLUSIVE": ["AccessShareLock"],
    "ACCESS EXCLUSIVE": [],
}
HOLDERS = """
    SELECT DISTINCT virtualtransaction, pid FROM pg_locks
    WHERE relation = ANY ($1::text[]::regclass[]) AND granted AND mode <> ALL ($2::text[]) AND mode <> 'SIReadLock'
      AND pid IS DISTINCT FROM pg_backend_pid()
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


class Patience:
    """Polls with back-off until rollup.lock.patience.seconds is spent."""

    def __init__(self, session: Session, waiting_for: str) -> None:
        self._session = session
        self._waiting_for = waiting_for
        self._started = time.monotonic()
        self._reported = False

    def excuse(self, seconds: float) -> None:
        self._started += seconds

    async def pause(self, blockers: Sequence[int | None]) -> None:
        waited = time.monotonic() - self._started
        if waited > self._session.settings.lock_patience_seconds:
            raise BlockedError(
                f"Gave up after {waited:.0f} s waiting for {self._waiting_for}: {await self._name(blockers)}. "
                "Try again later, or raise rollup.lock.patience.seconds or rollup.lock.wait.millis."
            )
        if waited > 2 and not self._reported:
            self._reported = True
            log.warning("waiting", waiting_for=self._waiting_for, blocked_by=await self._name(blockers))
        await asyncio.sleep(min(0.25, 0.002 + waited / 4))

    async def _name(self, pids: Sequence[int | None]) -> str:
        # Not the query's text: it may hold a password.
        await self._session.run("SELECT pg_stat_clear_snapshot()")
        names = await self._session.column(
            """SELECT CASE WHEN pid IS NULL THEN 'a prepared transaction'
                           ELSE format('pid %s (%s)', pid, concat_ws(', ', usename, nullif(application_name, ''))) END
               FROM unnest($1::int[]) pid LEFT JOIN pg_stat_activity USING (pid) LIMIT 5""",
            list(pids),
        )
        return ", ".join(names) or "a stream of short transactions"


async def keep_maintenance_away(session: Session, tables: Sequence[Name]) -> None:
    """Waiting for this lock holds up no reader or writer, and only a waiter makes autovacuum leave."""
    if tables:
        await session.run(_lock(tables, "SHARE UPDATE EXCLUSIVE"))


async def lock_briefly(
    session: Session,
    master: Name,
    children: Sequence[Name],
    mode: Mode,
    before_each_try: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Locks the master first, as queries do, so none works from an outdated list of children.

    We queue only once all who held the tables have left, and so never behind a long holder. The wait doubles after
    each failed try, which outlasts readers that overlap.
    """
    tables = [master, *children]
    patience = Patience(session, f"a lock on {master.table}")
    await keep_maintenance_away(session, tables)

    async def holders() -> set[Any]:
        return set(await session.rows(HOLDERS, [str(table) for table in tables], COMPATIBLE[mode]))

    wait = min(FIRST_WAIT_MILLIS, session.settings.lock_wait_millis)
    while True:
        remaining = await holders()
        while remaining:
            await patience.pause([holder.pid for holder in remaining])
            remaining &= await holders()
        if before_each_try:
            started = time.monotonic()
            await before_each_try()
            patience.excuse(time.monotonic() - started)
        try:
            async with session.savepoint():
                async with session.tuned({"lock_timeout": wait}):
                    await session.run(_lock([master], mode))
                if children:
                    async with session.tuned({"lock_timeout": min(wait, LONGEST_CHILD_WAIT_MILLIS)}):
                        await session.run(_lock(children, mode))
        except (errors.LockNotAvailable, errors.DeadlockDetected):
            await patience.pause([holder.pid for holder in await holders()])
            wait = min(wait * 2, session.settings.lock_wait_millis)
        else:
            # Others wait for us from here on, so any further lock (a foreign key's table, say) must come quickly.
            await session.run(f"SET LOCAL lock_timeout = {LONGEST_CHILD_WAIT_MILLIS}")
            return


async def take_turn(session: Session, master: Name) -> None:
    """One auditroll at a time changes a master, until the transaction ends."""
    patience = Patience(session, f"another auditroll that is working on {master.table}")
    key = "hashtext('auditroll'), hashtext($1)"
    while not await session.value(f"SELECT pg_try_advisory_xact_lock({key})", str(master)):
        await patience.pause(
            await session.column(
                """SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted
                   AND (classid, objid) = (hashtext('auditroll')::oid, hashtext($1)::oid)""",
                str(master),
            )
        )


async def lock_table_size(session: Session) -> int:
    size: int = await session.value(
        """SELECT current_setting('max_locks_per_transaction')::int
                  * (current_setting('max_connections')::int + current_setting('max_prepared_transactions')::int)"""
    )
    return size


def _lock(tables: Sequence[Name], mode: str) -> str:
    return f"LOCK TABLE {', '.join(f'ONLY {table}' for table in tables)} IN {mode} MODE"
