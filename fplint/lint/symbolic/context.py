"""Describes where and under what conditions an operation runs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fplint.lint.source import SourceNode
from fplint.lint.symbolic.dtypes import DTypeInfo

if TYPE_CHECKING:
    from fplint.lint.symbolic.events import AutocastEntered
    from fplint.lint.symbolic.values import Value


@dataclass(eq=False)
class Root:
    """A root is one run from the top: of the module's body, or of a function that nothing calls."""

    order: int = 0
    owner: Root | None = None  # the run that built the instance whose method this is
    entry: bool = False  # the module's body, or a function that it hands to a launcher
    superseded: bool = False  # a real call of the function was found later, and its arguments count instead
    is_probe: bool = False  # its input is half precision only to see what would follow
    result: Value | None = None

    @property
    def live(self) -> bool:
        return not self.superseded and (self.owner is None or self.owner.live)


@dataclass(eq=False)
class Loop:
    order: int
    repeats: bool  # it is over steps or data, and not over a model's parts or a short list
    short: bool = False  # over a small literal range


@dataclass(eq=False)
class Invocation:
    """An invocation is one call of a function whose source is followed."""

    name: str
    site: SourceNode | None
    receiver: Value | None
    order: int
    caller: Invocation | None


class Condition(NamedTuple):
    """A condition is a test that a branch depends on. Those with equal keys have the same outcome."""

    key: Hashable
    positive: bool  # False if the condition is the negation of what `key` stands for
    outcome: bool | None  # None if it is not known; unless `certain`, it holds only for the options' defaults
    certain: bool
    subject: Value


class Scenario(NamedTuple):
    """A scenario assumes that models are cast to a half dtype, or else that they run under autocast to it."""

    dtype: str
    under_autocast: bool


class Autocast(NamedTuple):
    enabled: bool | None  # None: undecided
    precision: DTypeInfo | None = None
    outermost: AutocastEntered | None = None  # the region whose exit drops the cached weights


OFF = Autocast(False)
UNDECIDED = Autocast(None)


class Context(NamedTuple):
    root: Root
    path: Mapping[Hashable, bool]  # the outcome of each test that leads here
    loops: tuple[Loop, ...] = ()
    call: Invocation | None = None
    autocast: Autocast = OFF
    grad: bool = True
    expects_error: bool = False  # inside `pytest.raises` or the like
    in_main: bool = False  # under `if __name__ == "__main__"`
    # The condition of a branch that may contradict the dtypes that were worked out before it.
    guard: object = None

    def stack(self) -> Iterator[Invocation]:
        """Yields the calls that lead here, innermost first."""
        call = self.call
        while call:
            yield call
            call = call.caller

    def may_accompany(self, other: Context) -> bool:
        """Returns whether one run can pass through both."""
        return all(other.path.get(test, outcome) == outcome for test, outcome in self.path.items())

    def implies(self, other: Context) -> bool:
        """Returns whether every run that comes here passes through `other` too."""
        return all(self.path.get(test) == outcome for test, outcome in other.path.items())

    def nests_with(self, other: Context) -> bool:
        """Returns whether either implies the other, so that some run is sure to pass through both."""
        return self.implies(other) or other.implies(self)


NOWHERE = Context(Root(), {})
