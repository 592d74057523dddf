"""Estimated time and memory on a GPU, from the ops of a real run.

Each op takes the larger of its FLOPs over the peak rate and its bytes over the bandwidth, and a kernel launch costs
nothing. All is counted for the profiled batch, which bears its share of what does not grow with the batch, such as
reading the weights. Of a batch that is taken to be large, that share is 0.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from weakref import WeakSet, finalize

import torch
from torch import Tensor, nn

from fplint.domain.gpus import Gpu
from fplint.domain.schemes import IN_FP32, Operand, Scheme, scheme_of
from fplint.numerics.rounding import format_of
from fplint.ops.events import OpEvent
from fplint.ops.private import plain_parts
from fplint.ops.sites import Site
from fplint.ops.table import is_draw
from fplint.profiler.capture.graph import Trace, info
from fplint.runtime.apply import layers, modules_of

# These allocate or relabel, and move nothing.
_FREE = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "unsafe_split", "lift_fresh"})
# Bytes moved for each element of an operand of an FP8 matmul that is quantised by separate kernels: abs (2 + 2),
# amax (2), the cast to FP32 (2 + 4), the division (4 + 4) and the cast to FP8 (4 + 1).
_EAGER_QUANTISING = 25
_MEASURED_COLUMNS = 2**12  # a typical row, for the bytes that scales add to each weight


@dataclass
class MatmulWork:
    """Counts the work in one line's matmuls."""

    scheme: Scheme
    held: Scheme  # of the dtype that the layer has; the same, unless the scheme is low-bit
    flops: int = 0
    taken: int = 0  # elements of activations
    given: int = 0
    weights: float = 0  # this batch's share of the other elements that are read

    def seconds(self, gpu: Gpu, scheme: Scheme) -> float:
        plain = self.held if scheme.keeps_dtype else scheme
        stored, operand = plain.result.bytes, scheme.activation
        if scheme.is_low_bit:  # compiled: one pass quantises the input, and the matmul unpacks the weight itself
            size = operand.bytes(1, _MEASURED_COLUMNS) / _MEASURED_COLUMNS if operand.is_scaled else stored
            passes = 2 if operand.scaling == "nv" else 1  # its scale for the whole tensor is found first
            quantising = self.taken * (passes * stored + size) if operand.is_scaled else 0.0
            weight = scheme.weight.bytes(1, _MEASURED_COLUMNS) / _MEASURED_COLUMNS
        else:
            size, weight = operand.format.bytes, scheme.weight.format.bytes
            scaled = (
                count for count, each in zip((self.taken, self.weights), scheme.operands, strict=True) if each.is_scaled
            )
            quantising = _EAGER_QUANTISING * sum(scaled)
        moved = self.taken * size + self.weights * weight + self.given * stored
        rate = gpu.tflops.get((scheme if operand.is_scaled else plain).multiplier.name, gpu.tflops[IN_FP32.name])
        bandwidth = gpu.gigabytes_per_second * 1e9
        return max(self.flops / (rate * 1e12), moved / bandwidth) + quantising / bandwidth

    def seconds_overridden(self, gpu: Gpu, scheme: Scheme) -> float:
        """Add the casts that an override needs: in and out again if narrower, and out at the next layer if wider."""
        stored, own = scheme.result.bytes, self.scheme.result.bytes
        casts = 0 if stored == own or scheme.keeps_dtype else (self.taken + self.given) * (stored + own)
        return self.seconds(gpu, scheme) + casts / (gpu.gigabytes_per_second * 1e9)


@dataclass
class Work:
    matmuls: dict[Site, MatmulWork] = field(default_factory=dict)
    other_bytes: float = 0
    weight_bytes: int = 0  # with low-bit weights packed
    held_bytes: int = 0  # as they really are in this run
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
    """Observes a real run. `share` is the profiled batch's size over the size that is served."""

    def __init__(self, model: nn.Module, inputs: Iterable[Tensor], trace: Trace, share: float) -> None:
        self._low_bit = layers.low_bit_schemes(modules := modules_of(model))
        packed: dict[Tensor, Operand] = {
            modules[path].get_parameter("weight"): scheme.weight for path, scheme in self._low_bit.items()
        }
        weights = [*model.parameters(), *model.buffers()]
        self.work = Work(
            weight_bytes=sum(
                packed[each].bytes(*each.shape) if each in packed else held_bytes(each) for each in weights
            ),
            held_bytes=sum(map(held_bytes, weights)),
        )
        self._flops, self._share = flops_by_site(trace), share
        self._gradient_shapes = {tuple(sorted(weight.shape)) for weight in model.parameters()}
        self._activations = WeakSet(tensor.untyped_storage() for tensor in inputs if tensor.layout == torch.strided)
        self._counted = WeakSet(self._activations)
        self._all_count = not self._activations  # a model without tensor inputs
        self._live = 0
        for path, scheme in self._low_bit.items():
            self._add_low_bit(trace, path, scheme, modules[path].get_parameter("weight"))

    def _add_low_bit(self, trace: Trace, layer: str, scheme: Scheme, weight: Tensor) -> None:
        """Count the layer from the graph, since the ops that torchao runs here are not those of a GPU."""
        for node in trace.layers.get(layer, ()):
            site, given = info(node).site, prod(info(node).shape or ())
            known = self.work.matmuls.setdefault(site, MatmulWork(scheme, scheme_of(format_of(weight.dtype))))
            known.flops = self._flops[site]
            known.taken += given // weight.shape[0] * weight.shape[1]
            known.given += given
            known.weights += self._share * weight.numel()

    def __call__(self, event: OpEvent) -> None:
        site = event.site
        taken = [tensor for tensor in event.operands if tensor.untyped_storage() in self._activations]
        counts = bool(taken) or self._all_count or is_draw(event.op)
        given = [
            tensor
            for tensor in (event.results if counts else ())
            if not (site.backward and tuple(sorted(tensor.shape)) in self._gradient_shapes)
        ]
        self._activations.update(tensor.untyped_storage() for tensor in given)
        if site.layer in self._low_bit:
            return
        for tensor in (*taken, *given):
            if (storage := tensor.untyped_storage()) not in self._counted:
                self._counted.add(storage)
                self._grow(storage.nbytes())
                finalize(storage, self._grow, -storage.nbytes())
        growing = set(map(id, (*taken, *given)))
        fixed = [tensor for tensor in (*event.operands, *event.results) if id(tensor) not in growing]
        if event.scheme and site in self._flops:
            known = self.work.matmuls.setdefault(site, MatmulWork(event.scheme, event.scheme))
            # A line with matmuls of several formats is given its narrowest.
            known.scheme = known.held = min(
                known.scheme, event.scheme, key=lambda scheme: (scheme.coarsest.bytes, scheme.coarsest.fraction_bits)
            )
            known.flops = self._flops[site] if counts else known.flops
            known.taken += sum(map(_elements, taken))
            known.given += sum(map(_elements, given))
            known.weights += self._share * sum(map(_elements, fixed))
        elif event.name not in _FREE:
            # An op on activations may read only a little of a weight, as a lookup in an embedding does.
            self.work.other_bytes += _bytes((*taken, *given)) if counts else self._share * _bytes(fixed)

    def _grow(self, size: int) -> None:
        self._live += round(size / (self._share or 1))
        self.work.activation_bytes = max(self.work.activation_bytes, self._live)


def held_bytes(tensor: Tensor) -> int:
    """Return the memory that a tensor takes. One of torchao's is made of several."""
    return sum(part.numel() * part.element_size() for part in plain_parts(tensor))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(_elements(tensor) * tensor.element_size() for tensor in tensors)


def _elements(tensor: Tensor) -> int:
    """Count the elements that are read. A broadcast view is read once."""
    return min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())
