"""When the next run is due."""

from datetime import UTC, datetime, time, timedelta, tzinfo

from auditroll.days import day_range

FIRST_RETRY_SECONDS = 5
# Trying to open the master is cheap, and a promoted standby should soon be at work. A failed step may read whole days.
LONGEST_RETRY_SECONDS = {False: 20, True: 1800}


def next_daily_run(after: datetime, hour: int, zone: tzinfo) -> datetime:
    """An hour that the clocks skip runs just after the jump; one that repeats runs once."""
    days = day_range(after.astimezone(zone).date(), 3)
    return next(run for day in days if (run := datetime.combine(day, time(hour), zone).astimezone(UTC)) > after)


def retry_delay(failures_in_a_row: int, *, opened: bool) -> timedelta:
    seconds = FIRST_RETRY_SECONDS << min(failures_in_a_row - 1, 20)
    return timedelta(seconds=min(seconds, LONGEST_RETRY_SECONDS[opened]))
