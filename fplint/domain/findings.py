"""Defines what the linter reports."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Position:
    """Rows and columns count from 1, in characters."""

    row: int
    column: int


@dataclass(frozen=True)
class Edit:
    """An edit replaces the text from `start` up to `end`. Lines in `content` end as the file's do."""

    start: Position
    end: Position
    content: str


@dataclass(frozen=True)
class Fix:
    message: str
    edits: tuple[Edit, ...]
    safe: bool


@dataclass(frozen=True)
class Cause:
    """A cause is another place that explains a finding, such as "cast to bfloat16"."""

    message: str
    start: Position
    end: Position
    filename: str | None = None  # an absolute path, if it is in another file


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    start: Position
    end: Position  # exclusive
    help: str = ""
    causes: tuple[Cause, ...] = ()
    fix: Fix | None = None
