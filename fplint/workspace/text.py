"""Splits decoded text into lines, and edits it."""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate

from fplint.domain.findings import Edit, Position

_DEFINITION = re.compile(r"\s*(?:async\s+def|def|class)\s+(\w+)")


def split_lines(text: str) -> list[str]:
    """Returns the lines with their ends. Unlike `str.splitlines`, it follows Python: a form feed ends no line."""
    return io.StringIO(text, newline="").readlines()


def line_at(lines: Sequence[str], row: int) -> str:
    return lines[row - 1].rstrip("\r\n") if row <= len(lines) else ""


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Returns the edited text. The edits must not overlap, and insertions at one place keep their order."""
    starts = [0, *accumulate(map(len, split_lines(text)))]

    def offset(position: Position) -> int:
        return starts[min(position.row, len(starts)) - 1] + position.column - 1

    pieces, done = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        pieces += [text[done : offset(edit.start)], edit.content]
        done = offset(edit.end)
    return "".join(pieces) + text[done:]


def scope_at(lines: Sequence[str], row: int) -> str:
    """Returns the definitions around a row, going by indentation alone, which is enough to tell equal lines apart."""
    names: list[str] = []
    depth = None
    for line in reversed(lines[:row]):
        code = line.lstrip()
        indent = len(line) - len(code)
        if not code or code[0] in "#)" or (depth is not None and indent >= depth):
            continue
        if depth is not None and (definition := _DEFINITION.match(line)):
            names.append(definition[1])
        depth = indent
        if depth == 0:
            break
    return ".".join(reversed(names))
