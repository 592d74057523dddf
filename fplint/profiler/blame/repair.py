"""Searching for the smallest region that brings a run within budget. Only a rerun proves one."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from fplint.profiler.blame.regions import Part

Parts = tuple[Part, ...]


class Rerun(Protocol):
    @property
    def error(self) -> float: ...

    def holds(self, budget: float, /) -> bool: ...


Result = TypeVar("Result", bound=Rerun)


@dataclass
class RepairSearch(Generic[Result]):
    rerun: Callable[[Parts], Result]
    budget: float
    reruns: int  # that may still be made
    tried: dict[Parts, Result] = field(default_factory=dict)

    def smallest(self, parts: Parts, needed: Parts) -> Parts | None:
        """Return the fewest of the ranked parts that were found to be enough."""
        too_few, count = 0, len(parts) if self.reruns == 1 else 1
        while parts and not self._holds(parts[:count]):
            if count == len(parts) or self.reruns <= 0:
                return None
            too_few, count = count, len(parts) if self.reruns == 1 else min(2 * count, len(parts))
        while count - too_few > 1 and self.reruns > 0:
            middle = (too_few + count) // 2
            too_few, count = (too_few, middle) if self._holds(parts[:middle]) else (middle, count)
        best = parts[:count]
        for part in reversed(best[:-1]):
            fewer = tuple(each for each in best if each != part)
            if self.reruns > 0 and part not in needed and self._holds(fewer):
                best = fewer
        return best or None

    def closest(self) -> Parts | None:
        """Return the smallest region that was tried and is nearly as good as the best."""
        least = min((each.error for each in self.tried.values()), default=math.inf)
        near = [parts for parts, each in self.tried.items() if each.error <= 1.25 * least < math.inf]
        return min(near, key=len, default=None)

    def _holds(self, parts: Parts) -> bool:
        if all(part.tensors for part in parts):  # no line would read them
            return False
        if parts not in self.tried:
            self.reruns -= 1
            self.tried[parts] = self.rerun(parts)
        return self.tried[parts].holds(self.budget)
