"""Carries the master's owner, grants, row security and row triggers over to its children."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from auditroll.db.names import Name, identifier, literal
from auditroll.rollup.bounds import QUOTED
from auditroll.rollup.job import Table
from auditroll.rollup.triggers import COPY_MARK, Trigger, read_triggers

# (privilege, column or "", role, with grant option)
Grant = tuple[str, str, str, bool]

ACCESS = """
    SELECT relowner::regrole::text AS owner, relrowsecurity, relforcerowsecurity, quote_ident(relname) AS printed,
           (SELECT coalesce(json_agg(json_build_array(
                       privilege_type, name, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                       is_grantable)), '[]')
            FROM (SELECT '', relacl UNION ALL
                  SELECT attname, attacl FROM pg_attribute
                  WHERE attrelid = c.oid AND attacl IS NOT NULL AND NOT attisdropped) lists (name, acl), aclexplode(acl)
            WHERE grantee <> relowner) AS grants,
           (SELECT coalesce(json_object_agg(polname, format('AS %s FOR %s TO %s%s%s',
                       CASE WHEN polpermissive THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END,
                       CASE polcmd WHEN 'r' THEN 'SELECT' WHEN 'a' THEN 'INSERT' WHEN 'w' THEN 'UPDATE'
                                   WHEN 'd' THEN 'DELETE' ELSE 'ALL' END,
                       (SELECT string_agg(CASE id WHEN 0 THEN 'PUBLIC' ELSE id::regrole::text END, ', ' ORDER BY id)
                        FROM unnest(polroles) id),
                       ' USING (' || pg_get_expr(polqual, polrelid) || ')',
                       ' WITH CHECK (' || pg_get_expr(polwithcheck, polrelid) || ')')), '{}')
            FROM pg_policy WHERE polrelid = c.oid) AS policies
    FROM unnest($1::text[]::regclass[]) WITH ORDINALITY wanted (id, place) JOIN pg_class c ON c.oid = wanted.id
    ORDER BY place"""


@dataclass(frozen=True)
class Access:
    owner: str
    grants: frozenset[Grant] = frozenset()
    row_security: tuple[bool, bool] = (False, False)
    policies: dict[str, str] = field(default_factory=dict)
    triggers: list[Trigger] = field(default_factory=list)


@dataclass(frozen=True)
class Carrier:
    """The master's access, and the statements that give it to a child."""

    wanted: Access
    revoked: frozenset[Grant]
    blank: Access

    def for_new(self, name: Name) -> list[str]:
        return self.grants(name, self.blank) + self.rules(name, self.blank, attached=True)

    def grants(self, name: Name, has: Access) -> list[str]:
        """These take no lock. What a child was granted apart from the master stays."""

        def privilege(grant: Grant) -> str:
            return f"{grant[0]}{f' ({identifier(grant[1])})' if grant[1] else ''} ON {name}"

        revoked = self.revoked & has.grants
        # Revoking on the table revokes on its columns too.
        missing = self.wanted.grants - (frozenset() if revoked else has.grants)
        return [f"REVOKE {privilege(grant)} FROM {grant[2]} CASCADE" for grant in sorted(revoked)] + [
            f"GRANT {privilege(grant)} TO {grant[2]}{' WITH GRANT OPTION' * grant[3]}" for grant in sorted(missing)
        ]

    def rules(self, name: Name, has: Access, *, attached: bool) -> list[str]:
        """These need the table locked."""
        statements = []
        enabled, forced = self.wanted.row_security
        # A child's own row security is left alone unless it is a copy that the master has since given up.
        if enabled or (has.row_security[0] and has.policies == self.wanted.policies):
            if has.row_security != self.wanted.row_security:
                statements.append(
                    f"ALTER TABLE {name} {'ENABLE' if enabled else 'DISABLE'} ROW LEVEL SECURITY, "
                    f"{'' if forced else 'NO '}FORCE ROW LEVEL SECURITY"
                )
            if has.policies != self.wanted.policies:
                statements += [f"DROP POLICY {identifier(policy)} ON {name}" for policy in has.policies]
                statements += [
                    f"CREATE POLICY {identifier(policy)} ON {name} {text.replace(OWN_TABLE, identifier(name.table))}"
                    for policy, text in self.wanted.policies.items()
                ]
        statements += self.triggers(name, has, attached=attached)
        if has.owner != self.wanted.owner:
            statements.append(f"ALTER TABLE {name} OWNER TO {self.wanted.owner}")
        return statements

    def triggers(self, name: Name, has: Access, *, attached: bool) -> list[str]:
        """As with native partitions, only an attached child has copies of the master's row triggers."""
        wanted = {trigger.name: trigger for trigger in self.wanted.triggers if attached}
        statements = []
        for trigger in has.triggers:
            if trigger.copied and replace(trigger, copied=False) != wanted.get(trigger.name):
                statements.append(f"DROP TRIGGER {identifier(trigger.name)} ON {name}")
            else:
                wanted.pop(trigger.name, None)
        for trigger in wanted.values():
            statements += [
                f"{trigger.head} ON {name} {trigger.tail}",
                f"COMMENT ON TRIGGER {identifier(trigger.name)} ON {name} IS {literal(COPY_MARK)}",
            ]
        return statements


OWN_TABLE = "\0"


async def read_access(table: Table, children: list[Name]) -> tuple[Carrier, dict[Name, Access]]:
    names = [table.master.name, *children]
    rows = await table.session.rows(ACCESS, [str(name) for name in names])
    triggers = await read_triggers(table.session, names)
    found = {name: _access(row, triggers[name]) for name, row in zip(names, rows, strict=True)}
    wanted = replace(found[table.master.name], triggers=triggers_to_copy(table, triggers[table.master.name]))
    me, carried = await table.session.row(
        "SELECT quote_ident(current_user), grants FROM auditroll.masters WHERE id = $1", table.id
    )
    return Carrier(wanted, frozenset(map(tuple, carried)) - wanted.grants, Access(me)), found


def triggers_to_copy(table: Table, on_master: list[Trigger]) -> list[Trigger]:
    """Once routed, a row fires only its child's triggers. Where the user's own trigger routes, that was always so."""
    if table.master.native or any(trigger.routes(table.master) for trigger in on_master):
        return []
    return [copy for trigger in on_master if (copy := trigger.for_child())]


def _access(row: Any, triggers: list[Trigger]) -> Access:
    # In a subquery, a policy names its own table's columns by the table's name.
    own_table = re.compile(rf"(?<![\w.\"$])({re.escape(row.printed)})(?=\.)|{QUOTED}")
    policies = {
        name: own_table.sub(lambda match: OWN_TABLE if match[1] else match[0], text)
        for name, text in row.policies.items()
    }
    row_security = (row.relrowsecurity, row.relforcerowsecurity)
    return Access(row.owner, frozenset(map(tuple, row.grants)), row_security, policies, triggers)
