"""Defines what a rule is, and what it reports."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from fplint.lint.fixing.rewrites import Rewrite
from fplint.lint.query.program import Program
from fplint.lint.symbolic.dtypes import DTypeInfo
from fplint.lint.symbolic.values import Value


@dataclass(frozen=True)
class Violation:
    at: Value
    message: str
    help: str
    because: DTypeInfo | None = None  # the dtype that the finding rests on; where it was decided is shown as a cause
    causes: Mapping[str, Value] = field(default_factory=dict)
    fix: Rewrite | None = None


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    page: str  # Markdown; the first line is a summary
    check: Callable[[Program], Iterable[Violation]]
    default: bool = True
    in_tests: bool = True  # False for a pattern that tests use on purpose
