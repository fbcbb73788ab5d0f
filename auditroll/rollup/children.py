"""Statements that make, attach and detach a child. Only these differ between inheritance and native partitions."""

from dataclasses import dataclass

from auditroll.db.names import Name, identifier
from auditroll.rollup.job import Table
from auditroll.rollup.timeline import Bounds

BOUNDS_CHECK = "auditroll_day"
LIKE_OPTIONS = "INCLUDING DEFAULTS INCLUDING CONSTRAINTS INCLUDING GENERATED INCLUDING STORAGE INCLUDING COMPRESSION"

LAYOUT = """
    SELECT c.oid, relpersistence = 'u' AS unlogged, coalesce(reloptions, '{}') AS options, relreplident AS identity,
           (SELECT quote_ident(spcname) FROM pg_tablespace WHERE oid = reltablespace) AS tablespace,
           (SELECT coalesce(json_agg(json_build_array(
                       coalesce(pg_get_constraintdef(k.oid), split_part(definition, ' INDEX ', 1)),
                       CASE WHEN k.oid IS NULL
                            THEN substr(definition, strpos(definition, on_table) + length(on_table)) END,
                       indisreplident) ORDER BY NOT indisprimary, indexrelid), '[]')
            FROM pg_index
            LEFT JOIN pg_constraint k ON conindid = indexrelid AND conrelid = indrelid AND contype IN ('p', 'u', 'x'),
            pg_get_indexdef(indexrelid) definition, format(' %s.%I ', relnamespace::regnamespace, relname) on_table
            WHERE indrelid = c.oid AND indisvalid) AS indexes,
           EXISTS (SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
                   WHERE indrelid = c.oid AND attname = $2 AND indisvalid AND indpred IS NULL
                     AND pg_index_has_property(indexrelid, 'backward_scan')) AS indexes_time,
           ARRAY(SELECT conname::text FROM pg_constraint
                 WHERE conrelid = c.oid AND contype = 'c' AND connoinherit) AS own_checks,
           ARRAY(SELECT pg_get_constraintdef(oid) FROM pg_constraint
                 WHERE conrelid = c.oid AND contype = 'f') AS foreign_keys
    FROM unnest($1::text[]::regclass[]) WITH ORDINALITY wanted (id, place) JOIN pg_class c ON c.oid = id
    ORDER BY place"""


@dataclass(frozen=True)
class Layout:
    """What a new child takes from the master, and a rollup from its source too."""

    table: Table
    unlogged: bool
    storage: str
    indexes: dict[tuple[str, str | None], bool]
    indexes_time: bool
    full_identity: bool
    own_checks: list[str]
    foreign_keys: list[str]

    def create(self, name: Name, bounds: Bounds, *, inheriting: bool = False) -> list[str]:
        master, check = self.table.master.name, bounds_check(self.table, bounds)
        body = f"({check}) INHERITS ({master})" if inheriting else f"(LIKE {master} {LIKE_OPTIONS}, {check})"
        return [
            f"CREATE {'UNLOGGED ' * self.unlogged}TABLE {name} {body}{self.storage}",
            *(f"ALTER TABLE {name} DROP CONSTRAINT IF EXISTS {identifier(own)}" for own in self.own_checks),
        ]

    async def index(self, name: Name) -> None:
        statements = [f"ALTER TABLE {name} REPLICA IDENTITY FULL"] * self.full_identity
        for (head, tail), is_identity in self.indexes.items():
            statements.append(f"{head} INDEX ON {name} {tail}" if tail else f"ALTER TABLE {name} ADD {head}")
            if is_identity:
                await self.table.session.run_all(statements)
                newest = await self.table.session.value(
                    """SELECT relname FROM pg_index i JOIN pg_class c ON c.oid = indexrelid
                       WHERE indrelid = $1::regclass ORDER BY indexrelid DESC LIMIT 1""",
                    str(name),
                )
                statements = [f"ALTER TABLE {name} REPLICA IDENTITY USING INDEX {identifier(newest)}"]
        await self.table.session.run_all(statements)

    def refer(self, name: Name) -> list[str]:
        """Inheritance does not pass foreign keys on. The rows have met them already."""
        keys = [] if self.table.master.native else self.foreign_keys
        return [f"ALTER TABLE {name} ADD {key.removesuffix(' NOT VALID')} NOT VALID" for key in keys]


async def read_layouts(table: Table, sources: list[Name]) -> list[Layout]:
    """One for each source. Name the master itself for a table that has no source."""
    names = [str(name) for name in (table.master.name, *sources)]
    master, *models = await table.session.rows(LAYOUT, names, table.time.column)
    layouts = []
    for model in models:
        indexes = {(head, tail): identity for head, tail, identity in master.indexes}
        for head, tail, identity in model.indexes:
            second_key = head.startswith("PRIMARY KEY") and any(other.startswith("PRIMARY KEY") for other, _ in indexes)
            if not second_key:
                indexes.setdefault((head, tail), identity and master.identity == "d")
        options = dict(option.split("=", 1) for option in (*model.options, *master.options))
        storage = f" WITH ({', '.join(map('='.join, options.items()))})" if options else ""
        if tablespace := model.tablespace or master.tablespace:
            storage += f" TABLESPACE {tablespace}"
        full_identity = "f" in (master.identity, model.identity)
        layouts.append(
            Layout(
                table,
                model.unlogged,
                storage,
                indexes,
                model.indexes_time,
                full_identity,
                master.own_checks,
                master.foreign_keys,
            )
        )
    return layouts


def bounds_check(table: Table, bounds: Bounds) -> str:
    # ATTACH PARTITION scans a table unless its constraints rule out NULL too.
    nullable = table.master.native and not table.master.columns[table.time.column].not_null
    not_null = f"{table.time.sql} IS NOT NULL AND " if nullable else ""
    return f"CONSTRAINT {BOUNDS_CHECK} CHECK ({not_null}{table.time.within(bounds)})"


def attach(table: Table, name: Name, bounds: Bounds) -> list[str]:
    if not table.master.native:
        return [f"ALTER TABLE {name} INHERIT {table.master.name}"]
    starts, ends = map(table.time.constant, bounds)
    return [f"ALTER TABLE {table.master.name} ATTACH PARTITION {name} FOR VALUES FROM ({starts}) TO ({ends})"]


def detach(table: Table, name: Name, bounds: Bounds) -> list[str]:
    if not table.master.native:
        return [f"ALTER TABLE {name} NO INHERIT {table.master.name}"]
    return [
        f"ALTER TABLE {table.master.name} DETACH PARTITION {name}",
        # A partition loses its bounds as it leaves. NOT VALID, since a scan would hold everyone up.
        f"ALTER TABLE {name} DROP CONSTRAINT IF EXISTS {BOUNDS_CHECK}, ADD {bounds_check(table, bounds)} NOT VALID",
    ]


def also_locked(table: Table) -> list[Name]:
    """Attaching or detaching any partition locks the default one."""
    return [table.master.default_partition] if table.master.default_partition else []
