"""Estimated time and memory on a GPU, from the ops of a real run.

Each op takes the larger of its FLOPs over the peak rate and its bytes over the bandwidth. The batch is taken to be
large, since the sample is small only to keep FP64 cheap: so weights, and whatever else does not grow with the batch,
cost no bandwidth, and a kernel launch costs nothing.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from weakref import WeakSet, finalize

import torch
from torch import Tensor, nn

from fplint.domain.gpus import Gpu
from fplint.domain.schemes import (
    IN_FP32,
    Scheme,
)
from fplint.ops.events import OpEvent
from fplint.ops.sites import Site
from fplint.ops.table import is_draw
from fplint.profiler.capture.graph import Trace, info

# These allocate or relabel, and move nothing.
_FREE = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "unsafe_split", "lift_fresh"})


@dataclass
class MatmulWork:
    """Counts the work in one line's matmuls."""

    scheme: Scheme
    flops: int = 0
    taken: int = 0  # elements of activations
    given: int = 0

    def seconds(self, gpu: Gpu, scheme: Scheme) -> float:
        operand, stored = scheme.activation.format.bytes, scheme.result.bytes
        moved = self.taken * operand + self.given * stored
        if scheme.activation.is_scaled:
            moved += self.taken * (2 * stored + operand)  # finding the scale, then quantising
        rate = gpu.tflops.get(scheme.multiplier.name, gpu.tflops[IN_FP32.name])
        return max(self.flops / (rate * 1e12), moved / (gpu.gigabytes_per_second * 1e9))

    def seconds_overridden(self, gpu: Gpu, scheme: Scheme) -> float:
        """Add the casts that an override needs: in and out again if narrower, and out at the next layer if wider."""
        stored, own = scheme.result.bytes, self.scheme.result.bytes
        casts = 0 if stored == own else (self.taken + self.given) * (stored + own)
        return self.seconds(gpu, scheme) + casts / (gpu.gigabytes_per_second * 1e9)


@dataclass
class Work:
    matmuls: dict[Site, MatmulWork] = field(default_factory=dict)
    other_bytes: int = 0
    weight_bytes: int = 0
    activation_bytes: int = 0  # at their peak

    def seconds(self, gpu: Gpu) -> float:
        others = self.other_bytes / (gpu.gigabytes_per_second * 1e9)
        return others + sum(each.seconds(gpu, each.scheme) for each in self.matmuls.values())


def flops_by_site(trace: Trace) -> Mapping[Site, int]:
    total: Counter[Site] = Counter()
    for node in trace.matmuls:
        total[info(node).site] += info(node).flops
    return total


class Meter:
    """Observes a real run."""

    def __init__(self, model: nn.Module, inputs: Iterable[Tensor], flops: Mapping[Site, int]) -> None:
        weights = [*model.parameters(), *model.buffers()]
        self.work = Work(weight_bytes=sum(weight.numel() * weight.element_size() for weight in weights))
        self._flops = flops
        self._gradient_shapes = {tuple(sorted(weight.shape)) for weight in model.parameters()}
        self._activations = WeakSet(tensor.untyped_storage() for tensor in inputs if tensor.layout == torch.strided)
        self._all_count = not self._activations  # a model without tensor inputs
        self._live = 0

    def __call__(self, event: OpEvent) -> None:
        site = event.site
        taken = [tensor for tensor in event.operands if tensor.untyped_storage() in self._activations]
        counts = bool(taken) or self._all_count or is_draw(event.op)
        given = [
            tensor
            for tensor in (event.results if counts else ())
            if not (site.backward and tuple(sorted(tensor.shape)) in self._gradient_shapes)
        ]
        for tensor in given:
            if (storage := tensor.untyped_storage()) not in self._activations:
                self._activations.add(storage)
                self._grow(storage.nbytes())
                finalize(storage, self._grow, -storage.nbytes())
        if event.scheme and site in self._flops:
            known = self.work.matmuls.setdefault(site, MatmulWork(event.scheme))
            # A line with matmuls of several formats is given its narrowest.
            known.scheme = min(
                known.scheme, event.scheme, key=lambda scheme: (scheme.coarsest.bytes, scheme.coarsest.fraction_bits)
            )
            known.flops = self._flops[site] if counts else known.flops
            known.taken += sum(map(_elements, taken))
            known.given += sum(map(_elements, given))
        elif event.name not in _FREE:
            self.work.other_bytes += sum(_elements(tensor) * tensor.element_size() for tensor in (*taken, *given))

    def _grow(self, size: int) -> None:
        self._live += size
        self.work.activation_bytes = max(self.work.activation_bytes, self._live)


def _elements(tensor: Tensor) -> int:
    """Count the elements that are read. A broadcast view is read once."""
    return min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
