"""Defines what a rule is, and what it reports."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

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


class Sees(IntEnum):
    """These are the runs of the interpreter that a rule reads. Each level includes those before it."""

    FILE = 0  # the file alone, with its options at their defaults
    PROJECT = 1  # with imports followed, from its callers, and with each option that switches half precision on
    SCENARIOS = 2  # with its models in half precision, where the project shows that they run so
    GUESSES = 3  # with a half input to any function near such a model, whatever the real call passes


@dataclass(frozen=True)
class Rule:
    code: str
    name: str
    page: str  # Markdown; the first line is a summary
    check: Callable[[Program], Iterable[Violation]]
    default: bool = True
    in_tests: bool = True  # False for a pattern that tests use on purpose
    sees: Sees = Sees.FILE
    defers_to: tuple[str, ...] = ()  # the codes of rules that say it better, where they report the same node
