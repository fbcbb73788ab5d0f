"""The rows that were not stored: each with its line, its original text and every reason."""

import csv
import io
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from auditroll.db.session import Session
from auditroll.deliveries.staging import Stage
from auditroll.deliveries.validation import VIOLATIONS
from auditroll.durable import Draft, folder_failure
from auditroll.files.cells import inert

SAMPLES_PER_ENTITY = 100
SAMPLE_CHARACTERS = 2000


class Reject(NamedTuple):
    entity: str
    line: int
    reasons: list[str]
    original: str


async def gather_rejects(session: Session, stages: list[Stage], refused: bool, path: Path | None) -> list[Reject]:
    """Writes them all to `path`, and returns a bounded sample. Of a refused delivery, any row with a violation."""
    samples: list[Reject] = []
    try:
        with ExitStack() as stack:
            draft = stack.enter_context(Draft(path.parent, path.name, 0o640)) if path else None
            if draft:
                draft.file.write(b"entity,line,reasons,text\n")
            for stage in stages:
                wanted = len(samples) + SAMPLES_PER_ENTITY
                async for batch in _batches(session, stage, refused, None if draft else SAMPLES_PER_ENTITY):
                    samples += [
                        r._replace(original=r.original[:SAMPLE_CHARACTERS]) for r in batch[: wanted - len(samples)]
                    ]
                    if draft:
                        text = io.StringIO()
                        rows = (
                            [inert(r.entity), r.line, inert("; ".join(r.reasons)), inert(r.original)] for r in batch
                        )
                        csv.writer(text, lineterminator="\n").writerows(rows)
                        draft.file.write(text.getvalue().encode())
            if draft and path:
                draft.publish(path)
    except OSError as error:
        raise folder_failure(f"write the rejects to {path}", Path(path or ".").parent, error) from None
    return samples


async def _batches(session: Session, stage: Stage, refused: bool, limit: int | None) -> AsyncIterator[list[Reject]]:
    from auditroll.files.conversion import open_described
    from auditroll.files.reader import OriginalRows

    if not stage.path or not (refused or stage.skipped):
        return
    names = [constraint.name for constraint in stage.constraints]
    skipping = [
        place for place, constraint in enumerate(stage.constraints) if refused or constraint.action == "SKIP_ROW"
    ]
    with open_described(stage.path, stage.entity) as (file, _):
        originals = OriginalRows(file)
        async for rows in session.batches(
            f"""SELECT line, array_agg(CASE WHEN cascaded THEN -1 - place ELSE place END ORDER BY place)
                FROM {VIOLATIONS}
                WHERE stage = {stage.number} AND line > 0 GROUP BY line
                    HAVING bool_or(place = ANY (ARRAY{skipping}::int[]))
                ORDER BY line LIMIT {limit or "ALL"}"""
        ):
            yield [
                Reject(
                    stage.entity.name,
                    line,
                    [names[place] if place >= 0 else f"{names[-1 - place]} (cascade)" for place in places],
                    originals.at(line),
                )
                for line, places in rows
            ]
