"""Writes what the catalog cannot hold about a day."""

from datetime import date

from psycopg.types.json import Jsonb

from auditroll.days import show_days
from auditroll.db.locks import Patience
from auditroll.rollup.catalog import Day
from auditroll.rollup.job import Table


async def save_days(table: Table, days: list[Day]) -> None:
    """Makes the records say what these Day objects say."""
    dates = [day.date for day in days]
    contents = {
        "days": [
            {
                "day": str(day.date),
                "detail_schema": day.detail_name and day.detail_name.schema,
                "detail_name": day.detail_name and day.detail_name.table,
                "held": day.held,
                "filled_late": day.filled_late,
            }
            for day in days
            if day.detail_name or day.held or day.filled_late
        ],
        "rollups": [
            {"day": str(day.date), "tier": tier.label, "width_millis": recipe.width, **recipe._asdict()}
            for day in days
            for tier, recipe in day.recipes.items()
        ],
        "archives": [
            {"day": str(day.date), "tier": tier.label, **archive.bounds._asdict(), **archive._asdict()}
            for day in days
            for tier, archive in day.archives.items()
        ],
    }
    for name, rows in contents.items():
        await table.session.run(
            f"DELETE FROM auditroll.{name} WHERE master_id = $1 AND day = ANY ($2::date[])", table.id, dates
        )
        if rows:
            await table.session.run(
                f"INSERT INTO auditroll.{name} SELECT * FROM jsonb_populate_recordset(NULL::auditroll.{name}, $1)",
                Jsonb([{"master_id": table.id, **row} for row in rows]),
            )


async def note_move(table: Table, days: list[date]) -> None:
    await table.session.run(
        """INSERT INTO auditroll.moves SELECT $1, unnest($2::date[])
           ON CONFLICT (master_id, day) DO UPDATE SET moved_at = now()""",
        table.id,
        days,
    )


async def outwait_snapshots(table: Table, days: list[date]) -> None:
    """A snapshot from before a move still sees the rows in their old place, and would see a frozen copy too."""
    patience = Patience(table.session, f"transactions older than the rows moved into {show_days(days)}")
    while older := await table.session.column(
        """SELECT DISTINCT pid FROM auditroll.moves m, pg_stat_get_activity(NULL) a
           WHERE master_id = $1 AND day = ANY ($2::date[]) AND moved_at > now() - interval '7 days'
             AND age(m.xmin) BETWEEN 0 AND age(backend_xmin) AND pid <> pg_backend_pid()
             AND (datid IS NULL OR datid = (SELECT oid FROM pg_database WHERE datname = current_database())
                                   AND usesysid IS NOT NULL)""",
        table.id,
        days,
    ):
        await patience.pause(older)
        await table.session.run("SELECT pg_stat_clear_snapshot()")
