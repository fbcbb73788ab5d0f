"""Tables and sizes for people."""

import sys
from collections.abc import Sequence

import click


def size(count: int) -> str:
    for unit, factor in (("TB", 1 << 40), ("GB", 1 << 30), ("MB", 1 << 20)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{round(count / 1024)} kB"


def printable(text: str) -> str:
    """Data must not steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> None:
    """The columns after the first `text_columns` hold numbers."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    laid_out = [
        "  ".join(
            cell.ljust(width) if place < text_columns else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    ]
    click.secho(laid_out[0], bold=True)
    if sys.stdout.isatty():
        click.secho("  ".join("─" * width for width in widths), dim=True)
    if rows:
        click.echo("\n".join(laid_out[1:]))
