"""Write what every view of a watched run says."""

import linecache
import shlex
from collections.abc import Iterator
from pathlib import Path

from fplint.domain.files import display_path
from fplint.domain.findings import Finding, Position
from fplint.domain.hazards import FAILED_STEP, HAZARDS
from fplint.domain.located import Located
from fplint.domain.watching import Failure, RunHazard, WatchedRun
from fplint.domain.wording import count
from fplint.report.plain import plain


def when(found: RunHazard | Failure) -> str:
    rank = "" if found.rank is None else f" on rank {found.rank}"
    return f"step {found.step:,}{rank}{f', in layer {found.layer}' if found.layer else ''}"


def what_failed(failure: Failure) -> str:
    cause = f"The cause is {failure.cause}" if failure.cause else "The cause is not known"
    return f"{failure.what}. {cause}: {failure.reason}"


def advice(failure: Failure) -> Iterator[str]:
    if failure.repair:
        yield failure.repair.edit
    yield from failure.notes
    if failure.saved:
        yield f"The step is saved: `fplint profile {shlex.quote(display_path(Path(failure.saved)))}`."


def hazard_finding(hazard: RunHazard) -> Located:
    return _located(hazard, hazard.code, hazard.message, HAZARDS[hazard.code].advice)


def failure_finding(failure: Failure) -> Located:
    return _located(failure, FAILED_STEP.code, what_failed(failure), " ".join(advice(failure)))


def as_findings(run: WatchedRun) -> list[Located]:
    return [*map(hazard_finding, run.hazards), *([failure_finding(run.failure)] if run.failure else [])]


def _located(found: RunHazard | Failure, code: str, message: str, help_text: str) -> Located:
    row = found.line or 1
    text = linecache.getline(found.file or "", row).rstrip()
    start = Position(row, len(text) - len(text.lstrip()) + 1)
    finding = Finding(code, f"{when(found)}: {message}", start, Position(row, len(text) + 1), help_text)
    return Located(display_path(Path(found.file)) if found.file else "", finding, text, found.layer)


def headline(run: WatchedRun) -> str:
    if run.failure:
        return f"Step {run.failure.step:,} failed{f' because of {run.failure.cause}' if run.failure.cause else ''}."
    if not run.steps:
        return "No training step was seen."
    return f"No step failed{' while it was watched' if run.notes else ''}."


def totals(run: WatchedRun) -> str:
    skipped = f" ({run.skipped:,} skipped by the scaler)" if run.skipped and not run.failure else ""
    return f"{count(run.steps, 'step')}{skipped}, {count(len(run.hazards), 'warning')}."


def notes(run: WatchedRun) -> list[str]:
    return [plain(f"fplint: {note}") for note in run.notes]


def summary(run: WatchedRun) -> list[str]:
    return [*notes(run), f"fplint: {headline(run)} {totals(run)}"]
