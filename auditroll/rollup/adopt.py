"""Takes over a populated plain table: gives it day tables and moves its rows there, while it is written to."""

from collections import Counter
from datetime import date

from auditroll.days import show_day
from auditroll.errors import AuditrollError
from auditroll.rollup.bulk import analyze
from auditroll.rollup.create import create_tables
from auditroll.rollup.job import Job, Table
from auditroll.rollup.master import Tier
from auditroll.rollup.plan import days_ahead, plan_creation
from auditroll.rollup.refusals import refuse_filtered, refuse_unsafe
from auditroll.rollup.strays import count_strays, settle_strays

DAYS_PER_TRANSACTION = 50
MOST_DAYS = 10_000


async def describe_adoption(job: Job) -> tuple[list[str], list[date]]:
    """What will change, and the days that need a table."""
    async with job.reading() as table:
        name = table.master.name.table
        if table.master.native:
            raise AuditrollError(f"{name} is partitioned already, and needs no adopting. Start the service.")
        await refuse_unsafe(job.session, table.master, job.settings, creating=False)
        await refuse_filtered(job.session, [table.master.name])
        await _refuse_lost_uniqueness(table)
        counts = await count_strays(table)
    ahead = days_ahead(table.today, job.settings)
    moving = Counter({day: rows for day, rows in counts.items() if day and day <= ahead[-1]})
    missing = plan_creation(table.days, table.time, sorted({*moving, *ahead}))
    if len(missing) > MOST_DAYS:
        raise AuditrollError(
            f"The rows of {name} lie on {len(moving):,} days; the limit is {MOST_DAYS:,}. Check rollup.time.column."
        )
    period = f", from {show_day(min(moving))} to {show_day(max(moving))}" if moving else ""
    lines = [
        f"{name} gets {len(missing):,} day tables, for days in {table.zone}, and a trigger that routes inserts.",
        f"{moving.total():,} rows move there{period}. Queries on {name} see each row once throughout.",
        f"Through {name}, INSERT will report 0 rows, RETURNING will be empty, and ON CONFLICT will not work.",
        f"The service will then roll up the days before {show_day(table.limit(Tier.HOURLY))}.",
    ]
    if staying := counts.total() - moving.total():
        lines.insert(2, f"{staying:,} rows have a time far ahead, or none, and stay in {name} itself.")
    lines += [f"Before it can be rolled up: {problem}" for problem in table.shape().problems]
    return lines, missing


async def adopt(job: Job, missing: list[date]) -> None:
    """Can be run again after an interruption."""
    # Newest first, so that today's writes are routed from the first commit on.
    for end in range(len(missing), 0, -DAYS_PER_TRANSACTION):
        async with job.writing(adopting=True) as table:
            job.outcome.days += await create_tables(job, table, missing[max(0, end - DAYS_PER_TRANSACTION) : end])
    job.outcome.rows_in = job.outcome.rows_out = await settle_strays(job)
    async with job.reading() as table:
        filled = [day.attached[0].name for day in table.days.oldest_first() if day.attached and not day.tier]
    for name in filled:
        async with job.session.transaction():
            await analyze(job.session, name)
    # Gives the emptied pages back, or every query would go on scanning them.
    await job.session.run(f"VACUUM {table.master.name}")


async def _refuse_lost_uniqueness(table: Table) -> None:
    for key in table.master.unique_keys:
        if table.time.column not in key:
            raise AuditrollError(
                f"The unique key ({', '.join(key)}) of {table.master.name.table} would hold only within each day. "
                f"Add {table.time.column} to it, or drop it."
            )
