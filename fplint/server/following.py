"""Moves measurements to where their lines are now, and drops those whose lines have changed."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from fplint.domain.findings import Cause, Finding, Position
from fplint.domain.hazards import ERROR_SOURCE, HAZARDS
from fplint.domain.measurements import Hint, Measurements
from fplint.report.plain import plain
from fplint.workspace.measurements import checksums
from fplint.workspace.text import line_at, split_lines


def follow(runs: Sequence[Measurements], path: Path, text: str) -> tuple[list[Finding], list[Hint]]:
    """Returns the findings and hints that still hold. Where two runs report the same, the first counts."""
    findings: dict[object, Finding] = {}
    hints: dict[int, Hint] = {}
    for run in runs:
        moved = _MovedRun(run, path, text)
        for finding in moved.findings():
            with_origin = replace(finding, message=f"{plain(finding.message)}\n{moved.origin}")
            findings.setdefault((finding.start, finding.code, finding.message), with_origin)
        for hint in run.hints:
            if row := moved.row(hint.row):
                hints.setdefault(row, replace(hint, row=row, detail=f"{hint.detail}\n\n{moved.origin}"))
    return list(findings.values()), list(hints.values())


class _MovedRun:
    def __init__(self, run: Measurements, path: Path, text: str) -> None:
        self._run, self._path = run, path.resolve()
        self._lines, self._now = split_lines(text), checksums(text)
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started))
        self.origin = f"Measured by `{plain(run.command)}` at {when}."

    def findings(self) -> Iterator[Finding]:
        for finding in self._run.findings:
            if row := self.row(finding.start.row):
                # A blamed line's message holds its own repair.
                kind = HAZARDS.get(finding.code, ERROR_SOURCE)
                advice = plain(finding.help) or ("" if kind is ERROR_SOURCE else kind.advice)
                causes = tuple(filter(None, map(self._cause, finding.causes)))
                yield Finding(finding.code, finding.message, *self._span(row), advice, causes)

    def row(self, then: int) -> int | None:
        """Returns where a row is now. A line that is unique is found even if it was cut and pasted."""
        if not 0 < then <= len(self._run.lines):
            return None
        line = self._run.lines[then - 1]
        if line not in self._now:
            return None
        if self._run.lines.count(line) == self._now.count(line) == 1:
            return self._now.index(line) + 1
        return self._unchanged_rows.get(then)

    @cached_property
    def _unchanged_rows(self) -> dict[int, int]:
        blocks = SequenceMatcher(None, self._run.lines, self._now).get_matching_blocks()
        return {then + offset: now + offset for then, now, size in blocks for offset in range(1, size + 1)}

    def _cause(self, cause: Cause) -> Cause | None:
        if cause.filename and (other := Path(cause.filename).resolve()) != self._path:
            return replace(cause, filename=str(other))
        row = self.row(cause.start.row)
        return Cause(cause.message, *self._span(row)) if row else None

    def _span(self, row: int) -> tuple[Position, Position]:
        line = line_at(self._lines, row).rstrip()
        return Position(row, len(line) - len(line.lstrip()) + 1), Position(row, len(line) + 1)
