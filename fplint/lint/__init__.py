"""From source and rules to findings and fixes. Rules import from here and from nowhere else in fplint."""

from fplint.lint.engine import lint_source
from fplint.lint.fixing import rewrites
from fplint.lint.fixing.rewrites import Rewrite
from fplint.lint.flow import dtypes
from fplint.lint.flow.facts import (
    bounds,
    casting,
    comparisons,
    formulas,
    gradients,
    graph,
    optimizers,
    policy,
    positions,
    ranges,
    scaling,
    scripts,
    updates,
)
from fplint.lint.flow.program import Program
from fplint.lint.flow.values import Value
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
    "casting",
    "comparisons",
    "dtypes",
    "formulas",
    "gradients",
    "graph",
    "lint_source",
    "optimizers",
    "policy",
    "positions",
    "ranges",
    "rewrites",
    "scaling",
    "scripts",
    "updates",
]
