"""Reads a Jupyter notebook as one Python text, and puts edits of that text back into the cells."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from fplint.domain.files import with_line_feeds
from fplint.domain.findings import Edit, Position
from fplint.domain.located import Cell
from fplint.workspace.magics import is_cell_magic, mask
from fplint.workspace.notices import UNREADABLE, Uncheckable
from fplint.workspace.text import apply_edits, split_lines

_SEPARATORS = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class _CodeCell:
    cell: Cell
    lines: tuple[str, ...]  # as written, without their ends
    masked: tuple[str, ...]
    newline: str
    span: slice  # of its "source" in the JSON


@dataclass(frozen=True)
class Notebook:
    """An empty row follows each cell in `text`, so that an insertion after a cell stays in that cell."""

    text: str
    encoding: str
    document: str
    code: tuple[_CodeCell, ...]

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            encoding = json.detect_encoding(data)
            document = data.decode(encoding)
            code = tuple(_code_cells(document))
        except (ValueError, RecursionError) as error:
            reason = f"is not valid JSON: {error}"
        except (KeyError, TypeError, AttributeError):
            reason = "is not in notebook format 4"
        else:
            text = "".join(f"{line}\n" for part in code for line in (*part.masked, ""))
            return cls(text, encoding, document, code)
        raise Uncheckable(UNREADABLE.finding(f"the notebook {reason}", "open it in Jupyter and save it again"))

    @property
    def cells(self) -> tuple[Cell, ...]:
        return tuple(part.cell for part in self.code)

    def accepts(self, edit: Edit) -> bool:
        """Returns whether the edit stays in one cell and leaves IPython's syntax alone."""
        part, local = self._localise(edit)
        rows = slice(local.start.row - 1, local.end.row)
        if local.start == local.end and local.start.column == 1:
            return not any(map(is_cell_magic, part.lines[rows.start :])) and part.masked[rows] != ("#",)
        return local.end.row <= len(part.lines) + 1 and part.lines[rows] == part.masked[rows]

    def edited(self, edits: Iterable[Edit]) -> bytes:
        """Returns the notebook with the edits made. Only the edited cells' sources change: all other bytes stay."""
        by_cell = defaultdict(list)
        for part, local in map(self._localise, edits):
            by_cell[part.cell.number].append(local)
        document = self.document
        for part in reversed(self.code):
            if part.cell.number in by_cell:
                source = apply_edits("\n".join(part.lines) + "\n", by_cell[part.cell.number]).removesuffix("\n")
                written = _encode_like(document[part.span], source.replace("\n", part.newline))
                document = document[: part.span.start] + written + document[part.span.stop :]
        return document.encode(self.encoding)

    def _localise(self, edit: Edit) -> tuple[_CodeCell, Edit]:
        part = next(part for part in reversed(self.code) if part.cell.first_row <= edit.start.row)
        start, end = (Position(at.row - part.cell.first_row + 1, at.column) for at in (edit.start, edit.end))
        return part, replace(edit, start=start, end=end)


def _code_cells(document: str) -> Iterator[_CodeCell]:
    whole = json.loads(document)
    cells, metadata = whole["cells"], whole.get("metadata", {})
    language = metadata.get("kernelspec", {}).get("language") or metadata.get("language_info", {}).get("name")
    if not isinstance(cells, list):
        raise TypeError
    if "python" not in (language or "python").lower():
        return
    row, file_row, counted = 1, 1, 0
    spans = _children(document, _member(document, document.index("{"), "cells").start)
    for number, (cell, (_, cell_span)) in enumerate(zip(cells, spans, strict=True), start=1):
        if cell["cell_type"] != "code":
            continue
        source = "".join(cell["source"])
        lines = tuple(with_line_feeds(source).split("\n"))
        span = _member(document, cell_span.start, "source")
        file_row, counted = file_row + document.count("\n", counted, span.start), span.start
        height = document.count("\n", span.start, span.stop)
        file_rows = range(file_row + 1, file_row + height) or range(file_row, file_row + 1)
        yield _CodeCell(
            Cell(number, row, file_rows), lines, tuple(mask(lines)), "\r\n" if "\r\n" in source else "\n", span
        )
        row += len(lines) + 1


def _children(document: str, opening: int) -> Iterator[tuple[Any, slice]]:
    """Yields the items of the array, or the keys and values in turn of the object, that opens at this offset."""
    end = opening + 1
    while (gap := _SEPARATORS.match(document, end)) and document[gap.end()] not in "]}":
        value, end = _DECODER.raw_decode(document, gap.end())
        yield value, slice(gap.end(), end)


def _member(document: str, opening: int, name: str) -> slice:
    children = _children(document, opening)
    return {key: span for (key, _), (_, span) in zip(children, children, strict=True)}[name]


def _encode_like(old: str, source: str) -> str:
    """Returns the source as JSON, laid out and escaped as the old value was."""
    escaped = old.isascii()
    if old.startswith('"'):
        return json.dumps(source, ensure_ascii=escaped)
    inside = old[1:-1]
    before, after = inside[: len(inside) - len(inside.lstrip())], inside[len(inside.rstrip()) :]
    items = (json.dumps(line, ensure_ascii=escaped) for line in split_lines(source))
    separator = "," + (before or (" " if '", "' in old else ""))
    return f"[{before}{separator.join(items)}{after}]"
