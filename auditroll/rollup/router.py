"""Routes inserts into an inheritance master to their day. A row with no table stays in the master."""

from psycopg.types.json import Jsonb

from auditroll.db.locks import lock_briefly
from auditroll.db.names import identifier, literal
from auditroll.rollup.access import triggers_to_copy
from auditroll.rollup.catalog import Day
from auditroll.rollup.job import Job, Table
from auditroll.rollup.master import Tier
from auditroll.rollup.triggers import OURS, Trigger, digest_of, read_our_triggers, read_triggers

MOST_STATIC_BRANCHES = 1_200

# A static branch goes by position, so it is safe only for a child whose columns are all inherited, in the
# master's order: such a child follows every later ADD and DROP COLUMN.
SAME_COLUMNS = """
    SELECT attrelid FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped
    GROUP BY attrelid
    HAVING array_agg(attname::text ORDER BY attnum) = $2 AND bool_and(NOT attislocal AND attgenerated = '')"""


async def renew_router(job: Job) -> None:
    async with job.writing(creating=True) as table:
        await install_router(table)


async def install_router(table: Table) -> None:
    """Two triggers. The first has planned statements and the writer's rights, as changing role for each row is slow.
    The second composes a statement for any row that the first leaves.
    """
    session, master = table.session, table.master
    if master.native:
        return
    theirs = (await read_triggers(session, [master.name]))[master.name]
    ours = (await read_our_triggers(session, [master.name]))[master.name]
    days = [day for day in table.days.oldest_first() if day.attached]
    # The owner's rights would bypass the writer's policies, and run the user's triggers as the wrong role.
    as_owner = not master.row_security and not triggers_to_copy(table, theirs)
    # If row security is switched on before the next run, its writers' rows wait in the master, duly checked.
    condition = "" if master.row_security else f"WHEN (NOT row_security_active({literal(str(master.name))}::regclass))"
    unguarded = [trigger for trigger in theirs if trigger.routes(master) and "to_regclass(" not in trigger.tail]
    statements = [_guarded(table, trigger) for trigger in unguarded]
    for job, body, definer in (
        ("route", await _planned(table, days), False),
        ("route_rest", _composed(table, days), as_owner),
    ):
        function = f"auditroll.{job}_{table.id}"
        await _define(table, function, body, definer)
        argument = "row security" if master.row_security else "plain"
        if ours.get(OURS + job) != digest_of(argument):
            statements.append(
                f"CREATE OR REPLACE TRIGGER {identifier(OURS + job)} BEFORE INSERT ON {master.name} "
                f"FOR EACH ROW {condition} EXECUTE FUNCTION {function}({literal(argument)})"
            )
    if statements:
        await session.run(
            "UPDATE auditroll.masters SET guarded_triggers = guarded_triggers || $2 WHERE id = $1",
            table.id,
            Jsonb({trigger.name: [trigger.head, trigger.tail] for trigger in unguarded}),
        )
        await lock_briefly(session, master.name, [], "SHARE ROW EXCLUSIVE")
        await session.run_all(statements)


async def _define(table: Table, function: str, body: str, definer: bool) -> None:
    owner, unchanged = await table.session.row(
        """SELECT nspowner::regrole::text, EXISTS (SELECT FROM pg_proc WHERE oid = to_regproc($1)
                                                   AND (prosrc, prosecdef) = ($2, $3))
           FROM pg_namespace WHERE nspname = 'auditroll'""",
        function,
        body,
        definer,
    )
    if not unchanged:
        security = "SECURITY DEFINER SET search_path = pg_catalog, pg_temp" if definer else "SECURITY INVOKER"
        await table.session.run_all(
            [
                f"CREATE OR REPLACE FUNCTION {function}() RETURNS trigger LANGUAGE plpgsql {security} "
                f"AS {literal(body)}",
                f"REVOKE ALL ON FUNCTION {function}() FROM PUBLIC",
                f"ALTER FUNCTION {function}() OWNER TO {owner}",
            ]
        )


def replace_trigger(table_name: object, head: str, tail: str) -> str:
    return f"CREATE OR REPLACE {head.removeprefix('CREATE ')} ON {table_name} {tail}"


def _guarded(table: Table, trigger: Trigger) -> str:
    """The user's router fails on a day with no table, so it is made to leave those rows to ours.

    The condition uses nothing of ours: their trigger must outlive our schema.
    """
    value, name = f"NEW.{table.time.sql}", table.master.name
    instant = f"to_timestamp({value} / 1000.0)" if table.time.type == "bigint" else value
    wall_clock = value if table.time.type == "timestamp" else f"{instant} AT TIME ZONE {literal(table.zone.key)}"
    child = f"{literal(name.table)} || to_char({wall_clock}, 'YYYYMMDD')"
    guard = f"to_regclass({literal(identifier(name.schema) + '.')} || quote_ident({child})) IS NOT NULL"
    condition, _, call = trigger.tail.removeprefix("FOR EACH ROW ").rpartition("EXECUTE FUNCTION ")
    if condition:
        guard += f" AND {condition.removeprefix('WHEN ')}"
    return replace_trigger(name, trigger.head, f"FOR EACH ROW WHEN ({guard}) EXECUTE FUNCTION {call}")


async def _planned(table: Table, days: list[Day]) -> str:
    open_days = [day for day in days if day.in_order and not day.tier][-MOST_STATIC_BRANCHES:]
    positional = set(
        await table.session.column(SAME_COLUMNS, [day.attached[0].oid for day in open_days], list(table.master.columns))
    )
    open_days = [day for day in open_days if day.attached[0].oid in positional]
    today = [day for day in open_days if day.date == table.today]
    others = [day for day in open_days if day.date != table.today]
    return f"BEGIN{_branches(table, today)}{_branches(table, others)}\n    RETURN NEW;\nEND"


def _branches(table: Table, days: list[Day]) -> str:
    """A binary search."""
    if not days:
        return ""
    middle, value = len(days) // 2, f"NEW.{table.time.sql}"
    name, (starts, ends) = days[middle].attached[0].name, map(table.time.constant, table.bounds(days[middle]))
    if middle:
        earlier, later = _branches(table, days[:middle]), _branches(table, days[middle:])
        return f"\n    IF {value} < {starts} THEN{earlier}\n    ELSE{later}\n    END IF;"
    # Reading NEW as a table is a fifth quicker than VALUES (NEW.*), which sets up each field on its own.
    return f"""
    IF {value} >= {starts} AND {value} < {ends}
       AND has_table_privilege(to_regclass({literal(str(name))}), 'INSERT') THEN
        INSERT INTO {name} SELECT * FROM coalesce(NEW);
        RETURN NULL;
    END IF;"""


def _composed(table: Table, days: list[Day]) -> str:
    time, name = table.time, table.master.name
    starts, ends = (time.array([table.bounds(day)[edge] for day in days]) for edge in (0, 1))
    suffixes = literal("{" + ",".join(f"{day.date:%Y%m%d}" for day in days) + "}")
    candidates = ", ".join(
        f"to_regclass(format('%I.%I', {literal(name.schema)}, {literal(tier.prefix + name.table)} || suffix))"
        for tier in Tier
    )
    return f"""
    DECLARE
        slot integer := width_bucket(NEW.{time.sql}, {starts});
        suffix integer := CASE WHEN NEW.{time.sql} < ({ends})[slot] THEN ({suffixes}::integer[])[slot] END;
        candidates oid[] := CASE WHEN suffix IS NOT NULL THEN ARRAY[{candidates}] END;
        target regclass := (SELECT inhrelid FROM pg_inherits
                            WHERE inhrelid = ANY (candidates) AND (inhparent = TG_RELID) IS TRUE LIMIT 1);
        names text;
    BEGIN
        IF target IS NOT NULL THEN
            names := (SELECT string_agg(quote_ident(name), ', ') FROM json_object_keys(to_json(NEW)) name
                      WHERE name <> ALL (ARRAY(SELECT attname::text FROM pg_attribute
                                               WHERE attrelid = TG_RELID AND attgenerated <> '')));
            EXECUTE format('INSERT INTO %s (%s) SELECT %2$s FROM coalesce($1)', target, names) USING NEW;
            RETURN NULL;
        END IF;
        RETURN NEW;
    END"""
