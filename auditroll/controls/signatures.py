"""`reconcile`: matches two sources exactly by signature, in SQL, and compares the pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from auditroll.controls.loading import Loaded, Value, select_values
from auditroll.db.columns import INSTANTS, NUMBERS
from auditroll.db.session import Session
from auditroll.errors import ConfigError

Signature = str | list[str | None] | None
Comparator = Callable[..., str | None]

# Stands for a NULL key, so that the join can be hashed.
NO_KEY = "\x01"
NUMBER = r"'^[+-]?(([0-9]+\.?|[0-9]*\.[0-9]+)(e[+-]?[0-9]{1,3})?|inf|infinity)$|^nan$'"
INSTANT = (
    r"'^[1-9][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])[T ]([01][0-9]|2[0-3]):[0-5][0-9]"
    r"(:[0-5][0-9](\.[0-9]{1,6})?)? ?(Z|[+-](0[0-9]|1[0-4])(:?[0-5][0-9])?)$'"
)


@dataclass(frozen=True)
class Compare:
    """`comparator(value_a, value_b, *constants)` returns None if they agree, else the message."""

    a: Value
    b: Value
    comparator: Comparator | None = None
    constants: Sequence[object] = ()


@dataclass(frozen=True)
class Rule:
    """With no key, the first column is the key. With no comparisons, the other columns are compared by position."""

    key_a: Sequence[Value] = ()
    key_b: Sequence[Value] = ()
    compare: Sequence[Compare] | None = None


@dataclass(frozen=True)
class Difference:
    signature: Signature
    message: str
    position_a: int | str | None
    position_b: int | str | None


@dataclass
class Findings:
    duplicates_a: list[Signature] = field(default_factory=list)
    duplicates_b: list[Signature] = field(default_factory=list)
    widows_a: list[Signature] = field(default_factory=list)
    widows_b: list[Signature] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


async def match(session: Session, a: Loaded, b: Loaded, rule: Rule) -> Findings:
    keys_a, keys_b, compares = _complete(a, b, rule)
    left = await select_values(session, a, [*keys_a, *(compare.a for compare in compares)])
    right = await select_values(session, b, [*keys_b, *(compare.b for compare in compares)])
    width = len(keys_a) if len(keys_a) == len(keys_b) else 1
    keys = ", ".join(f"k{place}" for place in range(width))
    sides, findings = {}, Findings()
    for letter, side, count, duplicates in (
        ("a", left, len(keys_a), findings.duplicates_a),
        ("b", right, len(keys_b), findings.duplicates_b),
    ):
        parts = [f"x{place}::text" for place in range(count)]
        if count != width:
            parts = [f"""array_to_string(ARRAY[{", ".join(parts)}], '-', '')"""]
        selected = [
            *(f"coalesce({part}, '{NO_KEY}') COLLATE \"C\" AS k{place}" for place, part in enumerate(parts)),
            *(f"x{count + place} AS v{place}" for place in range(len(compares))),
        ]
        rows = f"(SELECT position, {', '.join(selected)} FROM ({side.query}) side) {letter}"
        repeated = f"SELECT {keys} FROM {rows} GROUP BY {keys} HAVING count(*) > 1"
        duplicates += _sorted(await session.rows(repeated))
        same = " AND ".join(f"d.k{place} = {letter}.k{place}" for place in range(width))
        alone = f" WHERE NOT EXISTS (SELECT FROM ({repeated}) d WHERE {same})" if duplicates else ""
        sides[letter] = f"(SELECT *, true AS present FROM {rows}{alone}) {letter}"
    blank_is_null = a.is_text or b.is_text
    types = list(zip(left.types[len(keys_a) :], right.types[len(keys_b) :], strict=True))
    verdicts = [
        "true" if compare.comparator else f"NOT {_agree(f'v{place}', *types[place], blank_is_null)}"
        for place, compare in enumerate(compares)
    ]
    shown = "".join(f", {verdict}, a.v{n}::text, b.v{n}::text" for n, verdict in enumerate(verdicts))
    wanted = " OR ".join(["a.present IS NULL", "b.present IS NULL", *verdicts])
    pairs = []
    widows: dict[bool, list[list[str]]] = {True: [], False: []}
    async for batch in session.batches(
        f"""SELECT ARRAY[{keys}], a.present, b.present, a.position::text, b.position::text{shown}
            FROM {sides["a"]} FULL JOIN {sides["b"]} USING ({keys}) WHERE {wanted}"""
    ):
        for key, in_a, in_b, position_a, position_b, *cells in batch:
            if not (in_a and in_b):
                widows[bool(in_a)].append(key)
                continue
            for place, compare in enumerate(compares):
                differs, one, other = cells[3 * place : 3 * place + 3]
                labels = left.labels[len(keys_a) + place], right.labels[len(keys_b) + place]
                if differs and (message := _message(compare, labels, one, other)):
                    pairs.append((key, Difference(_signature(key), message, *map(_position, (position_a, position_b)))))
    findings.widows_a, findings.widows_b = _sorted(widows[True]), _sorted(widows[False])
    findings.differences = [difference for _, difference in sorted(pairs, key=lambda pair: pair[0])]
    return findings


def _complete(a: Loaded, b: Loaded, rule: Rule) -> tuple[list[Value], list[Value], list[Compare]]:
    keys_a = list(rule.key_a) or [Value.of(a.names[0])]
    keys_b = list(rule.key_b or rule.key_a) or [Value.of(b.names[0])]
    if len(keys_a) != len(keys_b) and min(len(keys_a), len(keys_b)) > 1:
        raise ConfigError(
            f"The key has {len(keys_a)} parts in A and {len(keys_b)} in B. Give both as many, or one just one."
        )
    if rule.compare is not None:
        return keys_a, keys_b, list(rule.compare)
    rest_a, rest_b = (
        [name for name in side.names if not any(name in side.columns_in(key) for key in keys)]
        for side, keys in ((a, keys_a), (b, keys_b))
    )
    if len(rest_a) != len(rest_b):
        raise ConfigError(
            f"Apart from the key, A has {len(rest_a)} columns ({', '.join(rest_a)}) and B has {len(rest_b)} "
            f"({', '.join(rest_b)}). Say which to compare, with --compare."
        )
    return keys_a, keys_b, [Compare(Value.of(one), Value.of(other)) for one, other in zip(rest_a, rest_b, strict=True)]


def _agree(name: str, type_a: str, type_b: str, blank_is_null: bool) -> str:
    """As numbers if both are numbers, as instants if both have an offset, else as trimmed text."""
    a, b = f"a.{name}", f"b.{name}"
    if type_a == type_b and type_a in (*NUMBERS, *INSTANTS):
        return f"({a} IS NOT DISTINCT FROM {b})"
    raw_a, raw_b = (f'{value}::text COLLATE "C"' for value in (a, b))
    a, b = (f"btrim({value}, E' \\t\\r\\n')" for value in (raw_a, raw_b))
    empty = "''" if blank_is_null else f"'{NO_KEY}'"
    real_days = " AND ".join(
        f"extract(month FROM (left({v}, 8) || '01')::date + substr({v}, 9, 2)::int - 1) = substr({v}, 6, 2)::int"
        for v in (a, b)
    )
    return f"""(CASE WHEN {raw_a} = {raw_b} OR coalesce({a}, {empty}) = coalesce({b}, {empty}) THEN true
                     WHEN length({a}) + length({b}) > 2000 THEN false
                     WHEN {a} ~* {NUMBER} AND {b} ~* {NUMBER} THEN {a}::numeric = {b}::numeric
                     WHEN {a} ~ {INSTANT} AND {b} ~ {INSTANT}
                     THEN CASE WHEN {real_days} THEN {a}::timestamptz = {b}::timestamptz ELSE false END
                     ELSE false END)"""


def _message(compare: Compare, labels: tuple[str, str], a: str | None, b: str | None) -> str | None:
    if compare.comparator:
        return compare.comparator(a, b, *compare.constants)
    a, b = ("NULL" if value is None else value for value in (a, b))
    return f"SRC1.{labels[0]}=[{a}] <> SRC2.{labels[1]}=[{b}]"


def _position(text: str | None) -> int | str | None:
    return int(text) if text and text.isdigit() else text


def _signature(key: Sequence[str]) -> Signature:
    parts = [None if part == NO_KEY else part for part in key]
    return parts[0] if len(parts) == 1 else parts


def _sorted(keys: list[Any]) -> list[Signature]:
    return [_signature(key) for key in sorted(keys)]
