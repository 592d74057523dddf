"""From source and rules to findings and fixes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import libcst as cst
from libcst.metadata import PositionProvider

from fplint.domain.findings import Edit, Finding, Fix, Position
from fplint.lint.source import SourceError, parse

__all__ = ["Rule", "SourceError", "lint_source"]


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    page: str
    check: Callable[[cst.Module, cst.CSTNode], str | None]
    default: bool = True


def lint_source(
    text: str, rules: Sequence[Rule], *, filename: str, imports: Callable[[str], str | None] = lambda name: None
) -> list[Finding]:
    module = parse(text)
    found = []
    for node, span in cst.MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider).items():
        start, end = (Position(at.line, at.column + 1) for at in (span.start, span.end))
        for rule in rules:
            if better := rule.check(module, node):
                fix = Fix(f"write {better}", (Edit(start, end, better),), safe=True)
                found.append(Finding(rule.code, "log(1 + x) loses a small x", start, end, "use log1p", fix=fix))
    return sorted(found, key=lambda finding: (finding.start, finding.code))
