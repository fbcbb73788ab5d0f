"""The triggers on a table: ours, and the user's own."""

import hashlib
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from auditroll.db.names import Name, identifier
from auditroll.db.session import Session
from auditroll.rollup.master import Master

COPY_MARK = "Copied from the master by auditroll"
# Triggers fire in the order of their names, and ours must see a row as the user's triggers leave it.
OURS = "~auditroll_"
ROW, BEFORE, INSERT = 1, 2, 4


@dataclass(frozen=True)
class Trigger:
    """Its definition is `{head} ON table {tail}`."""

    name: str
    head: str
    tail: str
    copied: bool
    kind: int = field(compare=False)
    state: str = field(compare=False)
    source: str = field(compare=False)

    @property
    def before_each_insert(self) -> bool:
        return self.kind & (ROW | BEFORE | INSERT) == ROW | BEFORE | INSERT

    def routes(self, master: Master) -> bool:
        """It picks a table by time, inserts the row there and keeps it out of the master."""
        source = self.source.lower()
        names_child = any(word in source for word in (master.name.table.lower(), "tg_table_name", "tg_relname"))
        return (
            self.before_each_insert
            and self.state == "O"
            and "insert" in source
            and master.time_column.lower() in source
            and bool(re.search(r"return\s+null", source))
            and (names_child or not re.search(r"return\s+new", source))
        )

    def for_child(self) -> "Trigger | None":
        if not self.kind & ROW or self.state not in "OA":
            return None
        if not self.before_each_insert:
            return self
        # BEFORE INSERT has fired on the master already.
        head, other_events = re.subn(r" BEFORE INSERT OR (?=DELETE|UPDATE)", " BEFORE ", self.head)
        return replace(self, head=head) if other_events else None


async def read_triggers(session: Session, tables: list[Name]) -> dict[Name, list[Trigger]]:
    """The user's own."""
    triggers: dict[Name, list[Trigger]] = {table: [] for table in tables}
    for row in await session.rows(
        """SELECT place, tgname, tgtype, tgenabled, prosrc, pg_get_triggerdef(t.oid) AS definition,
                  format(' ON %s.%I ', relnamespace::regnamespace, relname) AS on_table,
                  obj_description(t.oid, 'pg_trigger') IS NOT DISTINCT FROM $2 AS copied
           FROM unnest($1::text[]::regclass[]) WITH ORDINALITY wanted (id, place)
           JOIN pg_trigger t ON tgrelid = id JOIN pg_class c ON c.oid = id JOIN pg_proc p ON p.oid = tgfoid
           WHERE NOT tgisinternal AND NOT starts_with(tgname, $3) OR tgparentid <> 0 AND tgconstraint = 0
           ORDER BY tgname""",
        [str(table) for table in tables],
        COPY_MARK,
        OURS,
    ):
        head, _, tail = row.definition.partition(row.on_table)
        trigger = Trigger(row.tgname, head, tail, row.copied, row.tgtype, row.tgenabled, row.prosrc)
        triggers[tables[row.place - 1]].append(trigger)
    return triggers


async def read_our_triggers(session: Session, tables: list[Name]) -> dict[Name, dict[str, str]]:
    """Each one's name, with a digest of its arguments, or "" if someone has disabled it."""
    triggers: dict[Name, dict[str, str]] = {table: {} for table in tables}
    for row in await session.rows(
        """SELECT place, tgname,
                  CASE WHEN tgenabled IN ('O', 'A') THEN encode(sha256(tgargs), 'hex') ELSE '' END AS digest
           FROM unnest($1::text[]::regclass[]) WITH ORDINALITY wanted (id, place) JOIN pg_trigger ON tgrelid = id
           WHERE starts_with(tgname, $2)""",
        [str(table) for table in tables],
        OURS,
    ):
        triggers[tables[row.place - 1]][row.tgname] = row.digest
    return triggers


def digest_of(argument: str) -> str:
    """As read_our_triggers gives it for a trigger with this one argument."""
    return hashlib.sha256(argument.encode() + b"\0").hexdigest()


def drop_triggers(table: Name, names: list[str]) -> list[str]:
    return [f"DROP TRIGGER {identifier(name)} ON {table}" for name in names]


@asynccontextmanager
async def user_triggers_off(session: Session, tables: list[Name]) -> AsyncIterator[None]:
    """Moving a row is no write of the user's. Other sessions never see the triggers disabled."""
    enabled = [
        (table, trigger)
        for table, triggers in (await read_triggers(session, tables)).items()
        for trigger in triggers
        if trigger.state in "OA"
    ]
    await session.run_all([f"ALTER TABLE {table} DISABLE TRIGGER {identifier(t.name)}" for table, t in enabled])
    yield
    await session.run_all(
        [
            f"ALTER TABLE {table} ENABLE {'ALWAYS ' * (t.state == 'A')}TRIGGER {identifier(t.name)}"
            for table, t in enabled
        ]
    )
