"""Bulk COPY between the server and a file, in constant memory."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryFile
from typing import NamedTuple

from psycopg import AsyncCopy, errors
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from auditroll.db.session import Session

CHUNK_BYTES = 1 << 18


class Copied(NamedTuple):
    rows: int
    snapshot: str


async def copy_out(session: Session, query: str, options: str, write: Callable[[bytes], object]) -> Copied:
    """`write` gets whole rows. Also tells which snapshot they came from."""
    notices: list[str] = []

    def listen(notice: errors.Diagnostic) -> None:
        if (notice.message_primary or "").startswith("auditroll snapshot "):
            notices.append(str(notice.message_primary))

    announced = f"SELECT * FROM ({query}) rows WHERE (SELECT auditroll.announce_snapshot())"
    session.connection.add_notice_handler(listen)
    try:
        rows = await _stream_out(session, f"COPY ({announced}) TO STDOUT ({options})", write)
    finally:
        session.connection.remove_notice_handler(listen)
    return Copied(rows, notices[-1].split()[-1])


async def transfer(source: Session, query: str, destination: Session, table: str) -> None:
    """Through a file, so that the source is held no longer than it takes to read."""
    with TemporaryFile() as spool:
        await _stream_out(source, f"COPY ({query}) TO STDOUT", spool.write)
        spool.seek(0)
        await copy_in(destination, f"COPY {table} FROM STDIN", spool.read)


async def _stream_out(session: Session, statement: str, write: Callable[[bytes], object]) -> int:
    """Reads through libpq itself, since psycopg's copy() awaits each row."""
    wire, last_chunk = session.connection.pgconn, b""
    try:
        wire.send_query(statement.encode())
        await _flush(wire)
        result = await _next_result(wire)
        if result and result.status == ExecStatus.COPY_OUT:
            last_chunk = await _drain(wire, write)
            result = await _next_result(wire)
        await _next_result(wire)
    except OSError:
        # The file failed in mid-stream, and the connection cannot be used until the stream ends.
        await session.connection.cancel_safe(timeout=2)
        await _drain(wire, len)
        while await _next_result(wire):
            pass
        raise
    assert result
    if result.status != ExecStatus.COMMAND_OK:
        state = (result.error_field(DiagnosticField.SQLSTATE) or b"08006").decode()
        message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        raise errors.lookup(state)(message.decode(errors="replace"))
    write(last_chunk)
    return result.command_tuples or 0


async def copy_in(session: Session, statement: str, read: Callable[[int], bytes]) -> None:
    async with session.connection.cursor().copy(statement) as copy:
        while chunk := read(CHUNK_BYTES):
            await _send(copy, chunk)


async def copy_chunks(session: Session, statement: str, chunks: Iterator[bytes]) -> None:
    """A thread makes each chunk while the server takes the one before."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, chunks, b"")
        async with session.connection.cursor().copy(statement) as copy:
            while chunk := await asyncio.wrap_future(coming):
                coming = thread.submit(next, chunks, b"")
                await _send(copy, chunk)


async def _send(copy: AsyncCopy, chunk: bytes) -> None:
    await copy.write(chunk)
    # Or libpq would hold all that the server has not read yet.
    await _flush(copy.connection.pgconn)


async def _drain(wire: PGconn, write: Callable[[bytes], object]) -> bytes:
    """Returns the last chunk unwritten: were writing it to fail, there would be no stream left to cancel."""
    next_row, rows = wire.get_copy_data, bytearray()
    while True:
        size, row = next_row(1)
        if not size:
            # libpq reads a few kilobytes at a time, and a trip through the event loop for each would cost more.
            wire.consume_input()
            size, row = next_row(1)
        if not size:
            await _receive(wire)
        while size > 0:
            rows += row
            size, row = next_row(1)
        if size < 0 or len(rows) >= CHUNK_BYTES:
            chunk, rows = bytes(rows), bytearray()
            if size < 0:
                break
            write(chunk)
            await asyncio.sleep(0)
    return chunk


async def _next_result(wire: PGconn) -> PGresult | None:
    while wire.is_busy():
        await _receive(wire)
    return wire.get_result()


async def _receive(wire: PGconn) -> None:
    loop = asyncio.get_running_loop()
    await _until_ready(wire.socket, loop.add_reader, loop.remove_reader)
    wire.consume_input()


async def _flush(wire: PGconn) -> None:
    loop = asyncio.get_running_loop()
    await asyncio.sleep(0)
    while wire.flush():
        await _until_ready(wire.socket, loop.add_writer, loop.remove_writer)


async def _until_ready(
    socket: int, watch: Callable[[int, Callable[[], None]], None], unwatch: Callable[[int], bool]
) -> None:
    ready = asyncio.Event()
    watch(socket, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(socket)
