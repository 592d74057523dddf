"""Pairs a finding with its file, which is what the output formats are given."""

from dataclasses import dataclass
from pathlib import Path

from fplint.domain.files import display_path
from fplint.domain.findings import Cause, Finding, Position


@dataclass(frozen=True)
class Cell:
    """This is a code cell of a notebook."""

    number: int  # counted from 1, Markdown cells included
    first_row: int  # in the text that joins all code cells
    file_rows: range  # the lines of the notebook's JSON that hold its source


@dataclass(frozen=True)
class ShownPosition:
    """This is a position as the user sees it: in a notebook, `row` counts from the top of the cell."""

    cell: int | None
    row: int
    column: int
    file_row: int  # in the notebook's JSON


@dataclass(frozen=True)
class Located:
    path: str  # as it is shown: relative to the working directory where it lies below it
    finding: Finding
    line: str = ""  # the source line on which the finding starts, without its line end
    scope: str = ""  # the classes and functions around it, such as "Block.forward"
    cells: tuple[Cell, ...] = ()

    def place(self, position: Position) -> ShownPosition:
        for cell in reversed(self.cells):
            if cell.first_row <= position.row:
                offset = position.row - cell.first_row
                file_row = cell.file_rows[min(offset, len(cell.file_rows) - 1)]
                return ShownPosition(cell.number, offset + 1, position.column, file_row)
        return ShownPosition(None, position.row, position.column, position.row)

    def home_of(self, cause: Cause) -> "Located":
        """Return the finding as if it were in the cause's file, so that the cause can be placed."""
        return self if cause.filename is None else Located(display_path(Path(cause.filename)), self.finding)

    @property
    def statement(self) -> str:
        """Return the line without its spacing. It identifies the finding after the code has moved."""
        return " ".join(self.line.split())
