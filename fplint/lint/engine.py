"""Lints one file's text."""

import gc
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import libcst as cst

from fplint.domain.findings import Cause, Finding
from fplint.lint.fixing.edits import Fixer
from fplint.lint.interpreter.driver import interpret
from fplint.lint.locator import NodeLocator
from fplint.lint.query.program import Program
from fplint.lint.rule import Rule, Violation
from fplint.lint.source import MAX_DEPTH, SourceFile, TooDeep, parse

_FRAMES_PER_LEVEL = 20


def lint_source(
    text: str,
    rules: Sequence[Rule],
    *,
    filename: str,
    imports: Callable[[str], str | None] = lambda name: None,
) -> list[Finding]:
    """Returns the findings of these rules, in the order of the text.

    `imports` gives the source of a first-party module by the name that this file would import it by, and is called
    only when a finding depends on it. Raises `SourceError` for text that does not parse or is nested too deeply.
    """
    with _deep_stack_without_gc():
        return _lint(text, rules, filename, imports)  # its tree is garbage by the time that the collector is back


def _lint(text: str, rules: Sequence[Rule], filename: str, imports: Callable[[str], str | None]) -> list[Finding]:
    file = parse(text, filename)
    program = Program(interpret(file), file, imports)
    violations: dict[tuple[str, cst.CSTNode], Violation] = {}
    for rule in rules:
        if program.is_test and not rule.in_tests:
            continue
        for violation in rule.check(program):
            if violation.at.node is not None and _holds(violation):
                violations.setdefault((rule.code, violation.at.node), violation)
    line_end = re.search(r"\r\n?|\n", text)
    return _findings(file, violations, line_end[0] if line_end else "\n") if violations else []


@contextmanager
def _deep_stack_without_gc() -> Iterator[None]:
    """Raises the recursion limit and pauses the collector, which would rescan the growing tree and free nothing."""
    limit, collecting = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, _FRAMES_PER_LEVEL * MAX_DEPTH))
    gc.disable()
    try:
        yield
    except RecursionError:
        raise TooDeep(1) from None
    finally:
        sys.setrecursionlimit(limit)
        if collecting:
            gc.enable()


def _holds(violation: Violation) -> bool:
    context, because = violation.at.context, violation.because
    is_contradicted = because is not None and context.guard is not None and because.guard is not context.guard
    return not context.expects_error and not is_contradicted


def _causes(violation: Violation) -> dict[cst.CSTNode, str]:
    causes = {value.node: message for message, value in violation.causes.items()}
    if (because := violation.because) and because.site:
        causes = {because.site.node: f"{because.how} {because.dtype}", **causes}
    return {node: message for node, message in causes.items() if node and node is not violation.at.node}


def _findings(file: SourceFile, violations: dict[tuple[str, cst.CSTNode], Violation], line_end: str) -> list[Finding]:
    fixer = Fixer(file.module, line_end)
    wanted = [node for _, node in violations]
    for violation in violations.values():
        wanted += _causes(violation)
        if violation.fix:
            wanted += fixer.nodes_of(violation.fix)
    locator = NodeLocator(file.text, file.module, wanted)
    spans = locator.spans
    findings = [
        Finding(
            code,
            violation.message,
            *spans[node],
            help=violation.help,
            causes=tuple(Cause(message, *spans[at]) for at, message in _causes(violation).items() if at in spans),
            fix=fixer.render(violation.fix, locator) if violation.fix else None,
        )
        for (code, node), violation in violations.items()
        if node in spans
    ]
    return sorted(findings, key=lambda finding: (finding.start, finding.code, finding.end))
