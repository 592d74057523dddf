"""Find the optimizer that a script trains each model with, and the peak of its learning rate."""

import copy
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from torch import nn
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fplint.ops.patches import Patches
from fplint.targets.script.constructors import after_init
from fplint.targets.training import optimizer_factory, weight_names, weights_of

_LONGEST_WARM_UP = 50_000
_STEPS_PAST_PEAK = 100


@dataclass(frozen=True)
class RebuiltOptimizer:
    factory: Callable[[nn.Module], Optimizer] | None = None
    peak_lr: float | None = None
    assumptions: tuple[str, ...] = ()


class Optimizers:
    """Records the optimizers and schedulers that the script builds."""

    def __init__(self, patches: Patches) -> None:
        self._first_rates: dict[Optimizer, list[float]] = {}
        self._schedulers: list[tuple[Any, list[float]]] = []  # with the rates at their start
        self._stepped: set[Optimizer] = set()
        patches.callback(register_optimizer_step_pre_hook(lambda stepped, *_: self._stepped.add(stepped)).remove)
        after_init(patches, Optimizer, lambda made: self._first_rates.update({made: _rates(made)}))
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler):
            after_init(patches, kind, lambda made: self._schedulers.append((made, _rates(made.optimizer))))

    def matrices(self) -> list[set[int]]:
        """Return, for each optimizer, the ids of the weight matrices that it trains."""
        return [
            {id(weight) for weight in weights_of(optimizer) if isinstance(weight, nn.Parameter) and weight.dim() > 1}
            for optimizer in self._first_rates
        ]

    def of(self, model: nn.Module) -> RebuiltOptimizer:
        """Return the optimizer that holds most of the model's weights, preferring those that have stepped."""
        names = weight_names(model)
        sizes = {found: sum(w.numel() for w in weights_of(found) if id(w) in names) for found in self._first_rates}
        sizes = {found: size for found, size in sizes.items() if size and found in self._stepped} or sizes
        if not any(sizes.values()):
            return RebuiltOptimizer()
        optimizer = max(reversed(sizes), key=sizes.__getitem__)
        rates, is_scheduled = self._peak_rates(optimizer)
        factory, kind = optimizer_factory(optimizer, names, rates), type(optimizer)
        try:
            twin = factory(model)
        except Exception as error:
            return RebuiltOptimizer(
                assumptions=(f"The script's {kind.__name__} could not be built a second time ({error}).",)
            )
        is_split = any(size and size != sizes[optimizer] for size in sizes.values())
        note = f"The script has several optimizers for this model. Only its {kind.__name__} is followed."
        return RebuiltOptimizer(factory, max(_rates(twin)) if is_scheduled else None, (note,) if is_split else ())

    def _peak_rates(self, optimizer: Optimizer) -> tuple[list[float], bool]:
        """Return each group's highest rate, and whether the rates follow a schedule."""
        now = _rates(optimizer)
        schedulers = [found for found in self._schedulers if found[0].optimizer is optimizer]
        if schedulers:  # One that chains others is built after them.
            return _highest_rates(*schedulers[-1]), True
        first = (self._first_rates[optimizer] + now[len(self._first_rates[optimizer]) :])[: len(now)]
        return list(map(max, first, now)), first != now


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _highest_rates(scheduler: Any, start: list[float]) -> list[float]:
    """Return each group's peak rate, by stepping a copy of the schedule through its warm-up."""
    optimizer = scheduler.optimizer
    peaks, past = list(map(max, _rates(optimizer), chain(start, repeat(0)))), 0
    # A schedule that has ended raises, and so does one that wants a metric.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        twin = copy.deepcopy(scheduler, {id(shared): shared for shared in (optimizer.state, *weights_of(optimizer))})
        for _ in range(_LONGEST_WARM_UP):
            twin.step()
            rates = _rates(twin.optimizer)
            peaks = list(map(max, peaks, rates))
            past = past + 1 if max(rates) < max(peaks) else 0
            if past > _STEPS_PAST_PEAK:
                break
    return peaks
