"""The time column. Its values are handled as milliseconds: since the epoch, or on the wall clock for `timestamp`."""

from dataclasses import dataclass
from datetime import UTC, date, tzinfo
from typing import Literal, NamedTuple

from auditroll.days import DAY, day_at, first_millis, from_millis
from auditroll.db.names import identifier

TimeType = Literal["bigint", "timestamptz", "timestamp"]
TIME_TYPES: dict[str, TimeType] = {"int8": "bigint", "timestamptz": "timestamptz", "timestamp": "timestamp"}


class Bounds(NamedTuple):
    starts: int
    ends: int

    @property
    def width(self) -> int:
        return self.ends - self.starts


@dataclass(frozen=True)
class Timeline:
    column: str
    type: TimeType
    zone: tzinfo

    @property
    def sql(self) -> str:
        return identifier(self.column)

    @property
    def value_zone(self) -> tzinfo:
        return UTC if self.type == "timestamp" else self.zone

    def bounds(self, day: date) -> Bounds:
        return Bounds(first_millis(day, self.value_zone), first_millis(day + DAY, self.value_zone))

    def day_at(self, millis: int) -> date | None:
        return day_at(millis, self.value_zone)

    def text(self, millis: int) -> str:
        if self.type == "bigint":
            return str(millis)
        return from_millis(millis, UTC).isoformat(" ").removesuffix("+00:00" if self.type == "timestamp" else "")

    def constant(self, millis: int) -> str:
        return f"'{self.text(millis)}'::{self.type}"

    def array(self, values: list[int]) -> str:
        return "'{" + ",".join(f'"{self.text(value)}"' for value in values) + f"}}'::{self.type}[]"

    def within(self, bounds: Bounds) -> str:
        return f"{self.sql} >= {self.constant(bounds.starts)} AND {self.sql} < {self.constant(bounds.ends)}"

    def millis(self, expression: str) -> str:
        if self.type == "bigint":
            return f"({expression})"
        return f"(extract(epoch FROM ({expression})::{self.type}) * 1000)"

    def bucket(self, starts: int, width: int, alias: str = "") -> str:
        value = f"{alias}{identifier(self.column)}"
        if self.type == "bigint":
            return f"({value} - ({value} - {self.constant(starts)}) % {width})"
        return f"date_bin({self._step(width)}, {value}, {self.constant(starts)})"

    def same_bucket(self, starts: int, width: int) -> str:
        """Row a lies in row b's bucket, in a form that an index on a can serve."""
        first = self.bucket(starts, width, "b.")
        return f"a.{self.sql} >= {first} AND a.{self.sql} < {first} + {self._step(width)}"

    def _step(self, width: int) -> str:
        return str(width) if self.type == "bigint" else f"interval '{width} milliseconds'"
