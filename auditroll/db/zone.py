"""The zone for work that belongs to no one master."""

from zoneinfo import ZoneInfo

from auditroll.days import process_zone
from auditroll.db.session import Session


async def adopt_zone(session: Session, configured: ZoneInfo | None, *, installed: bool) -> ZoneInfo:
    """rollup.timezone, else the one that the masters share, else the process's. Later transactions run in it."""
    recorded = await session.column("SELECT DISTINCT timezone FROM auditroll.masters") if installed else []
    zone = configured or (ZoneInfo(recorded[0]) if len(recorded) == 1 else process_zone())
    session.set_for_each_transaction({"TimeZone": zone.key})
    return zone
