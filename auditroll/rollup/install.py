"""`init` and `uninstall`."""

from auditroll.db import schema
from auditroll.db.locks import lock_briefly, take_turn
from auditroll.db.names import Name, identifier
from auditroll.db.session import Session
from auditroll.errors import ConfigError
from auditroll.rollup.master import configured_name
from auditroll.rollup.router import replace_trigger
from auditroll.rollup.triggers import drop_triggers
from auditroll.settings import TableSettings

LATENCY_COLUMNS = [f"c{minutes}" for minutes in (*range(11), 15, 30, 60, 120, 240, 600)]

OUR_TRIGGERS = """
    SELECT nspname, relname, array_agg(tgname::text) AS triggers
    FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid JOIN pg_class c ON c.oid = tgrelid
    JOIN pg_namespace n ON n.oid = relnamespace
    WHERE pronamespace = 'auditroll'::regnamespace GROUP BY 1, 2"""


def audit_table(name: str) -> str:
    return f"""CREATE TABLE {name} (
        timeinterval bigint NOT NULL, hostname varchar(50) NOT NULL, tier varchar(30) NOT NULL,
        topic varchar(25) NOT NULL, cluster varchar(50) NOT NULL,
        {", ".join(f"{column} bigint" for column in ("sent", *LATENCY_COLUMNS))},
        PRIMARY KEY (timeinterval, hostname, tier, topic, cluster))"""


async def initialise(session: Session, settings: TableSettings) -> bool:
    """True if it created the master."""
    async with session.transaction():
        await schema.install(session, again=True)
        if await session.value("SELECT to_regclass($1) IS NOT NULL", configured_name(settings)):
            return False
        if settings.time_column != "timeinterval":
            raise ConfigError(
                f"audit.table.master: there is no table {settings.label}. init creates only the audit table."
            )
        home = await session.row(
            """SELECT oid::regnamespace::text AS name, has_schema_privilege(oid, 'CREATE') AS may_create,
                      quote_ident(current_user) AS me
               FROM pg_namespace WHERE nspname = coalesce($1, current_schema)""",
            settings.master[0] if len(settings.master) > 1 else None,
        )
        if not home:
            raise ConfigError(f"audit.table.master: there is no schema for {settings.label}. Create it first.")
        if not home.may_create:
            raise ConfigError(
                f"This role may not create {settings.label}. Run: GRANT CREATE ON SCHEMA {home.name} TO {home.me};"
            )
        await session.run(audit_table(f"{home.name}.{identifier(settings.master[-1])}"))
    return True


async def uninstall(session: Session) -> list[str]:
    """Keeps every data table. Returns what happens to inserts from now on."""
    async with session.transaction():
        await schema.require_primary(session)
        if await schema.installed_version(session, to_write=True) is None:
            return ["auditroll is not installed in this database."]
        masters = await session.rows(
            """SELECT schema_name, table_name, guarded_triggers, relkind = 'p' AS native, c.oid FROM auditroll.masters
               JOIN pg_namespace n ON nspname = schema_name
               JOIN pg_class c ON (relnamespace, relname) = (n.oid, table_name) ORDER BY id"""
        )
        for master in masters:
            await take_turn(session, Name(master.schema_name, master.table_name))
        armed = {Name(row.nspname, row.relname): row.triggers for row in await session.rows(OUR_TRIGGERS)}
        statements = [statement for name, triggers in armed.items() for statement in drop_triggers(name, triggers)]
        lines = []
        for master in masters:
            name = Name(master.schema_name, master.table_name)
            guarded = await session.column(
                "SELECT tgname FROM pg_trigger WHERE tgrelid = $1 AND pg_get_triggerdef(oid) LIKE '%to_regclass(%'",
                master.oid,
            )
            theirs = [parts for trigger, parts in master.guarded_triggers.items() if trigger in guarded]
            statements += [replace_trigger(name, head, tail) for head, tail in theirs]
            lines.append(f"{name.table}: {_after_uninstall(master.native, bool(theirs))}")
        # One by one, since CASCADE would take the user's views on our records too.
        statements += await session.column(
            """SELECT 'DROP ROUTINE ' || string_agg(oid::regprocedure::text, ', ') FROM pg_proc
               WHERE pronamespace = 'auditroll'::regnamespace
               UNION ALL
               SELECT 'DROP TABLE ' || string_agg(oid::regclass::text, ', ') FROM pg_class
               WHERE relnamespace = 'auditroll'::regnamespace AND relname = ANY ($1::name[])""",
            schema.own_tables(),
        )
        if locked := [*(Name(master.schema_name, master.table_name) for master in masters), *armed]:
            await lock_briefly(session, locked[0], locked[1:], "ACCESS EXCLUSIVE")
        await session.run_all([*statements, "DROP SCHEMA auditroll"])
    return [
        "Removed the schema auditroll and its triggers. Every data table is still there.",
        *lines,
        "Writes to a rolled-up day are no longer mirrored to its dis-inherited tables.",
    ]


def _after_uninstall(native: bool, own_router: bool) -> str:
    if native:
        return "PostgreSQL goes on routing inserts. Past the last partition they go to the default one, or fail."
    if own_router:
        return "your own trigger routes inserts. They fail on a day with no table, and go unseen on a rolled-up one."
    return "inserts now stay in this table itself, where queries still see them."
