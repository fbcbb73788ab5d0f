"""What a run would do now, from the same plans that it follows."""

from datetime import date

from auditroll.days import show_day
from auditroll.rollup.job import Job
from auditroll.rollup.master import Tier, find_owned_master
from auditroll.rollup.plan import days_ahead, plan_creation, plan_retention
from auditroll.rollup.refusals import refuse_unsafe, refuse_untaken
from auditroll.rollup.run import due_days
from auditroll.rollup.strays import stray_days
from auditroll.rollup.swap import as_swapped


async def forecast(job: Job) -> list[str]:
    settings = job.settings
    async with job.reading() as table:
        await find_owned_master(job.session, settings)
        await refuse_unsafe(job.session, table.master, settings, creating=False)
        await refuse_untaken(job.session, table.master, table.days)
        created = plan_creation(table.days, table.time, days_ahead(table.today, settings))
        lines = [f"create {table.master.child(Tier.DETAIL, day).table}" for day in created]
        for tier in [Tier.HOURLY, *[Tier.DAILY] * (settings.daily_tilldays is not None)]:
            for day in await due_days(table, tier):
                if problems := table.shape(table.days[day]).problems:
                    lines.append(f"fail to roll up {show_day(day)}: {problems[0]}")
                    break
                (after,) = as_swapped(table, [table.days[day]], tier)
                table.days.days[day] = after
                source, rollup = table.name(after, Tier(tier - 1)), table.name(after, tier)
                lines.append(f"roll up {source.table} into {rollup.table}")
            else:
                checkpoint = table.checkpoint(tier)
                if (checkpoint.read() or date.min) < table.limit(tier):
                    lines.append(f"set {checkpoint.path} to {show_day(table.limit(tier))}")
        for day, rows in sorted((await stray_days(table)).items()):
            if table.days[day].in_order or day in created:
                lines.append(f"move {rows:,} stray rows to {show_day(day)}")
    for drop in plan_retention(table.days, table.today, settings):
        verb = "archive and drop" if settings.archive_dir else "drop"
        lines += [f"{verb} {table.days[drop.day].tables[tier].name.table}" for tier in drop.tiers]
    return lines
