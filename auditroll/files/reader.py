"""Reads a delimited file in batches of text columns, each row with its line number."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from auditroll.errors import AuditrollError
from auditroll.files.arrow import arrow_csv, pa, pc
from auditroll.files.layout import Layout, find_layout

CHUNK_CHARACTERS = 2 << 20
MAX_ROW_CHARACTERS = 1 << 20
HEAD_LINES = 100
csv.field_size_limit(MAX_ROW_CHARACTERS + CHUNK_CHARACTERS)


@dataclass(frozen=True)
class Batch:
    """Rows that are not empty. Cells are trimmed, and an empty one is ''."""

    columns: list[Any]
    lines: Any
    first_line: int
    text: str

    def __len__(self) -> int:
        return len(self.lines)


class DelimitedFile:
    def __init__(self, path: Path, stream: TextIO, encoding: str) -> None:
        self.path, self._stream, self._encoding = path, stream, encoding
        self.head = [line for _ in range(HEAD_LINES) if (line := stream.readline(MAX_ROW_CHARACTERS))]
        self._encode("".join(self.head), 1)
        self.layout = Layout(",", [], 0)

    def batches(self) -> Iterator[Batch]:
        line = self.layout.lines_before_data + 1
        rest = "".join(self.head[self.layout.lines_before_data :])
        while True:
            more = self._stream.read(CHUNK_CHARACTERS)
            text = rest + more
            cut = _last_row_end(text) if more else len(text)
            if cut:
                batch = self._parse_quickly(text[:cut], line) or self._parse_carefully(text[:cut], line, last=not more)
                cut, line = len(batch.text), line + batch.text.count("\n")
                if batch := _without_empty_rows(batch):
                    yield batch
            rest = text[cut:]
            if len(rest) > MAX_ROW_CHARACTERS:
                raise self.error(
                    line, f"a quote is never closed, or the row has over {MAX_ROW_CHARACTERS:,} characters"
                )
            if not more:
                return

    def lines(self) -> Iterator[str]:
        return chain(self.head, self._stream)

    def error(self, line: int, cause: str) -> AuditrollError:
        return AuditrollError(f"{self.path}: line {line}: {cause}.")

    def _encode(self, text: str, line: int) -> bytes:
        try:
            data, place = text.encode(), text.find("\0")
        except UnicodeEncodeError as error:
            data, place = b"", error.start
        if place >= 0:
            cause = f"this is not {self._encoding} text. Save the file as UTF-8, or give its encoding"
            raise self.error(line + text.count("\n", 0, place), cause)
        return data

    def _parse_quickly(self, text: str, line: int) -> Batch | None:
        """None for anything irregular. pyarrow would take an unclosed quote, and swallow the rows after it."""
        data, quoted = self._encode(text, line), '"' in text
        separator, names = self.layout.separator, [str(place) for place in range(len(self.layout.names))]
        if quoted:
            edge = f"\\x{{{ord(separator):x}}}\\n"
            cell = f'(?:"(?:[^"]|"")*"| *(?:[^{edge}" ][^{edge}]*)?)'
            if not pc.match_substring_regex(pa.scalar(data), f"^{cell}(?:[{edge}]{cell})*$").as_py():
                return None
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(data),
                arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=quoted, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except ValueError:
            return None
        columns = [column.combine_chunks() for column in table.columns]
        spans = pa.repeat(1, len(table))
        if len(table) != text.count("\n") + (text[-1] != "\n"):
            spans = reduce(pc.add, (pc.count_substring(column, "\n") for column in columns), spans)
        return Batch(columns, pc.subtract(pc.cumulative_sum(spans, start=line), spans), line, text)

    def _parse_carefully(self, text: str, line: int, *, last: bool) -> Batch:
        """Its text ends before a row whose quote may close in the next chunk."""
        source, width = io.StringIO(text).readlines(), len(self.layout.names)
        reader = csv.reader(source, delimiter=self.layout.separator, skipinitialspace=True, strict=True)
        rows, lines, done = [], [], 0
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    if len(cells) < self._named_width or any(map(str.strip, cells[width:])):
                        raise self.error(
                            line + done, f"expected {self._named_width} fields, but there are {len(cells)}"
                        )
                    rows.append([*cells, *[""] * width][:width])
                    lines.append(line + done)
                done = reader.line_num
        except csv.Error as error:
            if last or not str(error).startswith("unexpected end"):
                raise self.error(line + done, "a quote is never closed, or text follows a closing quote") from None
        columns = [pa.array([row[place] for row in rows], pa.string()) for place in range(width)]
        return Batch(columns, pa.array(lines, pa.int64()), line, "".join(source[:done]))

    @property
    def _named_width(self) -> int:
        """A spreadsheet may end every line with spare separators."""
        names = self.layout.names
        return len(names) if names[-1] else max(place + 1 for place, name in enumerate(names) if name)


@contextmanager
def open_delimited(
    path: Path,
    *,
    separator: str | None = None,
    expected: Collection[str] = (),
    header: bool = True,
    encoding: str = "UTF-8",
) -> Iterator[DelimitedFile]:
    """With `expected` names, the header is the row that has them; without a header, they name the columns."""
    codec = "utf-8-sig" if re.fullmatch("utf.?8", encoding, re.IGNORECASE) else encoding
    try:
        with path.open(encoding=codec, errors="surrogateescape") as stream:
            file = DelimitedFile(path, stream, encoding)
            try:
                file.layout = find_layout(file.head, separator, expected, header)
            except ValueError as error:
                raise AuditrollError(f"{path}: {error}.") from None
            yield file
    except UnicodeError:
        raise AuditrollError(f"{path} is not {encoding} text.") from None


class OriginalRows:
    """The text of rows, asked for in the order of their lines."""

    def __init__(self, file: DelimitedFile) -> None:
        self._lines, self._separator, self._next = file.lines(), file.layout.separator, 1

    def at(self, line: int) -> str:
        taken: list[str] = []

        def remember() -> Iterator[str]:
            for text in islice(self._lines, line - self._next, None):
                taken.append(text)
                yield text

        next(csv.reader(remember(), delimiter=self._separator, skipinitialspace=True))
        self._next = line + len(taken)
        return "".join(taken).removesuffix("\n")


def as_csv(columns: list[Any]) -> bytes:
    """For COPY, with null apart from ''."""
    sink = pa.BufferOutputStream()
    table = pa.table(columns, names=[str(place) for place in range(len(columns))])
    arrow_csv.write_csv(table, sink, arrow_csv.WriteOptions(include_header=False, batch_size=8192))
    return bytes(sink.getvalue())


def row_numbers(first: int, count: int) -> Any:
    return pc.cumulative_sum(pa.repeat(1, count), start=first - 1)


def _last_row_end(text: str) -> int:
    """A guess, which the parsers check: the last line end that is outside quotes."""
    last = cut = text.rfind("\n") + 1
    quotes = text.count('"', 0, cut)
    for _ in range(100):
        if quotes % 2 == 0:
            return cut or last
        earlier = text.rfind("\n", 0, cut - 1) + 1
        quotes, cut = quotes - text.count('"', earlier, cut), earlier
    return last


def _without_empty_rows(batch: Batch) -> Batch:
    columns = [pc.utf8_trim_whitespace(column) for column in batch.columns]
    filled = pc.greater(reduce(pc.add, map(pc.binary_length, columns)), 0)
    if filled.true_count == len(batch):
        return Batch(columns, batch.lines, batch.first_line, batch.text)
    return Batch(
        [column.filter(filled) for column in columns], batch.lines.filter(filled), batch.first_line, batch.text
    )
