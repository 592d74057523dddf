"""Correcting cheap emulation where real hardware does worse.

Rounding the operands and summing in FP32 misses the tensor cores' truncation, which builds up over long sums of one
sign. So a sample of each matmul's outputs is computed again with the exact model. What that adds to the error is
summed up as a shrinking of the result plus noise, and is put into whole tensors wherever it matters.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from fplint.domain.gpus import Gpu
from fplint.domain.schemes import (
    IN_FP32,
    IN_TF32,
    Scheme,
)
from fplint.numerics.dots import fp32_dot, tensor_core_dot
from fplint.numerics.magnitudes import norm
from fplint.numerics.rounding import round_to
from fplint.ops.sites import Site
from fplint.ops.table import MatmulOp
from fplint.profiler.capture.graph import info
from fplint.profiler.measure.local import Local, scale_of

SAMPLES = 32
_MOST_TERMS = 2**20  # in one matmul's sample
_FP8_PROMOTION = 128  # without fast accumulation, FP8 sums move to FP32 after this many terms
# The least factor that is corrected. FP32's order of summation is the library's choice, so it is given more room.
_LEAST_FACTOR, _LEAST_FP32_FACTOR = 1.25, 3.0


class Group(NamedTuple):
    """Names the matmuls that share a sample: one line's, with sums of one length."""

    site: Site
    terms: int


@dataclass(frozen=True)
class Correction:
    shrink: float
    noise: float  # relative to the result's root mean square
    factor: float  # by which the local error grows

    def excess(self, result: Tensor) -> Tensor:
        """Return what the hardware adds to the cheaply computed result."""
        values = result.detach().float().nan_to_num(0, 0, 0)
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)).to(values.device)
        return noise.mul_(self.noise * norm(values) / math.sqrt(max(1, values.numel()))).sub_(values, alpha=self.shrink)


Corrections = Mapping[tuple[Group, Scheme], Correction]


@dataclass
class _Sample:
    left: Tensor  # [samples, terms]
    right: Tensor
    scales: Mapping[Scheme, tuple[float, float]]
    node: fx.Node
    takes_tf32: bool


class Sampler:
    """Observes the reference."""

    def __init__(self, schemes: Sequence[Scheme], gpu: Gpu) -> None:
        self._schemes = [
            scheme
            for scheme in schemes
            if not scheme.is_low_bit and (scheme is IN_FP32 or scheme.multiplier.name in gpu.tensor_cores)
        ]
        self._gpu = gpu
        self._samples: dict[Group, _Sample] = {}
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, node: fx.Node, args: Sequence[Any], exact: Any) -> None:
        matmul = info(node).matmul
        if matmul is None or not (terms := matmul.terms(args)) or not exact.numel():
            return
        group = Group(info(node).site, terms)
        # A recurrent layer's first matmul is of zeros.
        if group in self._samples and self._samples[group].left.any() and self._samples[group].right.any():
            return
        left, right = (args[place] for place in matmul.operands(args))
        rows = self._rows(info(node).name, matmul, args, exact, max(4, min(SAMPLES, _MOST_TERMS // terms)))
        if rows:
            scales = {
                scheme: (scale_of(scheme.activation, left) or 1.0, scale_of(scheme.weight, right) or 1.0)
                for scheme in self._schemes
            }
            left, right = (side.float().cpu() for side in rows)
            self._samples[group] = _Sample(left, right, scales, node, matmul.takes_tf32(args, self._gpu))

    def _rows(
        self, name: str, matmul: MatmulOp, args: Sequence[Any], exact: Tensor, count: int
    ) -> tuple[Tensor, Tensor] | None:
        left, right = (args[place] for place in matmul.operands(args))
        at = [torch.randint(size, (count,), generator=self._generator) for size in exact.shape]
        if name in ("mm", "addmm"):
            return left[at[0]], right.T[at[1]]
        if name in ("bmm", "baddbmm"):
            return left[at[0], at[1]], right.mT[at[0], at[2]]
        if name == "convolution" and not args[6]:
            return _patches(args, at), right[at[1]].flatten(1)
        return None

    def concentration(self, group: Group) -> float:
        """Return how far single terms dominate the sums: the largest norm(a b) / sum(|a b|) in the sample."""
        if group not in self._samples:
            return 1.0
        terms = self._samples[group].left.double() * self._samples[group].right
        return float((terms.norm(dim=1) / terms.abs().sum(1)).nan_to_num(0).max()) or 1.0

    def corrections(self, measured: Mapping[fx.Node, Local]) -> Corrections:
        by_length: dict[int, list[Group]] = defaultdict(list)
        for group in self._samples:
            by_length[group.terms.bit_length()].append(group)  # the model takes its time by the term, not by the row
        found = {}
        for groups in by_length.values():
            samples = [self._samples[group] for group in groups]
            for scheme in self._schemes:
                for group, sample, (cheap, excess) in zip(groups, samples, self._model(samples, scheme), strict=True):
                    if scheme is IN_TF32 and not sample.takes_tf32:
                        continue
                    scale: Any = sample.node.kwargs.get("alpha", 1)
                    correction = _fit(cheap * scale, excess * scale, measured[sample.node], scheme)
                    if correction and correction.factor >= (_LEAST_FP32_FACTOR if scheme is IN_FP32 else _LEAST_FACTOR):
                        found[group, scheme] = correction
        return found

    def _model(self, samples: Sequence[_Sample], scheme: Scheme) -> list[tuple[Tensor, Tensor]]:
        """Return each sample's exact sums of rounded operands, and what the hardware adds, from one call for all."""
        scales, fmt = [sample.scales[scheme] for sample in samples], scheme.multiplier
        mode: Any = "truncate" if self._gpu.truncates(fmt) else "nearest"
        left = _stacked([sample.left / by[0] for sample, by in zip(samples, scales, strict=True)])
        right = _stacked([sample.right / by[1] for sample, by in zip(samples, scales, strict=True)])
        left, right = round_to(left, scheme.activation.format, mode), round_to(right, scheme.weight.format, mode)
        cheap = (left.double() * right).sum(1)
        if fmt.bytes == 1:
            left, right = (
                functional.pad(side, (0, -side.shape[1] % _FP8_PROMOTION)).unflatten(1, (-1, _FP8_PROMOTION))
                for side in (left, right)
            )
        real = fp32_dot(left, right) if scheme is IN_FP32 else tensor_core_dot(left, right, gpu=self._gpu, fmt=fmt)
        excess = real.double().view(len(cheap), -1).sum(1) - cheap
        sizes = [len(sample.left) for sample in samples]
        parts = zip(cheap.split(sizes), excess.split(sizes), scales, strict=True)
        return [(sums * math.prod(by), added * math.prod(by)) for sums, added, by in parts]


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    """Join rows of different lengths. Zeros at the end change no sum."""
    longest = max(each.shape[1] for each in parts)
    return torch.cat([functional.pad(each, (0, longest - each.shape[1])) for each in parts])


def _patches(args: Sequence[Any], at: Sequence[Tensor]) -> Tensor:
    """Return the input values under the kernel, for each sampled output of a convolution."""
    source, weight, _, stride, padding, dilation, _, _, groups = args
    axes = weight.dim() - 2
    spread = (-1, *[1] * (axes + 1))
    channels = torch.arange(weight.shape[1]).view(1, -1, *[1] * axes)
    index = [at[0].view(spread), (at[1] // (weight.shape[0] // groups) * weight.shape[1]).view(spread) + channels]
    inside = torch.tensor(True)
    for axis in range(axes):
        by, pad, gap = (values[axis % len(values)] for values in (stride, padding, dilation))
        taps = torch.arange(weight.shape[2 + axis]).view(-1, *[1] * (axes - 1 - axis))
        place = at[2 + axis].view(spread) * by - pad + taps * gap
        index.append(place.clamp(0, source.shape[2 + axis] - 1))
        inside = inside & (place == index[-1])
    patches: Tensor = source[tuple(index)] * inside.to(source.device)
    return patches.flatten(1)


def _fit(sums: Tensor, excess: Tensor, local: Local, scheme: Scheme) -> Correction | None:
    size, error = norm(sums), local.errors[scheme]
    if not (0 < size < math.inf and 0 < error < math.inf and local.norm):
        return None
    along = float(excess @ sums) / size
    # From the sample's norms to the whole result's, and then relative to it.
    scale = math.sqrt(local.size / len(sums)) / local.norm
    shrink, noise = -along * scale, math.sqrt(max(0.0, norm(excess) ** 2 - along**2)) * scale
    squared = error**2 - 2 * shrink * local.along[scheme] + (shrink**2 + noise**2) * local.norm**2
    return Correction(shrink, noise, math.sqrt(max(0.0, squared)) / error)
