"""Measure how far each line's fp16 results are from overflowing, and how fast that distance shrinks."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fplint.domain import hazards as kinds
from fplint.domain.formats import FP16
from fplint.ops.calls import is_in_place
from fplint.ops.sites import Site
from fplint.ops.table import MASK_VALUE
from fplint.profiler.hazards.seen import number
from fplint.watcher.models import is_plain
from fplint.watcher.observers.base import Observation, TorchCall

_TREND = 4  # inspections
_NEAR = 32.0  # headroom, under which a trend counts
_STEADY = 0.9  # correlation with the step
_HORIZON = 500  # steps, or as many as have been made
_JUMP = 4.0  # growth between two inspections, over which a large negative value is taken for a mask
_CONSTANT = 0.99 * FP16.max  # such as `finfo.max`

Key = tuple[Site, str]


class Headroom:
    def __init__(self) -> None:
        self.least: float | None = None  # at the last inspection
        self._history: dict[Key, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=_TREND))
        # Peaks stay on the device until the inspection ends. Each comes with the indices of its operands' peaks.
        self._seen: list[tuple[Key, tuple[Tensor, Tensor], list[int]]] = []
        self._places: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()

    def after(self, call: TorchCall) -> None:
        result = call.result[0] if isinstance(call.result, tuple) and call.result else call.result
        if not is_plain(result) or result.dtype != torch.float16 or not result.numel() or "empty" in call.name:
            return
        storage, operands = result.untyped_storage(), [each.untyped_storage() for each in call.operands]
        if storage in operands and not is_in_place(call.name):
            return
        sources = [self._places[each] for each in operands if each in self._places]
        self._places[storage] = len(self._seen)
        name = "cube" if call.name.strip("_") == "pow" and _is_three(call.args[1:]) else call.name.strip("_")
        self._seen.append(((call.site, name), tuple(result.detach().aminmax()), sources))

    def end_inspection(self, step: int) -> Iterator[Observation]:
        peaks = self._peaks()
        self.least = FP16.max / max(peaks.values()) if peaks else None
        for key, size in peaks.items():
            self._history[key].append((step, size))
        if peaks and self.least and self.least < _NEAR:
            site, name = key = max(peaks, key=peaks.__getitem__)
            runs_out = _runs_out(self._history[key])
            is_low = self.least < kinds.REQUIRED_HEADROOM and len({size for _, size in self._history[key]}) > 1
            if is_low or runs_out:
                message = (
                    f"`{name}` reaches {number(peaks[key])} in fp16, {self.least:.1f} times under its limit of 65,504"
                )
                trend = f"; at this rate it overflows near step {runs_out:,}" if runs_out else ""
                yield Observation(kinds.LOW_HEADROOM, site, self.least, message + trend, runs_out)

    def _peaks(self) -> dict[Key, float]:
        """Return the largest result of each op that makes larger values than it is given."""
        seen, self._seen = self._seen, []
        self._places.clear()
        if not seen:
            return {}
        bounds = [each for _, pair, _ in seen for each in pair]
        ranges = torch.stack([each.to(bounds[0].device) for each in bounds]).view(-1, 2).tolist()
        peaks: dict[Key, float] = {}
        sizes: list[float] = []
        for (key, _, sources), (low, high) in zip(seen, ranges, strict=True):
            # Activations reach such a size gradually, while a mask has it from the start.
            before = self._history[key][-1][1] if key in self._history else 0.0
            is_mask = low <= MASK_VALUE and -low > _JUMP * before
            sizes.append(max(high, 0.0 if is_mask else -low))
            # The cube in a GELU may overflow, since its tanh is then 1 anyway.
            if key[1] != "cube" and max((sizes[place] for place in sources), default=0.0) < sizes[-1] < _CONSTANT:
                peaks[key] = max(peaks.get(key, 0.0), sizes[-1])
        return peaks


def _is_three(exponent: tuple[object, ...]) -> bool:
    return any(isinstance(each, int | float) and each == 3 for each in exponent)


def _runs_out(history: deque[tuple[int, float]]) -> int | None:
    """Return the step at which a steady growth reaches the limit, if that is soon."""
    steps, sizes = [step for step, _ in history], [size for _, size in history]
    if len(history) < _TREND or len(set(sizes)) == 1:
        return None
    # Growth may be linear or exponential.
    scales: tuple[Callable[[float], float], ...] = float, math.log
    scale = max(scales, key=lambda scale: statistics.correlation(steps, list(map(scale, sizes))))
    values = list(map(scale, sizes))
    if statistics.correlation(steps, values) < _STEADY:
        return None
    latest = (values[-1] - values[-2]) / (steps[-1] - steps[-2])
    left = (scale(FP16.max) - values[-1]) / max(statistics.linear_regression(steps, values).slope, latest)
    return steps[-1] + math.ceil(left) if left <= max(_HORIZON, steps[-1]) else None
