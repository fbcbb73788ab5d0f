"""Reads a table's real bounds from its partition bound or CHECK constraints, however they were written."""

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from auditroll.days import EPOCH
from auditroll.db.session import Session
from auditroll.rollup.timeline import Bounds, Timeline

QUOTED = r"'(?:[^']|'')*'" + r'|"(?:[^"]|"")*"'
COLUMN = re.compile(r'\(?("(?:[^"]|"")+"|[^\W\d][\w$]*)\)?(?:::(?:numeric|double precision))?')
PLAIN_VALUE = re.compile(r"'?(-?\d+)'?(?:::\w+)?|'(\d{4}-[\d :.+-]+)'(?:::(timestamp with(?:out)? time zone))?")
FAR = str(1 << 62)
UNBOUNDED = {"MINVALUE": f"-{FAR}", "'-infinity'": f"-{FAR}", "MAXVALUE": FAR, "'infinity'": FAR}
MIRRORED = {">=": "<=", ">": "<", "<=": ">=", "<": ">"}


class Limit(NamedTuple):
    """`column operator value`"""

    operator: str
    value: str


def partition_limits(bound: str) -> list[Limit]:
    match = re.fullmatch(r"FOR VALUES FROM \((.+)\) TO \((.+)\)", bound)
    if not match:
        return []
    starts, ends = (UNBOUNDED.get(value, value) for value in match.groups())
    return [Limit(">=", starts), Limit("<", ends)]


def check_limits(condition: str, column: str) -> list[Limit]:
    """From a condition and a column name, both as PostgreSQL prints them."""
    parts, separators = _split(condition, " AND ")
    if separators:
        return [limit for part in parts for limit in check_limits(part, column)]
    sides, operators = _split(condition, " [<>]=? ")
    if len(operators) != 1:
        return []
    operator = operators[0].strip()
    for subject, value, direction in ((*sides, operator), (*reversed(sides), MIRRORED[operator])):
        named = COLUMN.fullmatch(subject)
        if named and named[1] == column and not COLUMN.fullmatch(value):
            return [Limit(direction, value)]
    return []


async def resolve(session: Session, time: Timeline, tables: list[list[Limit]]) -> list[Bounds | None]:
    values = {limit.value: _plain_value(limit.value, time) for limits in tables for limit in limits}
    expressions = [text for text, value in values.items() if value is None]
    if expressions:
        # An expression such as `ts >= date '2024-03-01'` means that date in the table's zone.
        async with session.tuned({"TimeZone": time.zone}):
            found = await session.value(f"SELECT ARRAY[{', '.join(map(time.millis, expressions))}]::float8[]")
        values.update(zip(expressions, found, strict=True))
    return [_tightest([(limit.operator, values[limit.value]) for limit in limits]) for limits in tables]


def _tightest(limits: list[tuple[str, float | None]]) -> Bounds | None:
    edges = [
        (operator[0], math.ceil(value) if operator in (">=", "<") else math.floor(value) + 1)
        for operator, value in limits
        if value is not None and math.isfinite(value)
    ]
    starts, ends = ([edge for side, edge in edges if side == wanted] for wanted in "><")
    return Bounds(max(starts), min(ends)) if starts and ends else None


def _plain_value(text: str, time: Timeline) -> float | None:
    match = PLAIN_VALUE.fullmatch(text)
    if not match:
        return None
    if match[1]:
        return int(match[1])
    instant = datetime.fromisoformat(match[2])
    if (instant.tzinfo is None) != (time.type == "timestamp"):
        return None
    elapsed = instant.replace(tzinfo=instant.tzinfo or UTC) - EPOCH
    return (elapsed.days * 86_400 + elapsed.seconds) * 1000 + elapsed.microseconds / 1000


def _split(text: str, separator: str) -> tuple[list[str], list[str]]:
    """Splits `(a separator b)` at its outermost level."""
    cuts = list(_at_depth_one(text, separator)) if text.startswith("(") and text.endswith(")") else []
    edges = [1, *(edge for cut in cuts for edge in cut.span()), len(text) - 1]
    return [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)], [cut[0] for cut in cuts]


def _at_depth_one(text: str, separator: str) -> Iterator[re.Match[str]]:
    depth = 0
    for token in re.finditer(f"{QUOTED}|[()]|({separator})", text):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if token[1] and depth == 1:
            yield token
