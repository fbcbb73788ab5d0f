"""`audit`: messages received, and latency percentiles, over a time range."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from itertools import accumulate
from typing import NamedTuple

from auditroll.days import from_millis, in_zone, to_millis
from auditroll.db.names import Name, identifier, identifiers
from auditroll.errors import AuditrollError, ConfigError
from auditroll.rollup.catalog import Day
from auditroll.rollup.job import Job, Table
from auditroll.rollup.timeline import Bounds

LOST = 600


@dataclass(frozen=True)
class Question:
    starts: datetime
    ends: datetime
    zone: tzinfo | None
    group: list[str]
    filters: list[tuple[str, list[str]]]
    percentiles: list[Decimal]


class Answer(NamedTuple):
    values: tuple[str | None, ...]
    received: int
    latencies: list[int | None]


async def ask(job: Job, question: Question) -> tuple[list[str], list[Answer]]:
    """The group's columns, and an answer for each group."""
    async with job.reading(steady=True) as table:
        minutes = sorted(int(name[1:]) for name in table.master.columns if re.fullmatch(r"c(0|[1-9]\d*)", name))
        if not minutes:
            raise ConfigError(
                f"{table.master.name.table} has no latency columns (c0, c1, ...), so it is no audit table."
            )
        group = list(dict.fromkeys(_dimension(table, name) for name in question.group))
        filtered = [_dimension(table, name) for name, _ in question.filters]
        zone = question.zone or table.zone
        wanted = Bounds(*(_millis(table, moment, zone) for moment in (question.starts, question.ends)))
        if wanted.width <= 0:
            raise ConfigError("TO must be later than FROM.")
        counts = [f"c{bucket}" for bucket in minutes]
        matching = "".join(f" AND {identifier(name)}::text = ANY (${n}::text[])" for n, name in enumerate(filtered, 1))
        parts = [
            f"SELECT {identifiers([*group, *counts])} FROM {rows} WHERE {within}{matching}"
            for rows, within in _sources(table, wanted, zone)
        ]
        selected = [
            *(f"{identifier(name)}::text" for name in group),
            f"ARRAY[{', '.join(f'sum({c})' for c in counts)}]",
        ]
        grouping = f" GROUP BY {identifiers(group)} ORDER BY {identifiers(group)}" if group else ""
        # Unlike a rollup, this shows a role just what its policies let it see.
        async with job.session.tuned({"row_security": "on"}):
            rows = await job.session.rows(
                f"SELECT {', '.join(selected)} FROM ({' UNION ALL '.join(parts)}) audit{grouping}",
                *(values for _, values in question.filters),
            )
    answers = []
    for *values, sums in rows:
        by_minute = dict(zip(minutes, (int(count or 0) for count in sums), strict=True))
        latencies = [percentile(by_minute, share) for share in question.percentiles]
        answers.append(Answer(tuple(values), sum(by_minute.values()), latencies))
    return group, answers


def percentile(by_minute: dict[int, int], share: Decimal) -> int | None:
    """The first bucket at which the running count reaches `share` percent of the messages that were not lost."""
    arrived = {minute: count for minute, count in by_minute.items() if minute != LOST}
    total = sum(arrived.values())
    running = zip(arrived, accumulate(arrived.values()), strict=True)
    return next((minute for minute, count in running if count * 100 >= share * total), None) if total > 0 else None


def _dimension(table: Table, name: str) -> str:
    dimensions = table.shape().dimensions
    found = [name] if name in dimensions else [column for column in dimensions if column.lower() == name.lower()]
    if len(found) != 1:
        raise ConfigError(f"Unknown column {name}. Choose from: {', '.join(column.upper() for column in dimensions)}.")
    return found[0]


def _millis(table: Table, moment: datetime, zone: tzinfo) -> int:
    moment = in_zone(moment, zone)
    if table.time.type == "timestamp":
        moment = moment.astimezone(table.zone).replace(tzinfo=UTC)
    return to_millis(moment)


def _sources(table: Table, wanted: Bounds, zone: tzinfo) -> list[tuple[str, str]]:
    """The master, except where the range cuts through a bucket: that part comes from a finer table."""
    edges: dict[Bounds, Name] = {}
    answerable = list(wanted)
    for side, cut in enumerate(wanted):
        for day in table.days.days.values():
            if not (day.attached and day.attached[-1].tier and table.bounds(day).starts < cut < table.bounds(day).ends):
                continue
            bucket = _bucket(table, day, table.width(day, day.attached[-1].tier), cut)
            if bucket.starts == cut:
                continue
            finest = day.tables[min(day.tables)]
            edges[Bounds(max(bucket.starts, wanted.starts), min(bucket.ends, wanted.ends))] = finest.name
            if finest.tier and (around := _bucket(table, day, table.width(day, finest.tier), cut)).starts != cut:
                answerable[side] = around[side]
    if answerable != list(wanted):
        starts, ends = (_show(table, millis, zone) for millis in answerable)
        raise AuditrollError(
            "That range cuts through a rolled-up bucket whose detail is gone. "
            f"The nearest range that can be answered is {starts} {ends}"
        )
    within = table.time.within
    sources = [(str(table.master.name), within(wanted) + "".join(f" AND NOT ({within(edge)})" for edge in edges))]
    for edge, name in edges.items():
        sources += [(f"ONLY {rows}", within(edge)) for rows in (name, table.master.stray_table) if rows]
    return sources


def _bucket(table: Table, day: Day, width: int, millis: int) -> Bounds:
    bounds = table.bounds(day)
    starts = millis - (millis - bounds.starts) % width
    return Bounds(starts, min(starts + width, bounds.ends))


def _show(table: Table, millis: int, zone: tzinfo) -> str:
    moment = from_millis(millis, table.time.value_zone)
    moment = (moment.replace(tzinfo=table.zone) if table.time.type == "timestamp" else moment).astimezone(zone)
    plain = millis % 60_000 == 0 and moment.utcoffset() == moment.replace(fold=1 - moment.fold).utcoffset()
    return f"{moment:%d-%m-%Y-%H:%M}" if plain else moment.isoformat()
