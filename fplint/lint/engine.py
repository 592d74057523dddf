"""Lints one file's text."""

import gc
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import starmap

from fplint.domain.findings import Cause, Finding, Position
from fplint.lint.fixing.edits import Fixer
from fplint.lint.locator import NodeLocator
from fplint.lint.project.neighbours import Clue, Neighbours, NoNeighbours
from fplint.lint.rule import Rule
from fplint.lint.runs import Found, Runs, ViolationKey
from fplint.lint.source import MAX_DEPTH, SourceFile, SourceNode, TooDeep, parse, without_gc

_FRAMES_PER_LEVEL = 20


def lint_source(
    text: str,
    rules: Sequence[Rule],
    *,
    filename: str,
    imports: Callable[[str], str | None] = lambda name: None,
    neighbours: Neighbours | None = None,
    assume: Sequence[str] = (),
) -> list[Finding]:
    """Returns the findings of these rules, in the order of the text.

    `imports` gives the source of a first-party module by the name that this file would import it by, and is called
    only when a finding depends on it. `neighbours` is the rest of the project, and `assume` lists the half dtypes that
    every model is taken to run in. Raises `SourceError` for text that does not parse or is nested too deeply.
    """

    def lint() -> list[Finding]:
        file = parse(text, filename)
        # A tree has no cycles. In the oldest generation, the collector leaves it to reference counting.
        gc.freeze()
        gc.unfreeze()
        violations = Runs(file, rules, imports, neighbours or NoNeighbours(), assume).violations()
        deferred = {(rule.code, node) for rule in rules for code, node in violations if code in rule.defers_to}
        violations = {key: found for key, found in violations.items() if key not in deferred}
        line_end = re.search(r"\r\n?|\n", text)
        return _findings(file, violations, line_end[0] if line_end else "\n") if violations else []

    with _deep_stack(), without_gc():
        return lint()  # its tree is garbage by the time that the collector is back


@contextmanager
def _deep_stack() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, _FRAMES_PER_LEVEL * MAX_DEPTH))
    try:
        yield
    except RecursionError:
        raise TooDeep(1) from None
    finally:
        sys.setrecursionlimit(limit)


def _causes(found: Found) -> dict[SourceNode | Clue, str]:
    """Returns the places that explain a violation, each once."""
    violation, at = found.violation, found.violation.at.site
    causes: list[Clue | tuple[str, SourceNode | None]] = []
    if (because := violation.because) and because.site:
        causes += [(f"{because.how} {because.dtype}", because.site), ("called", because.site.called_from)]
    causes += [(message, value.site) for message, value in violation.causes.items()]
    causes += [("called", at and at.called_from), *found.premises]
    places: dict[object, tuple[SourceNode | Clue, str]] = {}
    for cause in causes:
        if isinstance(cause, Clue):
            places[cause] = cause, cause.message
        elif (site := cause[1]) and (site.node is not violation.at.node or cause in found.premises):
            places.setdefault((site.node, cause in found.premises), (site, cause[0]))
    return dict(places.values())


def _findings(file: SourceFile, violations: dict[ViolationKey, Found], line_end: str) -> list[Finding]:
    fixer = Fixer(file.module, line_end)
    causes = {key: _causes(found) for key, found in violations.items()}
    wanted = defaultdict(list, {file: [node for _, node in violations]})
    for key, (violation, _) in violations.items():
        if violation.fix:
            wanted[file] += fixer.nodes_of(violation.fix)
        for site in causes[key]:
            if isinstance(site, SourceNode):
                wanted[site.file].append(site.node)
    locators = {each: NodeLocator(each.text, each.module, nodes) for each, nodes in wanted.items()}

    def located(place: SourceNode | Clue, message: str) -> Cause | None:
        if isinstance(place, Clue):
            name, start, end = place.file, Position(*place.span[:2]), Position(*place.span[2:])
        elif span := locators[place.file].spans.get(place.node):
            name, (start, end) = place.file.name, (Position(at.row + place.file.rows_above, at.column) for at in span)
        else:
            return None
        return Cause(message, start, end, None if name == file.name else name)

    findings = [
        Finding(
            code,
            violation.message,
            *locators[file].spans[node],
            help=violation.help,
            causes=tuple(filter(None, starmap(located, causes[code, node].items()))),
            fix=fixer.render(violation.fix, locators[file]) if violation.fix else None,
        )
        for (code, node), (violation, _) in violations.items()
        if node in locators[file].spans
    ]
    return sorted(findings, key=lambda finding: (finding.start, finding.code, finding.end))
