"""Where and under what conditions an operation runs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import libcst as cst

from fplint.lint.symbolic.dtypes import Precision

if TYPE_CHECKING:
    from fplint.lint.symbolic.values import Value


@dataclass(eq=False)
class Root:
    """One run from the top: the module's body, or a function that nothing calls."""

    order: int = 0
    owner: Root | None = None  # the run that built the instance whose method this is
    entry: bool = False  # the module's body, or a function that it hands to a launcher
    superseded: bool = False  # a real call turned up later, and a call site's values win
    result: Value | None = None

    @property
    def live(self) -> bool:
        return not self.superseded and (self.owner is None or self.owner.live)


@dataclass(eq=False)
class Loop:
    node: cst.CSTNode
    order: int
    repeats: bool  # over steps or data, as against over a model's parts or a short list
    short: bool = False  # over a small literal range


@dataclass(eq=False)
class Activation:
    """One call of a function of this file."""

    name: str
    site: cst.CSTNode | None
    receiver: Value | None
    order: int
    caller: Activation | None


class Autocast(NamedTuple):
    enabled: bool | None  # None: undecided
    precision: Precision | None = None
    outermost: Value | None = None  # the region whose exit drops the cached weights


OFF = Autocast(False)
UNDECIDED = Autocast(None)

Path = Mapping[Hashable, bool]


class Context(NamedTuple):
    root: Root
    path: Path  # the outcome of each test that leads here
    loops: tuple[Loop, ...] = ()
    call: Activation | None = None
    autocast: Autocast = OFF
    grad: bool = True
    expects_error: bool = False  # inside `pytest.raises` or the like
    in_main: bool = False  # under `if __name__ == "__main__"`
    # Set in a branch whose test may contradict the dtypes that were worked out before it.
    doubt: object = None

    def may_accompany(self, other: Context) -> bool:
        """Whether one run can pass through both."""
        return all(other.path.get(test, outcome) == outcome for test, outcome in self.path.items())

    def implies(self, other: Context) -> bool:
        """Whether every run that comes here passes through `other` too."""
        return all(self.path.get(test) == outcome for test, outcome in other.path.items())


NOWHERE = Context(Root(), {})
