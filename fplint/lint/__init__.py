"""From source and rules to findings and fixes. Rules import from here and from nowhere else in fplint."""

from fplint.lint.engine import lint_source
from fplint.lint.fixing import rewrites
from fplint.lint.fixing.rewrites import Rewrite
from fplint.lint.query import (
    bounds,
    casting,
    comparisons,
    formulas,
    gradients,
    graph,
    optimizers,
    positions,
    ranges,
    scaling,
    scripts,
    tf32,
    updates,
)
from fplint.lint.query.program import Program
from fplint.lint.rule import Rule, Violation
from fplint.lint.source import MAX_DEPTH, SourceError, TooDeep
from fplint.lint.symbolic import dtypes
from fplint.lint.symbolic.values import Value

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
    "positions",
    "ranges",
    "rewrites",
    "scaling",
    "scripts",
    "tf32",
    "updates",
]
