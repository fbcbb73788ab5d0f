"""One connection. Nothing outlives a transaction, so a pooler in transaction mode is safe."""

import os
from collections import namedtuple
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from auditroll.db.address import connection_parameters
from auditroll.db.names import literal
from auditroll.errors import AuditrollError, ConfigError
from auditroll.settings import DatabaseSettings

EXPECTED_FAILURES = (AuditrollError, psycopg.Error, OSError)
OLDEST_SERVER = 140000


class Session:
    """Parameters are written $1, $2, so a % in a user's name stays a %."""

    def __init__(self, connection: psycopg.AsyncConnection[Any], settings: DatabaseSettings, path: str | None) -> None:
        self.connection = connection
        self.settings = settings
        self._cursors = 0
        self.patience_millis = int(settings.lock_patience_seconds * 1000)
        # The role's own defaults must not cut our work short, or change how values read back.
        self._locals: dict[str, object] = {
            "statement_timeout": 0,
            "idle_in_transaction_session_timeout": 0,
            "lock_timeout": self.patience_millis,
            "TimeZone": "UTC",
            "DateStyle": "ISO",
            "IntervalStyle": "postgres",
            "extra_float_digits": 3,
            "standard_conforming_strings": "on",
            "row_security": "off",
            "jit": "off",
            "maintenance_work_mem": f"{min(settings.memory_mb, 1024)}MB",
        }
        if connection.info.server_version >= 170000:
            self._locals["transaction_timeout"] = 0
        if path:
            self._locals["search_path"] = path

    async def run(self, statement: str, *parameters: object) -> int:
        return (await self.connection.execute(statement, parameters or None)).rowcount

    async def run_all(self, statements: list[str]) -> None:
        if statements:
            await self.run(";\n".join(statements))

    async def rows(self, query: str, *parameters: object) -> list[Any]:
        return await (await self.connection.execute(query, parameters or None)).fetchall()

    async def row(self, query: str, *parameters: object) -> Any:
        return await (await self.connection.execute(query, parameters or None)).fetchone()

    async def value(self, query: str, *parameters: object) -> Any:
        row = await self.row(query, *parameters)
        return None if row is None else row[0]

    async def batches(self, query: str, size: int = 10_000) -> AsyncIterator[list[tuple[Any, ...]]]:
        """A long result in parts. Other statements may run in between."""
        self._cursors += 1
        name = f"auditroll_{self._cursors}"
        await self.run(f"SET LOCAL cursor_tuple_fraction = 1; DECLARE {name} NO SCROLL CURSOR FOR {query}")
        cursor = self.connection.cursor(row_factory=tuple_row)
        while rows := await (await cursor.execute(f"FETCH {size} FROM {name}")).fetchall():
            yield rows
        await self.run(f"CLOSE {name}")

    async def insert_rows(self, table: str, rows: Iterable[Sequence[object]]) -> None:
        async with self.connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                await copy.write_row(row)

    def set_for_each_transaction(self, values: Mapping[str, object]) -> None:
        self._locals |= values

    async def column(self, query: str, *parameters: object) -> list[Any]:
        return [row[0] for row in await self.rows(query, *parameters)]

    @asynccontextmanager
    async def transaction(self, mode: str = "ISOLATION LEVEL READ COMMITTED") -> AsyncIterator[None]:
        async with self._block(f"BEGIN {mode}; {set_local(self._locals)}; {_WHERE_IT_APPLIES}", "COMMIT", "ROLLBACK"):
            yield

    @asynccontextmanager
    async def savepoint(self) -> AsyncIterator[None]:
        async with self._block("SAVEPOINT attempt", "RELEASE attempt", "ROLLBACK TO attempt; RELEASE attempt"):
            yield

    @asynccontextmanager
    async def trial(self) -> AsyncIterator[None]:
        """Undone even if it succeeds."""
        undo = "ROLLBACK TO trial; RELEASE trial"
        async with self._block("SAVEPOINT trial", undo, undo):
            yield

    @asynccontextmanager
    async def tuned(self, values: Mapping[str, object]) -> AsyncIterator[None]:
        """Server settings for a few statements. After an error the rollback undoes them."""
        earlier = ", ".join(f"current_setting('{name}')" for name in values)
        settings = await self.row(f"SELECT {earlier}, {set_local(values).removeprefix('SELECT ')}")
        yield
        await self.run(set_local(dict(zip(values, settings, strict=False))))

    @asynccontextmanager
    async def _block(self, begin: str, commit: str, rollback: str) -> AsyncIterator[None]:
        try:
            await self.run(begin)
            yield
        except Exception:
            # A lost connection has rolled back already, and the first error is the one to report.
            with suppress(psycopg.Error):
                await self.run(rollback)
            raise
        await self.run(commit)


# A checkpoint must never be ahead of a commit that a crash can undo, and a killed client must not keep its locks
# until its statement ends.
_WHERE_IT_APPLIES = """
    SET CONSTRAINTS ALL IMMEDIATE;
    SELECT CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'local', true)
           END, CASE WHEN version() ~* 'linux' THEN set_config('client_connection_check_interval', '500', true) END"""


def set_local(values: Mapping[str, object]) -> str:
    return "SELECT " + ", ".join(f"set_config('{name}', {literal(str(value))}, true)" for name, value in values.items())


@asynccontextmanager
async def connect(settings: DatabaseSettings, key: str = "db.url") -> AsyncIterator[Session]:
    """`key` is where the URL came from, for messages."""
    parameters: dict[str, Any] = {
        "fallback_application_name": "auditroll",
        "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "10"),
        "keepalives_idle": "60",
        **connection_parameters(settings, key),
        "client_encoding": "UTF8",
    }
    search_path = parameters.pop("search_path", None)
    try:
        connection = await psycopg.AsyncConnection.connect(
            autocommit=True,
            prepare_threshold=None,
            cursor_factory=psycopg.AsyncRawCursor,
            row_factory=_named_rows,
            **parameters,
        )
    except psycopg.Error as error:
        cause = str(error).splitlines()[0].removeprefix("connection failed: ").removeprefix("connection is bad: ")
        raise AuditrollError(f"Cannot reach the database: {cause}. Check the server, {key} and the password.") from None
    try:
        if connection.info.server_version < OLDEST_SERVER:
            raise AuditrollError("auditroll needs PostgreSQL 14 or later.")
        yield Session(connection, settings, search_path)
    finally:
        if connection.info.transaction_status == TransactionStatus.ACTIVE:
            with suppress(psycopg.Error):
                await connection.cancel_safe(timeout=2)
        await connection.close()


def _named_rows(cursor: psycopg.AsyncCursor[Any]) -> Callable[[Sequence[Any]], Any]:
    """Unlike psycopg's namedtuple_row, this takes any column names, repeated ones too."""
    return _row_maker(tuple(column.name for column in cursor.description or ()))


@lru_cache(maxsize=256)
def _row_maker(names: tuple[str, ...]) -> Callable[[Sequence[Any]], Any]:
    make_type: Any = namedtuple
    row_type = make_type("Row", names, rename=True)
    return lambda values: row_type(*values)


def explain(error: BaseException) -> str:
    """A failure in one line."""
    if isinstance(error, psycopg.Error):
        text = error.diag.message_primary or str(error)
        if error.diag.message_detail:
            text += f" ({error.diag.message_detail})"
        return f"PostgreSQL: {' '.join(text.split())}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, EXPECTED_FAILURES) else f"Unexpected {error!r}"


@asynccontextmanager
async def blamed_on(field: str) -> AsyncIterator[None]:
    """For statements that hold a user's SQL."""
    try:
        yield
    except (psycopg.ProgrammingError, psycopg.DataError) as error:
        raise ConfigError(f"{field}: {explain(error).removeprefix('PostgreSQL: ')}.") from None
