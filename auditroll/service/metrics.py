"""A reading of the health, as Prometheus metrics."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from auditroll.rollup.status import Status
from auditroll.service.health import Reading

Samples = list[tuple[list[str], float | None]]
BY_MASTER: dict[str, tuple[str, Callable[[Status], float | None]]] = {
    "problems": ("Problems that status finds.", lambda table: len(table.problems)),
    "headroom_days": ("Days after today that have a table.", lambda table: table.headroom_days),
    "rollup_lag_days": ("Days that are due and not yet rolled up.", lambda table: table.lag_days),
    "holes": ("Days that the service has passed without a rollup.", lambda table: [*table.days.values()].count("hole")),
    "stray_rows": ("Rows that wait in the master.", lambda table: table.stray_rows),
}
BY_CONTROL: dict[str, tuple[str, Callable[[Any], float | None]]] = {
    "control_errors": ("Errors in its last finished run.", lambda run: run.error_number),
    "control_error_level_percent": ("The error level of its last finished run.", lambda run: run.error_level),
    "control_failed": ("1 if its last run ended in an error.", lambda run: run.status == "E"),
}


def exposition(reading: Reading) -> bytes:
    return generate_latest(_Collector(reading))


@dataclass
class _Collector:
    reading: Reading

    def collect(self) -> Iterator[Metric]:
        reading, tables = self.reading, self.reading.tables
        yield _gauge("healthy", "1 if status finds no problem.", [], [([], reading.healthy)])
        for name, (text, of_table) in BY_MASTER.items():
            yield _gauge(name, text, ["master"], [([table.master], of_table(table)) for table in tables])
        space: Samples = [([t.master, kind.removesuffix("_bytes")], n) for t in tables for kind, n in t.space.items()]
        yield _gauge("space_bytes", "Attached, reclaimable and freed space.", ["master", "kind"], space)
        steps = [([table.master, action], step) for table in tables for action, step in table.last_success.items()]
        started: Samples = [(labels, datetime.fromisoformat(step["started_at"]).timestamp()) for labels, step in steps]
        yield _gauge("last_success_timestamp_seconds", "When each step last succeeded.", ["master", "step"], started)
        for name, key in (("duration_seconds", "seconds"), ("rows_in", "rows_in"), ("rows_out", "rows_out")):
            samples: Samples = [(labels, step[key]) for labels, step in steps]
            yield _gauge(f"last_{name}", "Of each step's last success.", ["master", "step"], samples)
        for name, (text, of_run) in BY_CONTROL.items():
            yield _gauge(name, text, ["control"], [([run.name], of_run(run)) for run in reading.controls])
        deliveries = CounterMetricFamily("auditroll_deliveries", "Deliveries on record.", labels=["model", "status"])
        for row in reading.deliveries:
            deliveries.add_metric([row.model, "accepted"], row.accepted)
            deliveries.add_metric([row.model, "refused"], row.refused)
        yield deliveries


def _gauge(name: str, text: str, labels: list[str], samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"auditroll_{name}", text, labels=labels)
    for values, value in samples:
        if value is not None:
            family.add_metric(values, value)
    return family
