"""Picks the callers of a definition that are worth running."""

from fplint.lint.project.configs import CLASSES
from fplint.lint.project.evidence import EvidenceFinder
from fplint.lint.project.graph import ReferenceGraph
from fplint.lint.project.neighbours import Caller, Symbol

_MAX_CALLERS = 4
_MAX_DEPTH = 3


def callers(graph: ReferenceGraph, finder: EvidenceFinder, callee: Symbol) -> list[Caller]:
    """Returns the nearest callers in other files that may bring half precision or a scaler."""
    found: list[Caller] = []
    level, seen = [Caller(callee, ())], {callee}
    for _ in range(_MAX_DEPTH):
        previous, level = level, []
        for inner in previous:
            for outer in graph.referrers(inner.entry):
                if outer in seen or outer.name == CLASSES:
                    continue
                seen.add(outer)
                caller = Caller(outer, (inner.entry, *inner.through))
                if outer.file != callee.file and _may_bring_half(graph, finder, outer):
                    found.append(caller)
                if len(found) == _MAX_CALLERS:
                    return found
                if not graph.definition(outer).is_module:  # a scenario starts from a model, so its callers add nothing
                    level.append(caller)
    return found


def _may_bring_half(graph: ReferenceGraph, finder: EvidenceFinder, symbol: Symbol) -> bool:
    definition = graph.definition(symbol)
    if definition.is_module:
        return definition.mentions_half or bool(finder.evidence(symbol))
    used = graph.targets(symbol.file, definition.references)
    return definition.mentions_half or any(graph.definition(each).mentions_half for each in used)
