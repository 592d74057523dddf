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

from fplint.domain.formats import BF16, E4M3, FP32, Format
from fplint.domain.gpus import Gpu
from fplint.profiler.graph import Trace, info
from fplint.profiler.sites import Site
from fplint.profiler.watch import Event

# These allocate or relabel, and move nothing.
_FREE = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "unsafe_split", "lift_fresh"})


@dataclass
class Multiplying:
    """The products of one line."""

    format: Format
    flops: int = 0
    taken: int = 0  # elements of activations
    given: int = 0

    def seconds(self, gpu: Gpu, fmt: Format) -> float:
        moved = self.taken * fmt.bytes + self.given * (BF16 if fmt is E4M3 else fmt).bytes
        if fmt is E4M3:
            moved += self.taken * (2 * BF16.bytes + E4M3.bytes)  # finding the scale, then quantising
        rate = gpu.tflops.get(fmt.name, gpu.tflops[FP32.name])
        return max(self.flops / (rate * 1e12), moved / (gpu.gigabytes_per_second * 1e9))

    def seconds_overridden(self, gpu: Gpu, fmt: Format) -> float:
        """With the casts that an override adds: in and out again if narrower, and out at the next layer if wider."""
        stored = BF16 if fmt is E4M3 else fmt
        casts = (self.taken + self.given) * (stored.bytes + self.format.bytes) * (stored.bytes != self.format.bytes)
        return self.seconds(gpu, fmt) + casts / (gpu.gigabytes_per_second * 1e9)


@dataclass
class Work:
    products: dict[Site, Multiplying] = field(default_factory=dict)
    other_bytes: int = 0
    weight_bytes: int = 0
    activation_bytes: int = 0  # at their peak

    def seconds(self, gpu: Gpu) -> float:
        others = self.other_bytes / (gpu.gigabytes_per_second * 1e9)
        return others + sum(each.seconds(gpu, each.format) for each in self.products.values())


def flops_by_site(trace: Trace) -> Mapping[Site, int]:
    total: Counter[Site] = Counter()
    for node in trace.products:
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

    def __call__(self, event: Event) -> None:
        site = event.call.site
        taken = [tensor for tensor in event.operands if tensor.untyped_storage() in self._activations]
        counts = bool(taken) or self._all_count or torch.Tag.nondeterministic_seeded in event.op.tags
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
        if event.format and site in self._flops:
            known = self.work.products.setdefault(site, Multiplying(event.format))
            # A line with products of several formats is given its narrowest.
            known.format = min(known.format, event.format, key=lambda fmt: (fmt.bytes, fmt.fraction_bits))
            known.flops = self._flops[site] if counts else known.flops
            known.taken += sum(map(_elements, taken))
            known.given += sum(map(_elements, given))
        elif event.call.name not in _FREE:
            self.work.other_bytes += sum(_elements(tensor) * tensor.element_size() for tensor in (*taken, *given))

    def _grow(self, size: int) -> None:
        self._live += size
        self.work.activation_bytes = max(self.work.activation_bytes, self._live)


def _elements(tensor: Tensor) -> int:
    """A broadcast view is read once."""
    return min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
