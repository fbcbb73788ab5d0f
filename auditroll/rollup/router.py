"""Routes inserts into an inheritance master to their day. A row with no table stays in the master."""

from psycopg.types.json import Jsonb

from auditroll.db.locks import lock_briefly
from auditroll.db.names import identifier, literal
from auditroll.rollup.access import triggers_to_copy
from auditroll.rollup.catalog import Day
from auditroll.rollup.job import Job, Table
from auditroll.rollup.master import Tier
from auditroll.rollup.triggers import OURS, Trigger, read_our_triggers, read_triggers

TRIGGER = f"{OURS}route"
STATIC_BRANCHES = 32

# `VALUES (NEW.*)` goes by position, so it is safe only for a child whose columns are all inherited, in the
# master's order: such a child follows every later ADD and DROP COLUMN.
SAME_COLUMNS = """
    SELECT attrelid FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attnum > 0 AND NOT attisdropped
    GROUP BY attrelid
    HAVING array_agg(attname::text ORDER BY attnum) = $2 AND bool_and(NOT attislocal AND attgenerated = '')"""


async def renew_router(job: Job) -> None:
    async with job.writing(creating=True) as table:
        await install_router(table)


async def install_router(table: Table) -> None:
    session, master = table.session, table.master
    if master.native:
        return
    theirs = (await read_triggers(session, [master.name]))[master.name]
    # The owner's rights would bypass the writer's policies, and run the user's triggers as the wrong role.
    as_owner = not master.row_security and not triggers_to_copy(table, theirs)
    function, body = f"auditroll.route_{table.id}()", await _body(table)
    current = await session.row("SELECT prosrc, prosecdef FROM pg_proc WHERE oid = to_regprocedure($1)", function)
    if current != (body, as_owner):
        security = "SECURITY DEFINER SET search_path = pg_catalog, pg_temp" if as_owner else "SECURITY INVOKER"
        owner = await session.value("SELECT nspowner::regrole::text FROM pg_namespace WHERE nspname = 'auditroll'")
        await session.run_all(
            [
                f"CREATE OR REPLACE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql {security} AS {literal(body)}",
                f"REVOKE ALL ON FUNCTION {function} FROM PUBLIC",
                f"ALTER FUNCTION {function} OWNER TO {owner}",
            ]
        )
    unguarded = [trigger for trigger in theirs if trigger.routes(master) and "to_regclass(" not in trigger.tail]
    statements = [_guarded(table, trigger) for trigger in unguarded]
    if not (await read_our_triggers(session, [master.name]))[master.name].get(TRIGGER) or current[1] != as_owner:
        # If row security is switched on before the next run, its writers' rows wait in the master, duly checked.
        condition = f"WHEN (NOT row_security_active({literal(str(master.name))}::regclass))" * as_owner
        statements.append(
            f"CREATE OR REPLACE TRIGGER {identifier(TRIGGER)} BEFORE INSERT ON {master.name} "
            f"FOR EACH ROW {condition} EXECUTE FUNCTION {function}"
        )
    if statements:
        await session.run(
            "UPDATE auditroll.masters SET guarded_triggers = guarded_triggers || $2 WHERE id = $1",
            table.id,
            Jsonb({trigger.name: [trigger.head, trigger.tail] for trigger in unguarded}),
        )
        await lock_briefly(session, master.name, [], "SHARE ROW EXCLUSIVE")
        await session.run_all(statements)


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


async def _body(table: Table) -> str:
    days = [day for day in table.days.oldest_first() if day.attached]
    open_days = [day for day in days if day.in_order and not day.tier]
    open_days = sorted(open_days, key=lambda day: abs(day.date - table.today))[:STATIC_BRANCHES]
    positional = await table.session.column(
        SAME_COLUMNS, [day.attached[0].oid for day in open_days], list(table.master.columns)
    )
    branches = "".join(_static_branch(table, day) for day in open_days if day.attached[0].oid in positional)
    time, name = table.time, table.master.name
    starts, ends = (time.array([table.bounds(day)[edge] for day in days]) for edge in (0, 1))
    suffixes = literal("{" + ",".join(f"{day.date:%Y%m%d}" for day in days) + "}")
    candidates = ", ".join(
        f"to_regclass(format('%I.%I', {literal(name.schema)}, {literal(tier.prefix + name.table)} || suffix))"
        for tier in Tier
    )
    return f"""
DECLARE
    slot integer;
    suffix text;
    target regclass;
    names text;
BEGIN{branches}
    slot := width_bucket(NEW.{time.sql}, {starts});
    IF NEW.{time.sql} < ({ends})[slot] THEN
        suffix := ({suffixes}::text[])[slot];
        SELECT inhrelid INTO target FROM pg_inherits WHERE inhrelid IN ({candidates}) AND inhparent = TG_RELID;
        IF FOUND THEN
            SELECT string_agg(quote_ident(name), ', ') INTO names FROM json_object_keys(to_json(NEW)) name
            WHERE name <> ALL (ARRAY(SELECT attname::text FROM pg_attribute
                                     WHERE attrelid = TG_RELID AND attgenerated <> ''));
            EXECUTE format('INSERT INTO %s (%s) SELECT %2$s FROM (SELECT ($1).*) new_row', target, names) USING NEW;
            RETURN NULL;
        END IF;
    END IF;
    RETURN NEW;
END"""


def _static_branch(table: Table, day: Day) -> str:
    name, value = day.attached[0].name, f"NEW.{table.time.sql}"
    starts, ends = map(table.time.constant, table.bounds(day))
    return f"""
    IF {value} >= {starts} AND {value} < {ends} AND to_regclass({literal(str(name))}) IS NOT NULL THEN
        INSERT INTO {name} VALUES (NEW.*);
        RETURN NULL;
    END IF;"""
