"""The log of runs. A run is alive while some connection holds its advisory lock, so a crash frees its slot."""

from datetime import datetime
from typing import Any

from auditroll.controls.results import Count
from auditroll.controls.store import Store, StoredControl, UnknownError
from auditroll.controls.windows import Window
from auditroll.db.session import Session
from auditroll.errors import AuditrollError

ALIVE = """EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND granted
                   AND (classid, objid) = (hashtext('auditroll run')::oid, process_id::oid)
                   AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))"""
OPEN = "status IN ('I', 'P')"
DIED = "The process ended, or lost its connection, before the run did."
Run = dict[str, Any]


class EndedError(AuditrollError):
    """Too late to cancel."""


async def take_lease(lease: Session) -> int:
    """A new process_id, alive until the caller's transaction ends."""
    process_id: int = await lease.value(
        "SELECT nextval(pg_get_serial_sequence('auditroll.control_runs', 'process_id'))"
    )
    await lease.run("SELECT pg_advisory_xact_lock(hashtext('auditroll run'), $1::integer)", process_id)
    return process_id


async def enqueue(store: Store, process_id: int, stored: StoredControl, window: Window, iteration: int | None) -> None:
    await store.rows(
        """INSERT INTO auditroll.control_runs
               (process_id, control_id, control_version, control_name, iteration_id, date_from, date_to)
           VALUES ($1, $2, $3, $4, $5, $6, $7) RETURNING 1""",
        *(process_id, stored.id, stored.version, stored.control.control_name, iteration, *window),
    )


async def try_to_start(store: Store, process_id: int, stored: StoredControl) -> bool:
    """In order of arrival, while fewer than instance_limit are running."""
    async with store.session.transaction():
        await store.session.run("SELECT FROM auditroll.controls WHERE control_id = $1 FOR NO KEY UPDATE", stored.id)
        await store.session.run(
            f"""UPDATE auditroll.control_runs SET status = 'E', message = $2, end_date = now()
                WHERE control_id = $1 AND {OPEN} AND NOT {ALIVE}""",
            stored.id,
            DIED,
        )
        started = await store.session.run(
            """UPDATE auditroll.control_runs SET status = 'P', start_date = clock_timestamp() WHERE process_id = $2
               AND $3 > (SELECT count(*) FROM auditroll.control_runs
                         WHERE control_id = $1 AND (status = 'P' OR status = 'I' AND process_id < $2))""",
            stored.id,
            process_id,
            stored.control.instance_limit,
        )
    return bool(started)


async def finish(store: Store, process_id: int, status: str, message: str | None, counts: list[Count]) -> None:
    figures: dict[str, object] = {}
    total = Count(sum(count.fetched for count in counts), sum(count.errors for count in counts))
    for suffix, (fetched, errors) in zip(("", "_a", "_b"), [total, *counts] if counts[1:] else counts, strict=False):
        level = 100 * errors / fetched if fetched else 0.0
        values = {
            "fetched_number": fetched,
            "success_number": fetched - errors,
            "error_number": errors,
            "error_level": level,
        }
        figures |= {name + suffix: value for name, value in values.items()}
    assignments = "".join(f", {name} = ${place}" for place, name in enumerate(figures, 4))
    await store.rows(
        f"""UPDATE auditroll.control_runs SET status = $2, message = $3, end_date = clock_timestamp(){assignments}
            WHERE process_id = $1 RETURNING 1""",
        *(process_id, status, message, *figures.values()),
    )


async def request_cancel(store: Store, process_id: int) -> None:
    if (run := await read_run(store, process_id))["status"] not in "IP":
        raise EndedError(f"Run {process_id} has ended already, with status {run['status']}.")
    await store.rows(
        "UPDATE auditroll.control_runs SET cancel_requested = true WHERE process_id = $1 RETURNING 1", process_id
    )


async def cancel_is_requested(lease: Session, process_id: int) -> bool:
    return bool(
        await lease.value("SELECT cancel_requested FROM auditroll.control_runs WHERE process_id = $1", process_id)
    )


async def to_be_removed(store: Store, stored: StoredControl, current: int) -> list[int]:
    """Runs past days_retention, and any that died between storing its rows and saying so."""
    rows = await store.rows(
        """SELECT process_id FROM auditroll.control_runs WHERE control_id = $1 AND NOT results_removed
           AND process_id <> $2
           AND (status = 'D' AND end_date < now() - make_interval(days => $3) OR status IN ('E', 'C'))""",
        *(stored.id, current, stored.control.days_retention),
    )
    return [row.process_id for row in rows]


async def mark_removed(store: Store, process_ids: list[int]) -> None:
    await store.rows(
        "UPDATE auditroll.control_runs SET results_removed = true WHERE process_id = ANY ($1::integer[]) RETURNING 1",
        process_ids,
    )


async def read_runs(
    store: Store, where: str = "true", *parameters: object, limit: int = 50, offset: int = 0
) -> list[Run]:
    """Newest first."""
    runs = []
    for row in await store.rows(
        f"""SELECT *, CASE WHEN {OPEN} THEN NOT {ALIVE} END AS died FROM auditroll.control_runs WHERE {where}
            ORDER BY process_id DESC LIMIT {limit} OFFSET {offset}""",
        *parameters,
    ):
        run = {
            name: value.isoformat() if isinstance(value, datetime) else value for name, value in row._asdict().items()
        }
        del run["cancel_requested"]
        if run.pop("died"):
            run |= {"status": "E", "message": DIED}
        runs.append(run)
    return runs


async def read_run(store: Store, process_id: int) -> Run:
    for run in await read_runs(store, "process_id = $1", process_id):
        return run
    raise UnknownError(f"There is no run {process_id}. See: audit-client control runs")
