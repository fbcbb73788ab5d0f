"""Streams a file into a typed temporary table."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from auditroll.db.names import identifier
from auditroll.db.session import Session
from auditroll.db.streams import copy_chunks
from auditroll.deliveries.model import Constraint, Entity
from auditroll.deliveries.target import Target
from auditroll.files.fields import DataType

LINE, UNREADABLE = '"~line"', '"~unreadable"'


def staged_name(field_name: str) -> str:
    """A field such as Amount is `amount` in a check, as it would be had SQL made the table."""
    return identifier(field_name.lower() if field_name.isidentifier() else field_name)


@dataclass
class Stage:
    """One entity's rows. An unreadable value is NULL, and "~unreadable" has a 1 at its field's place."""

    number: int
    entity: Entity
    path: Path | None
    target: Target | None
    constraints: list[Constraint]
    rows: int = 0
    skipped: int = 0
    # The first unreadable value of each field, for the message.
    examples: dict[str, str] = field(default_factory=dict)

    @property
    def table(self) -> str:
        return f"pg_temp.auditroll_stage_{self.number}"

    @property
    def kept(self) -> str:
        """The rows that are not skipped, once validation has run."""
        return f"(SELECT * FROM {self.table} s WHERE NOT {self.is_skipped})" if self.skipped else self.table

    @property
    def is_skipped(self) -> str:
        return f"EXISTS (SELECT FROM pg_temp.auditroll_skipped k WHERE (k.stage, k.line) = ({self.number}, s.{LINE}))"

    @property
    def types(self) -> list[DataType]:
        return [self.target.narrowed(f.name, f.type) if self.target else f.type for f in self.entity.fields]

    def unreadable(self, field_name: str) -> str:
        place = [each.name for each in self.entity.fields].index(field_name)
        return f"(substr({UNREADABLE}, {place + 1}, 1) = '1') IS TRUE"

    def as_stored(self, field_name: str) -> str:
        """Its value in row s, in the target column's type."""
        assert self.target
        column = self.target.of_field[field_name]
        # A cast to varchar(n) would cut a long value, where storing it fails.
        return f"s.{staged_name(field_name)}::{'text' if column.base in ('varchar', 'bpchar') else column.type}"


async def load_stage(session: Session, stage: Stage) -> None:
    columns = [f"{staged_name(f.name)} {kind.sql}" for f, kind in zip(stage.entity.fields, stage.types, strict=True)]
    await session.run(
        f"CREATE TEMP TABLE {stage.table} ({LINE} bigint, {UNREADABLE} text, {', '.join(columns)}) ON COMMIT DROP"
    )
    if stage.path:
        await copy_chunks(session, f"COPY {stage.table} FROM STDIN (FORMAT csv)", _chunks(stage, stage.path))
        async with session.tuned({"default_statistics_target": 10}):
            await session.run(f"ANALYZE {stage.table}")


def _chunks(stage: Stage, path: Path) -> Iterator[bytes]:
    from auditroll.files.arrow import pa, pc
    from auditroll.files.conversion import NULL, convert, open_described
    from auditroll.files.reader import as_csv

    entity, types = stage.entity, stage.types
    with open_described(path, entity) as (file, places):
        for batch in file.batches():
            values, wrong = [], []
            for each, kind, place in zip(entity.fields, types, places, strict=True):
                converted, unreadable = convert(batch.columns[place], each, kind, entity)
                values.append(converted)
                wrong.append(unreadable)
                if unreadable.true_count and each.name not in stage.examples:
                    text = batch.columns[place].filter(unreadable)[0].as_py()
                    stage.examples[each.name] = f"{each.name} is {text[:80]!r}, not {each.expectation(kind)}"
            marks = pa.nulls(len(batch), pa.string())
            if any(flags.true_count for flags in wrong):
                marks = pc.binary_join_element_wise(*(pc.if_else(flags, "1", "0") for flags in wrong), "")
                marks = pc.if_else(pc.match_substring(marks, "1"), marks, NULL)
            stage.rows += len(batch)
            yield as_csv([batch.lines, marks, *values])
