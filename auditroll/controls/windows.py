"""Which time a run covers, and when runs are due."""

import re
from datetime import UTC, date, datetime, tzinfo
from typing import NamedTuple

from auditroll.days import DAY, first_millis, from_millis, to_millis
from auditroll.db.names import literal

CRON_FIELDS = ("min", "hour", "mday", "month", "wday")


class Window(NamedTuple):
    """`ends` is excluded."""

    starts: datetime
    ends: datetime

    @classmethod
    def of_days(cls, first: date, after_last: date, zone: tzinfo) -> "Window":
        return cls(*(from_millis(first_millis(day, zone), UTC) for day in (first, after_last)))

    def fill_in(self, sql: str, process_id: int) -> str:
        """Other braces, as in an array or a regular expression, stay as they are."""
        values = {
            "date_from": f"{literal(self.starts.isoformat())}::timestamptz",
            "date_to": f"{literal(self.ends.isoformat())}::timestamptz",
            "millis_from": f"({to_millis(self.starts)})",
            "millis_to": f"({to_millis(self.ends)})",
            "process_id": str(process_id),
        }
        return re.sub(r"'(?:[^']|'')*'|\{(\w+)\}", lambda match: values.get(match[1], match[0]), sql)


def period_window(today: date, back: int, number: int, unit: str, zone: tzinfo) -> Window:
    if unit == "M":
        month = today.year * 12 + today.month - 1 - back
        first, after_last = (date(each // 12, each % 12 + 1, 1) for each in (month, month + number))
    else:
        length = DAY * (7 if unit == "W" else 1)
        first, after_last = today - back * length, today + (number - back) * length
    return Window.of_days(first, after_last, zone)


def cron_text(schedule: object) -> str:
    from cronsim import CronSim, CronSimError

    if isinstance(schedule, dict):
        fields = {
            key.lower(): str(value).replace(" ", "") for key, value in schedule.items() if value not in (None, "")
        }
        if fields.pop("sec", "0").strip("0") or fields.keys() - set(CRON_FIELDS) or not fields:
            raise ValueError(f"expected some of the fields {', '.join(CRON_FIELDS)}")
        schedule = " ".join(fields.get(name, "*") for name in CRON_FIELDS)
    if not isinstance(schedule, str) or len(schedule.split()) != 5:
        raise ValueError("expected five cron fields, such as '30 6 * * 1-5'")
    try:
        CronSim(schedule, datetime(2000, 1, 1))
    except CronSimError as error:
        raise ValueError(f"{str(error).lower()} in {schedule!r}") from None
    return schedule
