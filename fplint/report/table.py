"""Align columns and wrap paragraphs for a terminal."""

import textwrap
from collections.abc import Sequence

from rich.cells import cell_len

from fplint.report.plain import plain


def paragraph(text: str, width: int, first: str = "", rest: str | None = None) -> list[str]:
    indent = " " * len(first) if rest is None else rest
    return textwrap.wrap(
        plain(text),
        width,
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Sequence[Sequence[str]], align: str, width: int) -> list[str]:
    """Align the rows. `align` has a `<` or `>` for each column. If too wide, the first column loses its start."""
    cells = [[plain(cell) for cell in row] for row in rows]
    sizes = [max(cell_len(row[column]) for row in cells) for column in range(len(align))]
    sizes[0] = min(sizes[0], max(16, width - sum(sizes[1:]) - 2 * len(align)))
    lines = []
    for first, *others in cells:
        row = [first if cell_len(first) <= sizes[0] else _end_of(first, sizes[0]), *others]
        gaps = [" " * (size - cell_len(cell)) for cell, size in zip(row, sizes, strict=True)]
        padded = [cell + gap if side == "<" else gap + cell for cell, gap, side in zip(row, gaps, align, strict=True)]
        lines.append(("  " + "  ".join(padded)).rstrip())
    return lines


def _end_of(path: str, size: int) -> str:
    end = path[3 - size :]
    return "..." + (end.partition(".")[2] or end)
