"""Turns one file's text and a list of rules into findings and fixes."""

from fplint.lint.engine import lint_source
from fplint.lint.fixing import rewrites
from fplint.lint.fixing.rewrites import Rewrite
from fplint.lint.query import formulas, graph
from fplint.lint.query.program import Program
from fplint.lint.rule import Rule, Sees, Violation
from fplint.lint.symbolic.values import Value

__all__ = ["Program", "Rewrite", "Rule", "Sees", "Value", "Violation", "formulas", "graph", "lint_source", "rewrites"]
