"""Align columns and wrap paragraphs for a terminal."""

import re
import textwrap
from collections.abc import Sequence

from rich.cells import cell_len

from fplint.report.plain import plain

_SPARE = 12  # columns that a name may take beyond its share, before it is simply cut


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
    """Align the rows. `align` has a `<` or `>` for each column. If too wide, the first column is shortened."""
    cells = [[plain(cell) for cell in row] for row in rows]
    sizes = [max(cell_len(row[column]) for row in cells) for column in range(len(align))]
    sizes[0] = min(sizes[0], max(16, width - sum(sizes[1:]) - 2 * len(align)))
    short = {row[0]: _shortened(row[0], sizes[0]) for row in cells}
    names = {name: each if list(short.values()).count(each) == 1 else name for name, each in short.items()}
    sizes[0], lines = max(map(cell_len, names.values())), []
    for first, *others in cells:
        row = [names[first], *others]
        gaps = [" " * (size - cell_len(cell)) for cell, size in zip(row, sizes, strict=True)]
        padded = [cell + gap if side == "<" else gap + cell for cell, gap, side in zip(row, gaps, align, strict=True)]
        lines.append(("  " + "  ".join(padded)).rstrip())
    return lines


def _shortened(path: str, size: int) -> str:
    """Leave out words from the left. Numbers stay, since they tell a model's layers apart."""
    parts, short = path.split("."), path
    for place, part in enumerate(parts[:-1]):
        if cell_len(short) > size and not part.isdigit():
            parts[place] = ""
            short = re.sub(r"^\.+|\.\.+", "..", ".".join(parts))
    return short if cell_len(short) <= size + _SPARE else ".." + short[2 - size :]
