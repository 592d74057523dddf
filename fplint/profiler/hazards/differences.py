"""Sums and differences of 16-bit terms in a real run, and logarithms of those that have next to no digits left."""

from dataclasses import dataclass, field
from weakref import WeakSet

import torch

from fplint.domain.formats import Format
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.numerics.rounding import format_of
from fplint.ops.events import OpEvent
from fplint.ops.sites import Site
from fplint.profiler.hazards.values import SUMS
from fplint.runtime.emulate.halves import HALVES

_LOGS = ("log", "log2", "log10")


@dataclass
class Differences:
    """Observes a real run."""

    narrow: dict[Site, Format] = field(default_factory=dict)  # the sums that have a 16-bit term
    # Logarithms of a difference that is a few roundings from 0, as `1 - p` is for a confident `p`.
    near_poles: dict[tuple[Site, str], Format] = field(default_factory=dict)
    _latest: OpEvent | None = None
    _widened: WeakSet[torch.UntypedStorage] = field(default_factory=WeakSet)  # its result, and casts of that

    def __call__(self, event: OpEvent) -> None:
        if event.site.backward or not event.operands:
            return
        is_of_latest = event.operands[0].untyped_storage() in self._widened
        if event.name in SUMS and (terms := [each for each in event.operands if each.dtype in HALVES]):
            self.narrow[event.site] = format_of(terms[0].dtype)
            self._latest, self._widened = event, WeakSet([event.result.untyped_storage()])
        elif event.name == "_to_copy" and is_of_latest:
            self._widened.add(event.result.untyped_storage())
        elif event.name in _LOGS and is_of_latest and self._latest:
            fmt = self.narrow[self._latest.site]
            size = next(each for each in self._latest.operands if each.dtype in HALVES).abs().float()
            if ((event.args[0] > 0) & (event.args[0] < REQUIRED_HEADROOM * fmt.roundoff * size)).any():
                self.near_poles[event.site, event.name] = fmt
