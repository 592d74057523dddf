"""Give a script's model calls a cheap stand-in for their output, where the whole batch is too much for a CPU."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fplint.ops.containers import map_tensors, tensors_in
from fplint.profiler.subject import Batch, call_forward
from fplint.targets.process.cuda import has_cuda
from fplint.targets.signatures import accepts
from fplint.targets.sizing.cuts import Cut, cuts_along, is_sequence_first, lead
from fplint.targets.sizing.dry_run import CHEAP, Cost, dry_run

_AFFORDABLE = Cost(50e9, 3e9)
_REAL = CHEAP * 0.25  # how much of a dry run is really computed
_SLOW_SECONDS = 5  # spent on one model's calls, after which an evaluation gets its last output again
_MOST_FILLED_BYTES = 2**28
_TINY_GRADIENT = 1e-20  # moves no weight, and still shows whether the script has zeroed its gradients


@dataclass(frozen=True)
class _Shortcut:
    cut: Cut
    samples: int
    shapes: list[torch.Size]  # of the outputs for the whole batch


class Shortcuts:
    """Answers one model's calls from a few samples, or from its last output, where a whole batch would be slow."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._plans: dict[str, _Shortcut | None] = {}
        self._last: tuple[str, Any] = ("", None)
        self._seconds = 0.0

    def answer(self, run: Callable[..., Any], batch: Batch, *, may_repeat: bool) -> Any:
        """Return the call's output. With `may_repeat`, no other model will be given it, so an earlier one will do."""
        if has_cuda():
            return run(*batch.args, **batch.kwargs)
        key = repr([tensor.shape for tensor in batch.tensors()])
        if key not in self._plans and (len(self._plans) < 3 or any(self._plans.values())):
            self._plans[key] = self._plan(batch)
        plan = self._plans.get(key)
        is_slow = plan is not None or (self._seconds > _SLOW_SECONDS and not torch.is_grad_enabled())
        if may_repeat and is_slow and self._last[0] == key:
            return self._attached(self._last[1], batch)
        start = time.process_time()
        self._last = ("", None)
        output = self._from_few_samples(run, batch, plan) if plan else run(*batch.args, **batch.kwargs)
        self._seconds += time.process_time() - start
        if plan or not torch.is_grad_enabled():
            self._last = (key, output)
        return self._attached(output, batch) if plan else output

    def _plan(self, batch: Batch) -> _Shortcut | None:
        with suppress(Exception), torch.no_grad():  # The real call will show what is wrong, if anything is.
            train = self._model.training
            whole = dry_run(self._model, call_forward, batch, train=train, real_up_to=_REAL)
            share = whole.cost.share_of(_AFFORDABLE)
            if share <= 1:
                return None
            dims = (1, 0) if is_sequence_first(self._model) and 2 <= lead(batch).dim() <= 3 else (0,)
            for cut in (cut for dim in dims for cut in cuts_along(batch, dim)):
                samples = max(2, int(cut.samples(batch) / share))
                if samples >= cut.samples(batch):
                    continue
                if accepts(self._model, call_forward, cut.keep(batch, slice(samples)), train=train, real_up_to=_REAL):
                    return _Shortcut(cut, samples, [tensor.shape for tensor in tensors_in(whole.output)])
        return None

    def _from_few_samples(self, run: Callable[..., Any], batch: Batch, plan: _Shortcut) -> Any:
        few, shapes = plan.cut.keep(batch, slice(plan.samples)), iter(plan.shapes)
        with torch.no_grad():
            return map_tensors(lambda tensor: _grown(tensor, next(shapes)), run(*few.args, **few.kwargs))

    def _attached(self, output: Any, batch: Batch) -> Any:
        """Make the output seem to depend on the weights, so that the script's `backward()` and updates run."""
        sources = [tensor for tensor in (*self._model.parameters(), *batch.tensors()) if tensor.requires_grad]
        attach: Any = _Attach.apply
        return map_tensors(lambda out: attach([out], *sources) if out.is_floating_point() else out, output)


def _grown(part: Tensor, shape: torch.Size) -> Tensor:
    """Fill `shape` with repeats of the samples, and then with zeros, which take no memory until they are written."""
    dim = next((dim for dim, (have, want) in enumerate(zip(part.shape, shape, strict=True)) if have != want), None)
    if dim is None:
        return part
    whole = torch.from_numpy(np.zeros(shape.numel() * part.element_size(), np.uint8)).view(part.dtype).view(shape)
    for piece in whole.split(part.shape[dim], dim)[: _MOST_FILLED_BYTES // max(part.nbytes, 1) + 1]:
        piece.copy_(part[tuple(map(slice, piece.shape))])
    return whole


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxed: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.sources = [(source.shape, source.dtype) for source in sources]
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.full((), _TINY_GRADIENT, dtype=dtype).expand(shape) for shape, dtype in ctx.sources)
