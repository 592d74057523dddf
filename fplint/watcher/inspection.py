"""Pass each torch call of a few steps to the observers, and choose which steps those are."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fplint.domain.hazards import LOW_HEADROOM
from fplint.domain.watching import Sample
from fplint.ops.calls import function_name
from fplint.ops.containers import map_tensors, tensors_in
from fplint.ops.sites import Locator, Site, calling_line
from fplint.ops.wrappers import unwrap
from fplint.runtime.emulate.halves import HALVES
from fplint.watcher.isolation import isolated
from fplint.watcher.models import Models, is_plain
from fplint.watcher.observers.base import Observation, TorchCall
from fplint.watcher.observers.floors import Floors
from fplint.watcher.observers.headroom import Headroom
from fplint.watcher.observers.underflow import Underflow
from fplint.watcher.observers.updates import Updates

_MOST_CALLS = 50_000  # in one inspection, which may take in a whole evaluation
_TO_CONFIRM, _WHILE_FALLING, _USUAL, _IN_FP32, _RAREST = 4, 8, 32, 128, 256  # steps between inspections
_LOW = 64.0  # headroom, under which inspections come often while it falls


class Inspector:
    def __init__(self, models: Models) -> None:
        self.next_step = 0
        self.updates = Updates()
        self._models, self._calls, self._has_16_bits = models, 0, False
        self._headroom, self._underflow, self._floors = Headroom(), Underflow(), Floors()
        self._suspects: set[tuple[str, Site]] = set()
        self._known: set[tuple[str, Site]] = set()

    @property
    def has_room(self) -> bool:
        return self._calls < _MOST_CALLS

    def around(self, call: TorchCall, *, is_forward: bool) -> Generator[None, None, None]:
        self._calls += 1
        yield from self.updates.around(call)
        self._has_16_bits = self._has_16_bits or getattr(call.result, "dtype", None) in HALVES
        if is_forward and self._has_16_bits:
            self._headroom.after(call)
            self._underflow.after(call)
            self._floors.after(call)

    def after_compiled(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        """Inspect the outputs of a model that may be compiled, and so hides its calls. In fp16, rerun it uncompiled."""
        site, outputs = Site("", *calling_line()), [each for each in tensors_in(result) if is_plain(each)]
        self.updates.made(outputs)
        self._underflow.follow(outputs, site)
        for output in (each for each in outputs if each.dtype in HALVES):
            self._has_16_bits = True
            self._floors.made(output, site)
        devices = filter(torch.is_autocast_enabled, {each.device.type for each in outputs})
        autocast = map(torch.get_autocast_dtype, devices)
        if torch.float16 in (*autocast, *(weight.dtype for weight in module.parameters())):
            self._has_16_bits = True
            models = self._models.of([unwrap(module)])
            with suppress(Exception), isolated(models), torch.no_grad():  # it may need more memory, or other ranks
                args, kwargs = map_tensors(torch.clone, (args, kwargs))
                with _HeadroomMode(self._headroom, Locator(models[0])):
                    unwrap(module)(*args, **kwargs)

    def end(self, step: int, loss_scale: float | None, *, is_steady: bool) -> tuple[Sample, list[Observation]]:
        before, names = self._headroom.least, self._models.names() if self._has_16_bits else {}
        weights = {
            names.get(each.untyped_storage(), "")
            for each in self._models.weights()
            if is_plain(each) and each.requires_grad
        }
        found = [
            *self._headroom.end_inspection(step),
            *self._underflow.end_inspection(loss_scale),
            *self._floors.end_inspection(),
            *self.updates.end_inspection(names, weights, is_steady=is_steady),
        ]
        confirmed = list(self._confirmed(found))
        least = self._headroom.least
        is_falling = least is not None and least < _LOW and least < 0.95 * (before or _LOW)
        self.next_step, self._calls = step + self._gap_after(step, is_falling=is_falling), 0
        return Sample(step, least, loss_scale, self.updates.lost), confirmed

    def _gap_after(self, step: int, *, is_falling: bool) -> int:
        if self._suspects:
            return _TO_CONFIRM
        gap = min(max(_USUAL if self._has_16_bits else _IN_FP32, step // 50), _RAREST)
        # Early inspections come sooner, and the second takes in what happens between two steps.
        if self._has_16_bits or not step:
            gap = min(gap, max(3 * step, 4))
        return min(gap, _WHILE_FALLING) if is_falling else gap

    def _confirmed(self, found: Iterable[Observation]) -> Iterator[Observation]:
        """Yield what two inspections in a row have seen. Headroom has its own trend."""
        earlier, self._suspects = self._suspects, set()
        for each in found:
            key = each.kind.code, each.site.source_line
            if key in earlier or each.kind is LOW_HEADROOM:
                self._known.add(key)
                yield each
            elif key not in self._known:
                self._suspects.add(key)


class _HeadroomMode(TorchFunctionMode):
    def __init__(self, headroom: Headroom, locator: Locator) -> None:
        super().__init__()
        self._headroom, self._locator = headroom, locator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._headroom.after(TorchCall(func, function_name(func), args, kwargs or {}, self._locator.layer, result))
        return result
