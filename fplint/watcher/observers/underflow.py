"""Find gradients that fp16 flushes to zero, with hooks on the real backward pass that change nothing."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from fplint.domain import hazards as kinds
from fplint.domain.formats import FP16
from fplint.ops.containers import tensors_in
from fplint.ops.sites import Site
from fplint.watcher.models import is_plain
from fplint.watcher.observers.base import Observation, TorchCall

_FEW = 4  # times fp16's least number: gradients of that size have two bits left
_MULTIPLIES = ("linear", "conv", "addmm")


class Underflow:
    def __init__(self) -> None:
        self._seen: list[tuple[Site, Tensor]] = []  # each gradient's norm, nonzero elements and all elements

    def after(self, call: TorchCall) -> None:
        if call.name.startswith(_MULTIPLIES):
            self.follow(call.result, call.site)

    def follow(self, result: object, site: Site) -> None:
        for tensor in tensors_in(result):
            if is_plain(tensor) and tensor.dtype == torch.float16 and tensor.grad_fn:
                tensor.register_hook(partial(_measure, self._seen, site))

    def end_inspection(self, loss_scale: float | None) -> Iterator[Observation]:
        seen, self._seen = [(site, each.tolist()) for site, each in self._seen], []
        advice = "with no loss scaling" if loss_scale is None else f"at a loss scale of {loss_scale:,g}"
        for site, (size, count, total) in seen:
            if count and (typical := size / count**0.5) <= _FEW * FP16.min_subnormal:
                zeros = f"{1 - count / total:.0%} of them are 0, and the rest are about {typical:.0e}"
                yield Observation(
                    kinds.UNDERFLOW, site, typical, f"this line's gradients underflow in fp16 {advice}: {zeros}"
                )
                return
        if seen and not any(count for _, (_, count, _) in seen):
            yield Observation(
                kinds.UNDERFLOW, seen[0][0], 0.0, f"every fp16 gradient is 0 from this line back, {advice}"
            )


def _measure(seen: list[tuple[Site, Tensor]], site: Site, gradient: Tensor | None) -> None:
    if gradient is not None and is_plain(gradient):
        gradient = gradient.detach()
        size, count = torch.linalg.vector_norm(gradient, dtype=torch.float32), gradient.count_nonzero()
        seen.append((site, torch.stack([size, count, size.new_full((), gradient.numel())])))
