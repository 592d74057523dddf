"""Say what the difference between two FP64 tensors looks like."""

import math
from collections.abc import Iterator
from itertools import accumulate, permutations
from operator import mul

import torch
from torch import Tensor

from fplint.compare.distance import ratio
from fplint.domain.wording import some
from fplint.numerics.magnitudes import norm
from fplint.ops.table import MASK_VALUE

_SAMPLE = 256
_EXACT = 1e-11
_FITS = 1e-3  # of the difference: what a pattern may leave unexplained


def as_fp64(x: Tensor) -> Tensor:
    """Return the values in FP64, with a complex number as two."""
    x = x.detach()
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double()


def unmasked(x: Tensor) -> Tensor:
    """Return the values with zeros for masks, which one side writes as -inf and another as -1e9."""
    if x.numel() and x.min() > MASK_VALUE / 2 and x.max() < math.inf:
        return x
    return x.where((x > MASK_VALUE / 2) & x.isfinite(), 0)


def distance(a: Tensor, b: Tensor) -> float:
    return ratio(norm(a - b), norm(a))


def sample(x: Tensor) -> Tensor:
    return unmasked(x.take(torch.arange(0, x.numel(), (x.numel() // _SAMPLE) | 1, device=x.device)))


def laid_out_like(a: Tensor, b: Tensor) -> Tensor:
    """Return `b` in the shape of `a`, with its axes in the order that brings it closest."""
    wanted = sample(a)
    return min(_layouts(a.squeeze(), b.squeeze()), key=lambda each: norm(sample(each) - wanted)).reshape(a.shape)


def _layouts(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """Yield views of `b` that list its elements as `a` may. Either side may have merged neighbouring axes."""

    def merges(fewer: Tensor, more: Tensor) -> bool:
        return {*accumulate(fewer.shape, mul)} <= {*accumulate(more.shape, mul)}

    yield b
    if a.dim() <= b.dim() <= 5:
        yield from (view for view in map(b.permute, permutations(range(b.dim()))) if merges(a, view))
    elif b.dim() < a.dim() <= 5:
        for order in permutations(range(a.dim())):
            if merges(b, a.permute(order)):
                yield b.reshape(a.permute(order).shape).permute([*map(order.index, range(a.dim()))])


def is_reordered(a: Tensor, b: Tensor) -> bool:
    if abs(norm(a) - norm(b)) > _EXACT * norm(a):  # sorting is slow
        return False
    return distance(a, b) > _EXACT >= distance(a.flatten().sort().values, b.flatten().sort().values)


def pattern(a: Tensor, b: Tensor) -> str:
    """Describe how `b` differs from `a`, which has its shape."""
    masks = [unmasked(x) != x for x in (a, b)]
    if (one_side := masks[0] != masks[1]).any():
        return f"{_positions(one_side)} masked, infinite or NaN on one side only"
    a, b = unmasked(a), unmasked(b)
    gap, size = b - a, distance(a, b)
    differs = gap.abs() > _EXACT * (a.abs() + a.abs().mean())
    if a.numel() == 1:
        return f"it is {a.item():.12g} in A and {b.item():.12g} in B"
    if is_reordered(a, b):
        return f"B has A's values in another order: {_positions(differs)} changed"
    factor = ratio(float((a * b).sum()), float((a * a).sum()))
    if norm(b - factor * a) <= _FITS * norm(gap):
        return f"B is A times {_factor(factor)}"
    if norm(gap - gap.mean()) <= _FITS * norm(gap):
        return f"B is A {'plus' if gap.mean() > 0 else 'minus'} {abs(float(gap.mean())):.4g}"
    if differs.double().mean() < 0.5:
        return f"{_positions(differs)} different, by up to {float(gap.abs().max()):.2g}. The rest agree"
    return _by_rows(a, b) or f"the values differ by {size:.1e} of their size{_region(differs)}"


def _by_rows(a: Tensor, b: Tensor) -> str | None:
    if a.dim() < 2 or min(a.shape[-1], a.numel() // a.shape[-1]) < 2:
        return None
    a, b = a.flatten(0, -2), b.flatten(0, -2)
    gap = b - a
    for axis, part in ((1, "row"), (0, "column")):
        factors = ((a * b).sum(axis, keepdim=True) / (a * a).sum(axis, keepdim=True)).nan_to_num(1)
        if norm(b - factors * a) <= _FITS * norm(gap):
            low, high = (_factor(float(end)) for end in factors.aminmax())
            return f"B is A times a factor for each {part}, from {low} to {high}"
        offsets = gap.mean(axis, keepdim=True)
        if norm(gap - offsets) <= _FITS * norm(gap):
            return f"B is A plus an offset for each {part}, of up to {float(offsets.abs().max()):.2g}"
    return None


def _factor(factor: float) -> str:
    if abs(factor - 1) < 1e-4:
        return f"(1 {'+' if factor > 1 else '-'} {abs(factor - 1):.2g})"
    return f"{factor:.6g}"


def _positions(marked: Tensor) -> str:
    count = int(marked.sum())
    start = [int(at) for at in torch.unravel_index(marked.flatten().byte().argmax(), marked.shape)]
    return f"{count:,} of {marked.numel():,} positions, starting at {start}, {'is' if count == 1 else 'are'}"


def _region(differs: Tensor) -> str:
    """Name the slices that agree, such as the first position of a sequence."""
    for axis in range(differs.dim()):
        agreeing = (~differs.movedim(axis, 0).reshape(differs.size(axis), -1).any(1)).nonzero().flatten().tolist()
        if 0 < len(agreeing) < differs.size(axis):
            return f", but agree at index {some(map(str, agreeing))} of axis {axis} (shape {tuple(differs.shape)})"
    return ""
