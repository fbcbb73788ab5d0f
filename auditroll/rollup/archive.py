"""A table as a gzipped CSV file, and back."""

import asyncio
import csv
import hashlib
import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import cast
from urllib.parse import quote

from isal import igzip, isal_zlib

from auditroll.db.names import Name, identifier, identifiers
from auditroll.db.streams import CHUNK_BYTES, copy_in, copy_out
from auditroll.durable import Draft, folder_failure
from auditroll.errors import AuditrollError
from auditroll.rollup.catalog import Archive
from auditroll.rollup.job import Table
from auditroll.rollup.timeline import Bounds

UNREADABLE = (OSError, EOFError, UnicodeError, cast(type[Exception], isal_zlib.error))


async def write_archive(table: Table, name: Name, bounds: Bounds, folder: Path) -> tuple[Archive, str]:
    """Returns its record and the snapshot that it holds, once the file has been synced and read back."""
    stem = f"{quote(name.schema, safe='')}.{quote(name.table, safe='')}"
    query = f"SELECT {identifiers(table.master.stored_columns)} FROM ONLY {name}"
    digest = hashlib.sha256()
    try:
        with Draft(folder, stem, 0o640) as draft:
            with igzip.IGzipFile("", "wb", 1, draft.file, mtime=0) as packed:

                def write(data: bytes) -> None:
                    digest.update(data)
                    packed.write(data)

                copied = await copy_out(table.session, query, "FORMAT csv, HEADER", write)
            await asyncio.to_thread(draft.sync)
            if await _digest(draft.path) != digest.hexdigest():
                raise OSError("it did not read back as it was written")
            path = await _free_name(folder, stem, digest.hexdigest())
            draft.publish(path)
    except UNREADABLE as error:
        raise folder_failure(f"archive {name.table} in {folder}", folder, error) from None
    return Archive(bounds, path.name, digest.hexdigest(), copied.rows), copied.snapshot


async def load_archive(table: Table, archive: Archive, target: Name) -> None:
    """Into a table made in this transaction. Columns that the master has lost since are left out."""
    if not table.settings.archive_dir or not archive.file_name:
        raise AuditrollError(f"{target.table} is in the archive {archive.file_name}. Set retention.archive.dir.")
    path = table.settings.archive_dir / archive.file_name
    try:
        if await _digest(path) != archive.sha256:
            raise AuditrollError(f"{path} is not the archive that was written. Nothing was restored.")
        with igzip.open(path, "rt", encoding="utf-8", newline="") as text:
            columns = next(csv.reader(text))
        lost = [identifier(column) for column in columns if column not in table.master.columns]
        await table.session.run_all([f"ALTER TABLE {target} ADD COLUMN {column} text" for column in lost])
        with igzip.open(path, "rb") as packed:
            statement = f"COPY {target} ({identifiers(columns)}) FROM STDIN (FORMAT csv, HEADER, FREEZE)"
            await copy_in(table.session, statement, packed.read)
    except UNREADABLE as error:
        raise folder_failure(f"read the archive {path}", path.parent, error) from None
    await table.session.run_all([f"ALTER TABLE {target} DROP COLUMN {column}" for column in lost])


async def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with igzip.open(path, "rb") as packed:
        while data := packed.read(CHUNK_BYTES):
            digest.update(data)
            await asyncio.sleep(0)
    return digest.hexdigest()


async def _free_name(folder: Path, stem: str, digest: str) -> Path:
    """Never that of a different archive, which may hold rows that this one lacks."""
    for number in count(1):
        path = folder / f"{stem}{f'.{number}' * (number > 1)}.csv.gz"
        with suppress(*UNREADABLE):
            if not os.path.lexists(path) or await _digest(path) == digest:
                break
    return path
