"""Exchange rates and category rules: two small files with fixed columns."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from auditroll.db.names import literal
from auditroll.errors import AuditrollError
from auditroll.files.conversion import convert_one
from auditroll.files.fields import Description, Field
from auditroll.files.reader import open_delimited

RATE_COLUMNS = ("from", "to", "rate")
RULE_COLUMNS = ("rule", "sequence", "step", "field", "comparator", "value", "outcome")
COMPARATORS = {"EQ": "=", "NE": "<>", "LT": "<", "LTEQ": "<=", "GT": ">", "GTEQ": ">="}
COMPARATORS |= {"BTWN": "BETWEEN", "IN": "IN", "NTIN": "NOT IN"}
MOST_LINES = 100_000


class Step(NamedTuple):
    order: tuple[int, int, int]
    line: int
    field: str
    comparator: str
    values: list[str]
    outcome: str


def read_rates(path: Path, description: Description) -> dict[tuple[str, str], str]:
    rates: dict[tuple[str, str], str] = {}
    field = Field(name="rate", data_type="ExchangeRate")
    for line, (source, destination, text) in _lines(path, RATE_COLUMNS, description):
        rate = convert_one(text, field, description)
        if not rate or float(rate) <= 0:
            raise AuditrollError(
                f"{path}: line {line}: the rate {text!r} is not {field.expectation(field.type)}, above 0."
            )
        if float(rates.setdefault((source.upper(), destination.upper()), rate)) != float(rate):
            raise AuditrollError(f"{path}: line {line}: there is another rate from {source} to {destination}.")
    return rates


def read_rules(path: Path, description: Description) -> list[Step]:
    steps = []
    for line, (*order, field, comparator, value, outcome) in _lines(path, RULE_COLUMNS, description):
        comparator = comparator.upper()
        values = [part.strip() for part in value.split(",")] if comparator in ("BTWN", "IN", "NTIN") else [value]
        problems = {
            "rule, sequence and step must be whole numbers": not all(map(str.isdecimal, order)),
            f"the comparator must be one of {', '.join(COMPARATORS)}": comparator not in COMPARATORS,
            "BTWN takes two values, as in 1,5": comparator == "BTWN" and len(values) != 2,
            "the last field must be AND, OR or the category": not outcome,
        }
        for problem in filter(problems.get, problems):
            raise AuditrollError(f"{path}: line {line}: {problem}.")
        steps.append(Step((int(order[0]), int(order[1]), int(order[2])), line, field, comparator, values, outcome))
    steps.sort()
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        if step.outcome.upper() in ("AND", "OR") and (not following or following.order[0] != step.order[0]):
            raise AuditrollError(f"{path}: line {step.line}: rule {step.order[0]} ends without a category.")
    return steps


def category_sql(
    path: Path, steps: list[Step], find: Callable[[str], tuple[str, Field, Description]], default: str
) -> str:
    """The first rule that matches gives the category. AND binds tighter than OR."""
    branches, condition = [], ""
    for step in steps:
        column, field, description = find(step.field)
        values = [convert_one(text, field, description) if text else "" for text in step.values]
        if None in values or ("" in values and field.type.kind != "text"):
            raise AuditrollError(f"{path}: line {step.line}: {field.name} needs {field.expectation(field.type)}.")
        listed = (
            " AND ".join(map(literal, values)) if step.comparator == "BTWN" else f"({', '.join(map(literal, values))})"
        )
        subject = f"coalesce({column}, '') COLLATE \"C\"" if field.type.kind == "text" else column
        condition += f" ({subject} {COMPARATORS[step.comparator]} {listed})"
        if step.outcome.upper() in ("AND", "OR"):
            condition += f" {step.outcome}"
        else:
            branches.append(f"WHEN{condition} THEN {literal(step.outcome)}")
            condition = ""
    return f"CASE {' '.join(branches)} ELSE {literal(default)} END" if branches else f"{literal(default)}::text"


def _lines(path: Path, names: tuple[str, ...], description: Description) -> list[tuple[int, list[str]]]:
    """A header is optional."""
    found: list[tuple[int, list[str]]] = []
    with open_delimited(
        path, separator=description.separator, expected=names, header=False, encoding=description.encoding
    ) as file:
        for batch in file.batches():
            rows = zip(*(column.to_pylist() for column in batch.columns), strict=True)
            found += zip(batch.lines.to_pylist(), map(list, rows), strict=True)
            if len(found) > MOST_LINES:
                raise AuditrollError(f"{path}: the limit is {MOST_LINES:,} lines.")
    return found[1:] if found and [cell.lower() for cell in found[0][1][:2]] == list(names[:2]) else found
