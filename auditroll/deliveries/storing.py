"""Puts the kept rows in their targets, as new rows or as new versions."""

from contextlib import suppress
from datetime import datetime
from graphlib import CycleError, TopologicalSorter

from auditroll.db.names import identifier, identifiers, literal
from auditroll.db.session import Session
from auditroll.deliveries.staging import Stage
from auditroll.deliveries.target import AGREEMENT, END, START
from auditroll.deliveries.validation import same_key


async def store_rows(session: Session, stages: list[Stage], agreement: str, snapshot: datetime) -> None:
    for stage in await _parents_first(session, stages):
        target, fields = stage.target, [field.name for field in stage.entity.fields]
        assert target
        columns, values = target.column_names(fields), [stage.as_stored(name) for name in fields]
        if not stage.entity.history:
            await session.run(
                f"INSERT INTO {target.name} ({identifiers(columns)}) OVERRIDING SYSTEM VALUE "
                f"SELECT {', '.join(values)} FROM {stage.kept} s"
            )
            continue
        marks = {START: f"{literal(snapshot.isoformat())}::timestamptz"}
        marks |= {AGREEMENT: literal(agreement)} if AGREEMENT in target.columns else {}
        current = f"t.{END} IS NULL" + (f" AND t.{AGREEMENT} = {marks[AGREEMENT]}" if AGREEMENT in marks else "")
        stored = ", ".join(f"t.{identifier(column)}" for column in columns)
        # Rows are found again by their place, so no one else may move them meanwhile.
        await session.run(f"LOCK TABLE {target.name} IN SHARE ROW EXCLUSIVE MODE")
        # One join finds what is new, changed or missing. A skipped row leaves its stored version as it is.
        await session.run(
            f"""CREATE TEMP TABLE {stage.table}_changes ON COMMIT DROP AS
                SELECT t."~table", t."~place", s.* FROM {stage.kept} s
                FULL JOIN (SELECT tableoid AS "~table", ctid AS "~place", * FROM {target.name} t WHERE {current}) t
                     ON {same_key(stage)}
                WHERE ROW({stored}) IS DISTINCT FROM ROW({", ".join(values)})"""
        )
        was_skipped = f"EXISTS (SELECT FROM {stage.table} s WHERE {same_key(stage)} AND {stage.is_skipped})"
        await session.run(
            f"""UPDATE {target.name} t SET {END} = {marks[START]} FROM {stage.table}_changes c
                WHERE (t.tableoid, t.ctid) = (c."~table", c."~place")
                  AND (c."~line" IS NOT NULL OR {f"NOT {was_skipped}" if stage.skipped else "true"});
                INSERT INTO {target.name} ({identifiers([*columns, *marks])}) OVERRIDING SYSTEM VALUE
                SELECT {", ".join([*values, *marks.values()])} FROM {stage.table}_changes s WHERE "~line" IS NOT NULL"""
        )


async def _parents_first(session: Session, stages: list[Stage]) -> list[Stage]:
    """By the targets' foreign keys."""
    oids = [stage.target.oid for stage in stages if stage.target]
    order = TopologicalSorter[int]({oid: [] for oid in oids})
    for child, parent in await session.rows(
        """SELECT conrelid, confrelid FROM pg_constraint
           WHERE conrelid = ANY ($1::oid[]) AND confrelid = ANY ($1::oid[]) AND conrelid <> confrelid""",
        oids,
    ):
        order.add(child, parent)
    with suppress(CycleError):
        ranks = list(order.static_order())
        return sorted(stages, key=lambda stage: ranks.index(stage.target.oid if stage.target else 0))
    return stages
