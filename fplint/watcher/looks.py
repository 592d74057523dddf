"""Looking at each call of a few steps, and choosing which steps those are."""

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
from fplint.watcher.aside import aside
from fplint.watcher.models import Models, is_plain
from fplint.watcher.observers.base import Observed, TorchCall
from fplint.watcher.observers.floors import Floors
from fplint.watcher.observers.headroom import Headroom
from fplint.watcher.observers.underflow import Underflow
from fplint.watcher.observers.updates import Updates

_MOST_CALLS = 50_000  # in one look, which may take in a whole evaluation
_AGAIN, _CLOSE, _USUAL, _IN_FP32, _RAREST = 4, 8, 32, 128, 256  # steps between looks
_LOW = 64.0  # headroom, under which looks come often while it falls


class Looks:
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

    def after_unseen(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        """Look at a call that could not be entered, since it may be compiled. In fp16 it is made again, uncompiled."""
        site, outputs = Site("", *calling_line()), [each for each in tensors_in(result) if is_plain(each)]
        self.updates.made(outputs)
        self._underflow.follow(outputs, site)
        for output in (each for each in outputs if each.dtype in HALVES):
            self._has_16_bits = True
            self._floors.made(output, site)
        autocast = (
            torch.get_autocast_dtype(each.device.type)
            for each in outputs
            if torch.is_autocast_enabled(each.device.type)
        )
        if torch.float16 in (*autocast, *(weight.dtype for weight in module.parameters())):
            self._has_16_bits = True
            models = self._models.of([unwrap(module)])
            with suppress(Exception), aside(models), torch.no_grad():  # it may need more memory, or other ranks
                args, kwargs = map_tensors(torch.clone, (args, kwargs))
                with _Uncompiled(self._headroom, Locator(models[0])):
                    unwrap(module)(*args, **kwargs)

    def end(self, step: int, loss_scale: float | None, *, is_steady: bool) -> tuple[Sample, list[Observed]]:
        before, names = self._headroom.least, self._models.names() if self._has_16_bits else {}
        weights = {
            names.get(each.untyped_storage(), "")
            for each in self._models.weights()
            if is_plain(each) and each.requires_grad
        }
        found = [
            *self._headroom.end_look(step),
            *self._underflow.end_look(loss_scale),
            *self._floors.end_look(),
            *self.updates.end_look(names, weights, is_steady=is_steady),
        ]
        confirmed = list(self._confirmed(found))
        least = self._headroom.least
        is_falling = least is not None and least < _LOW and least < 0.95 * (before or _LOW)
        usual = min(max(_USUAL if self._has_16_bits else _IN_FP32, step // 50), _RAREST)
        # Early looks come sooner, and the second takes in what happens between two steps.
        gap = min(usual, max(3 * step, 4)) if self._has_16_bits or not step else usual
        self.next_step, self._calls = step + (_AGAIN if self._suspects else min(gap, _CLOSE) if is_falling else gap), 0
        return Sample(step, least, loss_scale, self.updates.lost), confirmed

    def _confirmed(self, found: Iterable[Observed]) -> Iterator[Observed]:
        """Yield what two looks in a row have seen. Headroom has its own trend."""
        earlier, self._suspects = self._suspects, set()
        for each in found:
            key = each.kind.code, each.site.source_line
            if key in earlier or each.kind is LOW_HEADROOM:
                self._known.add(key)
                yield each
            elif key not in self._known:
                self._suspects.add(key)


class _Uncompiled(TorchFunctionMode):
    def __init__(self, headroom: Headroom, locator: Locator) -> None:
        super().__init__()
        self._headroom, self._locator = headroom, locator

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._headroom.after(TorchCall(func, function_name(func), args, kwargs or {}, self._locator.layer, result))
        return result
