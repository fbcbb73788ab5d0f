"""The triggers that keep a rolled-up day's tables equal under late writes. Their functions are in rollup.sql."""

import json

from auditroll.days import show_day
from auditroll.db.names import Name, identifier, literal
from auditroll.rollup.catalog import Day
from auditroll.rollup.job import Table
from auditroll.rollup.master import Tier
from auditroll.rollup.shape import Shape
from auditroll.rollup.triggers import OURS, digest_of, drop_triggers

MERGE, MIRROR, TRUNCATE = (f"{OURS}{job}" for job in ("merge", "mirror", "truncate"))


def server_shape(table: Table, day: Day, shape: Shape) -> dict[str, object]:
    return shape.for_server() | {"day": show_day(day.date), "row_security": table.master.row_security}


def mirror_statements(table: Table, day: Day, shape: Shape, present: dict[Name, dict[str, str]]) -> list[str]:
    """Brings the triggers from `present` to what `day` needs. A day with no rollup needs none."""
    statements = []
    for tier, own in day.tables.items():
        wanted = _definitions(table, day, shape, own.name) if day.tier else {}
        has = {name: digest for name, digest in present.get(own.name, {}).items() if name in (MERGE, MIRROR, TRUNCATE)}
        statements += drop_triggers(own.name, [name for name in has if name not in wanted])
        if not wanted:
            continue
        argument = _argument(table, day, shape, tier)
        digest = digest_of(argument)
        call = f"EXECUTE FUNCTION auditroll.mirror({literal(argument)})"
        statements += [
            f"CREATE OR REPLACE TRIGGER {identifier(name)} {definition} {call}"
            for name, definition in wanted.items()
            if has.get(name) != digest
        ]
    return statements


def _definitions(table: Table, day: Day, shape: Shape, name: Name) -> dict[str, str]:
    definitions = {}
    if shape.keyed:
        # Adding to a stored row would bypass the writer's policies.
        condition = f" WHEN (NOT row_security_active({literal(str(name))}::regclass))" * table.master.row_security
        definitions[MERGE] = f"BEFORE INSERT ON {name} FOR EACH ROW{condition}"
    if len(day.tables) > 1 or day.archives:
        definitions[MIRROR] = f"AFTER INSERT OR UPDATE OR DELETE ON {name} FOR EACH ROW"
        definitions[TRUNCATE] = f"BEFORE TRUNCATE ON {name}"
    return definitions


def _argument(table: Table, day: Day, shape: Shape, own: Tier) -> str:
    def same_group(other: Tier) -> str | None:
        if not (coarser := max(own, other)):
            return None
        bucket = table.time.same_bucket(table.bounds(day).starts, table.width(day, coarser))
        return " AND ".join([bucket, *shape.equal(shape.dimensions)])

    return json.dumps(
        server_shape(table, day, shape)
        | {
            "columns": list(table.master.columns),
            "rollups": [str(day.tables[tier].name) for tier in sorted(day.tables) if tier],
            "copies": [
                {"name": str(table.name(day, tier)), "archived": tier in day.archives, "same_group": same_group(tier)}
                for tier in sorted({*day.tables, *day.archives}, reverse=True)
                if tier != own or tier in day.archives
            ],
        },
        separators=(",", ":"),
    )
