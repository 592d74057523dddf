"""Everything that is watched for in a real run. A new detector is one observer of op events here."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from fplint.domain.formats import Format
from fplint.domain.schemes import Scheme
from fplint.ops.events import OpEvent
from fplint.ops.sites import Site
from fplint.profiler.hazards.choices import FlipCount, Flips, ReferenceChoices
from fplint.profiler.hazards.differences import Differences
from fplint.profiler.hazards.integers import Casts, Integers
from fplint.profiler.hazards.ranges import Extreme, Ranges, RangeWatch
from fplint.profiler.hazards.seen import Seen


@dataclass(frozen=True)
class ObservedRun:
    error: float
    schemes: Mapping[Site, set[Scheme]]  # in which each line's matmuls ran
    ranges: Ranges
    flips: Mapping[tuple[Site, str], FlipCount]
    casts: Mapping[tuple[Site, Format], Integers]
    narrow_sums: Mapping[Site, Format]
    near_poles: Mapping[tuple[Site, str], Format]
    failure: str | None
    failure_site: Site | None
    has_other_shape: bool = False  # as where a threshold selects rows, so there is no error to measure
    damage: tuple[Seen, ...] = ()  # what refuses the run, whatever its error
    harmless: tuple[Extreme, ...] = ()  # values that are too large for fp16, and were shown to change nothing

    @classmethod
    def failed(cls, failure: str) -> "ObservedRun":
        return cls(math.inf, {}, Ranges(), {}, {}, {}, {}, failure, None)


class Detectors:
    def __init__(
        self, choices: ReferenceChoices, inputs: list[Tensor], stored: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        self._schemes: dict[Site, set[Scheme]] = {}
        self._differences = Differences()
        self._ranges, self._flips, self._casts = RangeWatch(inputs, stored), Flips(choices), Casts()

    def __call__(self, event: OpEvent) -> None:
        if event.scheme:
            self._schemes.setdefault(event.site, set()).add(event.scheme)
        for observer in (self._ranges, self._flips, self._casts, self._differences):
            observer(event)

    def found(self, error: float, failure: str | None = None, site: Site | None = None) -> ObservedRun:
        found = (self._schemes, self._ranges.found, self._flips.counts, self._casts.found)
        return ObservedRun(error, *found, self._differences.narrow, self._differences.near_poles, failure, site)
