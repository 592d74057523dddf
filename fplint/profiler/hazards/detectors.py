"""Everything that is watched for in a real run. A new detector is one observer of op events here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from fplint.domain.formats import Format
from fplint.domain.schemes import Scheme
from fplint.ops.events import OpEvent
from fplint.ops.sites import Site
from fplint.profiler.hazards.choices import Flips, ReferenceChoices
from fplint.profiler.hazards.integers import Casts, Integers
from fplint.profiler.hazards.ranges import Ranges, RangeWatch


@dataclass(frozen=True)
class ObservedRun:
    error: float
    schemes: Mapping[Site, set[Scheme]]  # in which each line's matmuls ran
    ranges: Ranges
    flips: Mapping[tuple[Site, str], tuple[int, int]]
    casts: Mapping[tuple[Site, Format], Integers]
    failure: str | None
    failure_site: Site | None


class Detectors:
    def __init__(
        self, choices: ReferenceChoices, inputs: list[Tensor], stored: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        self._schemes: dict[Site, set[Scheme]] = {}
        self._ranges, self._flips, self._casts = RangeWatch(inputs, stored), Flips(choices), Casts()

    def __call__(self, event: OpEvent) -> None:
        if event.scheme:
            self._schemes.setdefault(event.site, set()).add(event.scheme)
        for observer in (self._ranges, self._flips, self._casts):
            observer(event)

    def found(self, error: float, failure: str | None = None, site: Site | None = None) -> ObservedRun:
        return ObservedRun(
            error, self._schemes, self._ranges.found, self._flips.counts, self._casts.found, failure, site
        )
