"""Finds a delimited file's separator and header, below any title."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

SEPARATORS = ",;\t|"


class Layout(NamedTuple):
    separator: str
    names: list[str]
    lines_before_data: int


class Row(NamedTuple):
    cells: list[str]
    ends_on_line: int

    @property
    def width(self) -> int:
        return max((place + 1 for place, cell in enumerate(self.cells) if cell), default=0)

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def find_layout(lines: list[str], separator: str | None, expected: Collection[str], header: bool) -> Layout:
    """From the file's first lines. Raises ValueError with the cause."""
    hint = re.fullmatch(r'"?sep=(.)"?\n?', lines[0], re.IGNORECASE) if lines else None
    if hint:
        lines, separator = ["\n", *lines[1:]], separator or hint[1]
    readings = {each: _parse(lines, each) for each in separator or SEPARATORS}
    if not header:
        fitting = max(readings, key=lambda each: sum(len(row.cells) == len(expected) for row in readings[each]))
        return Layout(fitting, list(expected), int(bool(hint)))
    if not any(row.width for rows in readings.values() for row in rows):
        raise ValueError("it is empty, or a quote in its header is never closed")
    layout = _by_names(readings, expected, separator) if expected else _by_shape(readings)
    for name, times in Counter(map(folded, layout.names)).items():
        if times > 1 and name and (not expected or name in map(folded, expected)):
            raise ValueError(f"line {layout.lines_before_data}: the header has the column {name} twice")
    return layout


def _parse(lines: list[str], separator: str) -> list[Row]:
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    with suppress(csv.Error):
        for cells in reader:
            rows.append(Row([cell.strip() for cell in cells], reader.line_num))
    return rows


def _by_names(readings: dict[str, list[Row]], expected: Collection[str], declared: str | None) -> Layout:
    def missing(row: Row) -> list[str]:
        present = set(map(folded, row.cells))
        return [name for name in expected if folded(name) not in present]

    separator, row = min(
        ((each, row) for each, rows in readings.items() for row in rows if row.width),
        key=lambda found: (len(missing(found[1])), found[1].ends_on_line, -found[1].width),
    )
    if absent := missing(row):
        hint = f" The declared separator is {declared!r}" if declared and len(row.cells) == 1 else ""
        raise ValueError(f"line {row.ends_on_line}: the header lacks the column {', '.join(absent)}.{hint}".rstrip("."))
    return Layout(separator, row.cells, row.ends_on_line)


def _by_shape(readings: dict[str, list[Row]]) -> Layout:
    """The header is the first row that is as wide as most rows are."""
    found = []
    for separator, rows in readings.items():
        filled = [row for row in rows if row.width]
        usual = Counter(len(row.cells) for row in filled[1:] or filled).most_common(1)
        widest = max((row.width for row in filled if len(row.cells) == usual[0][0]), default=0)
        header = next((row for row in filled if row.width >= widest and row.filled > 1), None)
        if header and usual[0][0] > 1:
            found.append((header.ends_on_line, -header.width, separator, header))
    if not found:
        separator, rows = next(iter(readings.items()))
        header = next(row for row in rows if row.width)
        return Layout(separator, header.cells, header.ends_on_line)
    *_, separator, header = min(found)
    above = [row for row in readings[separator] if row.ends_on_line < header.ends_on_line]
    if above and above[-1].filled > 1:
        raise ValueError(
            f"line {above[-1].ends_on_line} has {above[-1].width} fields and the next has {header.width}, so it is "
            "unclear which is the header. If it is a title, put an empty line below it"
        )
    return Layout(separator, header.cells, header.ends_on_line)
