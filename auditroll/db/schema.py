"""Installs and upgrades the auditroll schema."""

import re
from pathlib import Path

from auditroll.db.session import Session
from auditroll.errors import AuditrollError, ConfigError, StandbyError

VERSION = 1
# Not `changes` and `late_writes`, which hold users' rows.
RECORDS = ("version", "masters", "days", "rollups", "archives", "runs")
SCRIPT = Path(__file__).with_name("rollup.sql")


async def installed_version(session: Session, *, to_write: bool = False) -> int | None:
    """Refuses a schema that is too new, or that this role may not use."""
    schema = await session.row(
        """SELECT nspowner::regrole::text AS owner, quote_ident(current_user) AS me, c.oid IS NOT NULL AS filled,
                  has_schema_privilege(n.oid, 'USAGE')
                  AND has_table_privilege(c.oid, 'SELECT') IS NOT FALSE AS readable,
                  pg_has_role(nspowner, 'USAGE') AND pg_has_role(relowner, 'USAGE') IS NOT FALSE AS ours
           FROM pg_namespace n LEFT JOIN pg_class c ON relnamespace = n.oid AND relname = 'version'
           WHERE nspname = 'auditroll'"""
    )
    if schema and to_write and not schema.ours:
        raise ConfigError(
            f"The schema auditroll was installed by another role. As a superuser, run ALTER SCHEMA auditroll OWNER TO "
            f"{schema.me}; and then rollup.sql again. To share it instead: GRANT {schema.owner} TO {schema.me};"
        )
    if schema and not schema.readable:
        raise ConfigError(
            f"This role may not read the schema auditroll. Have {schema.owner} run: GRANT USAGE ON SCHEMA auditroll "
            f"TO {schema.me}; GRANT SELECT ON {', '.join(f'auditroll.{name}' for name in RECORDS)} TO {schema.me};"
        )
    if not schema or not schema.filled:
        return None
    version: int = await session.value("SELECT max(version) FROM auditroll.version")
    if version > VERSION:
        raise AuditrollError(
            f"The auditroll schema has version {version}, newer than this client's {VERSION}. Upgrade auditroll."
        )
    return version


async def require_primary(session: Session) -> None:
    if await session.value("SELECT pg_is_in_recovery()"):
        raise StandbyError("The server is a standby, so nothing can be written. Point db.url at the primary.")


async def install(session: Session, *, again: bool = False) -> None:
    """Within the caller's transaction, so that a refusal after it leaves nothing behind."""
    await require_primary(session)
    if await installed_version(session, to_write=True) == VERSION and not again:
        return
    grant = await session.value(
        """SELECT format('GRANT CREATE ON DATABASE %I TO %I;', current_database(), current_user)
           WHERE to_regnamespace('auditroll') IS NULL AND NOT has_database_privilege(current_database(), 'CREATE')"""
    )
    if grant:
        raise ConfigError(f"This role may not create the schema auditroll. Have the database's owner run: {grant}")
    await session.run(SCRIPT.read_text().replace("\nBEGIN;\n", "\n").replace("\nCOMMIT;\n", "\n"))


def own_tables() -> list[str]:
    return re.findall(r"CREATE TABLE IF NOT EXISTS auditroll\.(\w+)", SCRIPT.read_text())
