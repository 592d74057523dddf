"""A measurement is what a run found on one line, which an editor shows there."""

from dataclasses import dataclass

from fplint.domain.findings import Finding


@dataclass(frozen=True)
class Hint:
    """A hint is a few words to show at the end of a line. It reports no problem."""

    row: int
    label: str
    detail: str


@dataclass(frozen=True)
class Measurements:
    """Holds what one run found in one file. Rows are those of the text that ran."""

    command: str  # such as "fplint profile model.py"
    started: int  # in seconds since 1970
    lines: tuple[int, ...]  # a checksum of each line of that text
    findings: tuple[Finding, ...]
    hints: tuple[Hint, ...]
