"""Checks a column of text against its type, and spells it as PostgreSQL takes it. Nothing is cut or rounded."""

from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

from auditroll.files.arrow import pa, pc
from auditroll.files.fields import DataType, Description, Field
from auditroll.files.layout import folded
from auditroll.files.reader import DelimitedFile, open_delimited

NULL = pa.scalar(None, pa.string())
TIME_OF_DAY = r"^(?P<day>[^ ]+?)(?: +|T)(?P<time>(?:[01]?[0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9])$"


@contextmanager
def open_described(path: Path, description: Description) -> Iterator[tuple[DelimitedFile, list[int]]]:
    """Also gives the place of each field among the file's columns."""
    names = [field.name for field in description.fields]
    dialect: dict[str, Any] = description.model_dump(include={"separator", "header", "encoding"})
    with open_delimited(path, expected=names, **dialect) as file:
        header = [folded(name) for name in file.layout.names]
        yield file, [header.index(folded(name)) for name in names]


def convert(texts: Any, field: Field, kind: DataType, description: Description) -> tuple[Any, Any]:
    """The values, with null for an empty or unreadable one; and which were unreadable."""
    empty = pc.is_in(texts, pa.array(["", *description.null])) if description.null else pc.equal(texts, "")
    if kind.kind == "text":
        values = _where(pc.less_equal(pc.utf8_length(texts), kind.size), texts)
    elif kind.kind in ("number", "integer"):
        values = _numbers(texts, kind, description.decimal)
    elif kind.kind == "timestamp":
        parts = pc.extract_regex(texts, TIME_OF_DAY)
        days = _words(pc.fill_null(pc.struct_field(parts, "day"), ""), field, description)
        values = pc.binary_join_element_wise(days, pc.struct_field(parts, "time"), " ")
    else:
        values = _words(texts, field, description)
    return _where(pc.invert(empty), values), pc.and_not(pc.is_null(values), empty)


def convert_one(text: str, field: Field, description: Description) -> str | None:
    value: str | None = convert(pa.array([text]), field, field.type, description)[0][0].as_py()
    return value


def _where(keep: Any, values: Any) -> Any:
    return values if keep.true_count == len(keep) else pc.if_else(keep, values, NULL)


def _words(texts: Any, field: Field, description: Description) -> Any:
    """A file has few distinct dates, so each is read once."""
    coded = pc.dictionary_encode(texts)
    read = [field.read_word(text, description.pivot_year) for text in coded.dictionary.to_pylist()]
    return pa.array(read, pa.string()).take(coded.indices)


def _numbers(texts: Any, kind: DataType, point: str) -> Any:
    digits = 19 if kind.kind == "integer" else kind.size
    whole = f"0{{0,30}}[0-9]{{1,{digits}}}" if digits > 0 else "0{1,30}"
    decimals = f"[0-9]{{0,{kind.scale}}}0{{0,30}}"
    bare = f"|[{point}](?:[0-9]{{1,{kind.scale}}})0{{0,30}}" if kind.scale else ""
    values = _where(pc.match_substring_regex(texts, f"^[+-]?(?:{whole}(?:[{point}]{decimals})?{bare})$"), texts)
    if point == ",":
        values = pc.replace_substring(values, ",", ".")
    if kind.significant:
        figures = pc.utf8_trim(pc.replace_substring(values, ".", ""), "+-0")
        values = _where(pc.less_equal(pc.binary_length(figures), kind.significant), values)
    if kind.kind == "number":
        return values
    if pc.match_substring(values, ".").true_count:
        values = pc.replace_substring_regex(values, r"\.0*$", "")
    limit = 1 << (kind.size - 1)
    if (pc.max(pc.binary_length(values)).as_py() or 0) < len(str(limit)):
        return values
    exact = pc.cast(values, pa.decimal256(60, 0))
    return _where(pc.and_(pc.greater_equal(exact, Decimal(-limit)), pc.less(exact, Decimal(limit))), values)
