"""Rolls a batch of days up: arm and commit; then build them all and swap them all, in one transaction."""

import time
from dataclasses import replace
from datetime import date

from psycopg import errors

from auditroll.days import show_day
from auditroll.db.locks import keep_maintenance_away, lock_briefly
from auditroll.db.names import Name, identifier, literal
from auditroll.errors import AuditrollError
from auditroll.rollup import children
from auditroll.rollup.build import Build
from auditroll.rollup.catalog import Day, DayTable
from auditroll.rollup.create import create_days
from auditroll.rollup.job import Job, Table
from auditroll.rollup.master import Tier
from auditroll.rollup.plan import has_room
from auditroll.rollup.records import outwait_snapshots, save_days
from auditroll.rollup.refusals import refuse_filtered, refuse_long_range
from auditroll.rollup.strays import settle_strays, span, stray_days
from auditroll.rollup.swap import ARMED, swap
from auditroll.rollup.triggers import read_our_triggers
from auditroll.rollup.upkeep import keep_up

# More strays than this are moved beforehand, in slices; moving them in the swap would hold everyone up.
MOST_STRAYS_AT_SWAP = 3_000


async def roll_up(
    job: Job, tier: Tier, wanted: list[date], *, take_held: bool, seconds: float = float("inf")
) -> list[date]:
    """Returns the days that it had no time to start within `seconds`. Days that need nothing are skipped."""
    prepared = False
    for _ in range(5):
        async with job.writing() as table:
            days, strays = await _choose(table, tier, wanted, take_held)
            if not days:
                return []
            lagging = [day.date for day in days if any(not own.attached for own in day.tables.values())]
            crowded = [day.date for day in days if day.date in strays and sum(strays.values()) > MOST_STRAYS_AT_SWAP]
            if prepared or not (lagging or crowded):
                prepared = True
                if await _arm(table, days):
                    continue
                builds = await _build(job, table, tier, days, time.monotonic() + seconds)
                sizes = await swap(job, table, builds)
                break
        await keep_up(job, lagging)
        await create_days(job, [day for day in crowded if not table.days[day].tables])
        await settle_strays(job, crowded)
        prepared = True
    else:
        raise AuditrollError("The day tables keep changing under another session. Try again when it has finished.")
    job.outcome.days += [build.day.date for build in builds]
    job.outcome.rows_in += sum(build.rows_in for build in builds)
    job.outcome.rows_out += sum(build.rows_out for build in builds)
    job.outcome.bytes_in += sizes[0]
    job.outcome.bytes_out += sizes[1]
    return [day.date for day in days[len(builds) :]]


async def _choose(table: Table, tier: Tier, wanted: list[date], take_held: bool) -> tuple[list[Day], dict[date, int]]:
    days = [day for day in (table.days[each] for each in wanted) if take_held or not day.held]
    if released := [replace(day, held=False) for day in days if day.held and day.tier >= tier]:
        await save_days(table, released)
    days = [day for day in days if day.tier < tier]
    await refuse_filtered(table.session, [table.master.name, *(day.top.name for day in days if day.top)])
    strays = await stray_days(table, span(table, wanted))
    strangers = {stranger.name for stranger in table.days.strangers}
    for day in days:
        if day.attached and not day.in_order:
            raise AuditrollError(f"{show_day(day.date)} has the wrong tables attached. See: audit-client status")
        if (name := table.name(day, Tier.DETAIL)) in strangers:
            raise AuditrollError(f"{name.table} has no valid CHECK on the bounds of that day, so it is left alone.")
    days = [day for day in days if day.tables or (day.date in strays and has_room(table.days, table.time, day.date))]
    for day in days:
        table.shape(day).require_complete()
    await refuse_long_range(table.session, [table.master.name, *(day.top.name for day in days if day.top)], len(days))
    return days, {day.date: strays[day.date] for day in days if day.date in strays}


async def _arm(table: Table, days: list[Day]) -> bool:
    """Has every write to the sources noted. True if that is new, and so must be committed first."""
    sources = [day.top.name for day in days if day.top]
    # This also keeps their triggers and columns as they are, and lets every reader and writer in.
    await keep_maintenance_away(table.session, sources)
    ours = await read_our_triggers(table.session, sources)
    unarmed = [source for source in sources if not ours[source].get(ARMED)]
    if unarmed:
        await lock_briefly(table.session, table.master.name, unarmed, "SHARE ROW EXCLUSIVE")
        await table.session.run_all([statement for source in unarmed for statement in _arming(source)])
    return bool(unarmed)


def _arming(source: Name) -> list[str]:
    return [
        f"CREATE OR REPLACE TRIGGER {identifier(ARMED)} AFTER INSERT OR UPDATE OR DELETE ON {source} "
        f"FOR EACH ROW EXECUTE FUNCTION auditroll.note_change({literal(str(source))})",
        # Also for logical replication's writes.
        f"ALTER TABLE {source} ENABLE ALWAYS TRIGGER {identifier(ARMED)}",
    ]


async def _build(job: Job, table: Table, tier: Tier, days: list[Day], deadline: float) -> list[Build]:
    await outwait_snapshots(table, [day.date for day in days])
    layouts = await children.read_layouts(table, [day.top.name if day.top else table.master.name for day in days])
    builds: list[Build] = []
    for day, layout in zip(days, layouts, strict=True):
        if builds and time.monotonic() > deadline:
            break
        job.progress(f"Rolling up {show_day(day.date)}", len(builds), len(days))
        try:
            source = day.top or await _empty_detail(table, day, layout)
            builds.append(Build(table, day, tier, source, table.shape(day), layout))
            await builds[-1].aggregate()
        except (errors.DuplicateTable, errors.DuplicateObject) as error:
            raise AuditrollError(
                f"Cannot roll up {show_day(day.date)}: {error.diag.message_primary}, and is no table of that day. "
                "Rename or drop it. Nothing was rolled up."
            ) from None
    return builds


async def _empty_detail(table: Table, day: Day, layout: children.Layout) -> DayTable:
    """For a day that has only strays. They join it at the swap."""
    day.detail_name = None
    detail = DayTable(table.name(day, Tier.DETAIL), Tier.DETAIL, False, table.bounds(day))
    await table.session.run_all(layout.create(detail.name, table.bounds(day)))
    await layout.index(detail.name)
    day.tables[Tier.DETAIL] = detail
    return detail
