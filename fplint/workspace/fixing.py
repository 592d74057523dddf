"""Applies fixes until none is left, without ever breaking the file."""

import ast
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fplint.domain.findings import Edit, Fix
from fplint.domain.located import Located
from fplint.workspace.baseline import BaselineEntry, new_findings
from fplint.workspace.checking import CheckResult, Job, check
from fplint.workspace.neighbours import Ask

_MAX_ROUNDS = 50


@dataclass(frozen=True)
class FixResult:
    data: bytes
    outcome: CheckResult  # of checking `data`
    applied: int = 0
    problem: str = ""


def applicable(findings: Iterable[Located], *, unsafe: bool) -> list[Fix]:
    fixes = (located.finding.fix for located in findings)
    return [fix for fix in fixes if fix and (fix.safe or unsafe)]


def fix_file(job: Job, ask: Ask, *, unsafe: bool, known: tuple[BaselineEntry, ...] = ()) -> FixResult:
    """Fixes all but the findings that the baseline knows. Nothing is written."""
    original = FixResult(job.data, check(job, ask))
    state, refused = original, set[Fix]()
    for _ in range(_MAX_ROUNDS):
        fixes = [
            fix for fix in applicable(new_findings(state.outcome.findings, known), unsafe=unsafe) if fix not in refused
        ]
        if not fixes:
            return replace(state, problem="a fix was left out because it would break the file" if refused else "")
        current = replace(job, data=state.data)
        together = _compatible(fixes)
        if better := _attempt(current, ask, together):
            state = replace(better, applied=state.applied + len(together))
            continue
        for fix in together:  # one of them is at fault: keep the first that is not
            if better := _attempt(current, ask, [fix]):
                state = replace(better, applied=state.applied + 1)
                break
            refused.add(fix)
    return replace(original, problem=f"no fix was applied because they did not settle in {_MAX_ROUNDS} rounds")


def _compatible(fixes: list[Fix]) -> list[Fix]:
    """Returns as many fixes as can be made at once. Two may share an edit, such as a new import."""
    chosen: list[Fix] = []
    taken: set[Edit] = set()
    for fix in fixes:
        fresh = set(fix.edits) - taken
        if not any(new.start <= old.end and old.start <= new.end for new in fresh for old in taken):
            chosen.append(fix)
            taken |= fresh
    return chosen


def _attempt(job: Job, ask: Ask, fixes: list[Fix]) -> FixResult | None:
    source = job.source()
    fixed = replace(job, data=source.edited(dict.fromkeys(edit for fix in fixes for edit in fix.edits)))
    outcome = check(fixed, ask)
    # libcst accepts a little that Python does not, and the other way round for newer syntax.
    if fixed.data == job.data or not outcome.checked or (not _parses(fixed.source().text) and _parses(source.text)):
        return None
    return FixResult(fixed.data, outcome)


def _parses(text: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
