"""Linting one file's text."""

import gc
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import libcst as cst

from fplint.domain.findings import Cause, Finding
from fplint.lint.fixing.edits import Fixer
from fplint.lint.interpreter.driver import interpret
from fplint.lint.locator import Locator
from fplint.lint.query.program import Program
from fplint.lint.rule import Rule, Violation
from fplint.lint.source import MAX_DEPTH, TooDeep, parse, with_line_feeds

_FRAMES_PER_LEVEL = 20


def lint_source(
    text: str,
    rules: Sequence[Rule],
    *,
    filename: str,
    imports: Callable[[str], str | None] = lambda name: None,
) -> list[Finding]:
    """The findings of these rules, in the order of the text.

    `imports` gives the source of a first-party module by the name that this file would import it by, and is called
    only when a finding depends on it. Raises `SourceError` for text that does not parse or is nested too deeply.
    """
    with _room_to_work():
        return _lint(text, rules, filename, imports)  # its tree is garbage by the time that the collector is back


def _lint(text: str, rules: Sequence[Rule], filename: str, imports: Callable[[str], str | None]) -> list[Finding]:
    source = with_line_feeds(text)
    module = parse(source)
    program = Program(interpret(module), source, filename, imports)
    violations: dict[tuple[str, cst.CSTNode], Violation] = {}
    for rule in rules:
        for violation in filter(_holds, rule.check(program)):
            assert violation.at.node is not None
            violations.setdefault((rule.code, violation.at.node), violation)
    line_end = re.search(r"\r\n?|\n", text)
    return _findings(source, module, violations, line_end[0] if line_end else "\n") if violations else []


@contextmanager
def _room_to_work() -> Iterator[None]:
    """A deep stack, and no collector: it would scan the growing tree again and again, and free nothing."""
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
    is_doubted = because is not None and context.doubt is not None and because.doubt is not context.doubt
    return violation.at.node is not None and not context.expects_error and not is_doubted


def _causes(violation: Violation) -> dict[cst.CSTNode, str]:
    causes = {value.node: message for message, value in violation.causes.items()}
    if because := violation.because:
        causes = {because.node: f"{because.how} {because.dtype}", **causes}
    return {node: message for node, message in causes.items() if node and node is not violation.at.node}


def _findings(
    source: str, module: cst.Module, violations: dict[tuple[str, cst.CSTNode], Violation], line_end: str
) -> list[Finding]:
    fixer = Fixer(module, line_end)
    wanted = [node for _, node in violations]
    for violation in violations.values():
        wanted += [*_causes(violation), *(fixer.nodes_of(violation.fix) if violation.fix else ())]
    locator = Locator(source, module, wanted)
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
