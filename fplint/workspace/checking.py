"""Checks one file's bytes and locates the findings. This is what a worker process runs."""

import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from fplint.domain.findings import Finding
from fplint.domain.located import Located
from fplint.lint import lint_source
from fplint.lint.source import SourceError, TooDeep
from fplint.workspace.neighbours import Ask, Lookups, RecordingNeighbours
from fplint.workspace.noqa import Suppressions
from fplint.workspace.notices import INTERNAL_ERROR, SYNTAX_ERROR, TOO_COMPLEX, UNUSED_SUPPRESSION, Uncheckable
from fplint.workspace.rules import all_rules, catalogue
from fplint.workspace.sources import Source, decode
from fplint.workspace.text import line_at, scope_at, split_lines

MAX_CPU_SECONDS = 120

_SPLIT = "split the longest statement, or list the file under `exclude` in [tool.fplint]"


@dataclass(frozen=True)
class Job:
    path: Path  # absolute
    name: str  # as reports show it
    data: bytes
    codes: frozenset[str]
    encoding: str | None = None  # where the coding line does not apply
    assume: tuple[str, ...] = ()  # the half dtypes that every model is taken to run in

    def source(self) -> Source:
        return decode(self.path, self.data, self.encoding)


@dataclass(frozen=True)
class CheckResult:
    findings: tuple[Located, ...]
    lookups: Lookups = ()
    checked: bool = True  # False if the rules could not run


def check(job: Job, ask: Ask) -> CheckResult:
    try:
        source = job.source()
    except Uncheckable as error:
        return unchecked(job, error.finding)
    lines = split_lines(source.text)
    neighbours = RecordingNeighbours(job.path, ask)
    try:
        findings, checked = _findings(job, source, lines, neighbours), True
    except Exception as error:  # a bug on one file must not end the run
        findings, checked = [_failure(error)], False
    located = (
        Located(job.name, found, line_at(lines, found.start.row), scope_at(lines, found.start.row), source.cells)
        for found in sorted(findings, key=lambda found: (found.start, found.code))
        if found.code in job.codes
    )
    return CheckResult(tuple(located), neighbours.lookups, checked)


def unchecked(job: Job, finding: Finding) -> CheckResult:
    return CheckResult((Located(job.name, finding),) if finding.code in job.codes else (), checked=False)


def crashed(job: Job) -> CheckResult:
    """Returns the result of a job that took its worker process down."""
    message = f"the file crashed the parser, or took too much memory or over {MAX_CPU_SECONDS} s to check"
    return unchecked(job, TOO_COMPLEX.finding(message, _SPLIT))


def _findings(job: Job, source: Source, lines: list[str], neighbours: RecordingNeighbours) -> list[Finding]:
    suppressions = Suppressions(lines)
    reports_unused = UNUSED_SUPPRESSION.code in job.codes
    wanted = job.codes | suppressions.named_codes() if reports_unused else job.codes
    found = lint_source(
        source.text,
        [rule for rule in all_rules() if rule.code in wanted],
        filename=str(job.path),
        imports=neighbours.imported_text,
        neighbours=neighbours,
        assume=job.assume,
    )
    findings = [
        replace(finding, fix=None) if finding.fix and suppressions.drops_comment(finding.fix) else finding
        for finding in found
        if not suppressions.silence(finding)
    ]
    if reports_unused:
        findings += [finding for finding in suppressions.unused(catalogue()) if not suppressions.silence(finding)]
    return [
        replace(finding, fix=None) if finding.fix and not all(map(source.accepts, finding.fix.edits)) else finding
        for finding in findings
    ]


def _failure(error: Exception) -> Finding:
    if isinstance(error, TooDeep):
        return TOO_COMPLEX.finding(str(error), _SPLIT, error.position)
    if isinstance(error, SourceError):
        return SYNTAX_ERROR.finding(f"syntax error: {error}", "no rule runs until the file parses", error.position)
    if isinstance(error, RecursionError | MemoryError):
        return TOO_COMPLEX.finding("the file is too deeply nested to check", _SPLIT)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = f"fplint failed on this file: {error!r} at {Path(frame.filename).name}:{frame.lineno}"
    return INTERNAL_ERROR.finding(message, "this is a bug in fplint: please report it")
