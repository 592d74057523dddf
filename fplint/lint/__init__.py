"""From source and rules to findings and fixes. Rules import from here and from nowhere else in fplint."""

from fplint.lint import rewrites
from fplint.lint.engine import lint_source
from fplint.lint.flow import dtypes
from fplint.lint.flow.facts import bounds, comparisons, formulas, graph, policy, positions, ranges, scaling, updates
from fplint.lint.flow.program import Program
from fplint.lint.flow.values import Value
from fplint.lint.rewrites import Rewrite
from fplint.lint.rule import Rule, Violation
from fplint.lint.source import MAX_DEPTH, SourceError, TooDeep

__all__ = [
    "MAX_DEPTH",
    "Program",
    "Rewrite",
    "Rule",
    "SourceError",
    "TooDeep",
    "Value",
    "Violation",
    "bounds",
    "comparisons",
    "dtypes",
    "formulas",
    "graph",
    "lint_source",
    "policy",
    "positions",
    "ranges",
    "rewrites",
    "scaling",
    "updates",
]
