"""Measure how far apart two tensors are, without judging it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fplint.domain.comparisons import Distance, Element, Tolerance
from fplint.domain.formats import FP64, Format
from fplint.numerics.magnitudes import norm
from fplint.numerics.rounding import spacing

_PIECE_ELEMENTS = 1 << 21  # a larger tensor is worked on in slices, to bound the memory of its FP64 copies
_WORST_SHOWN = 5


@dataclass(frozen=True)
class Piece:
    """Holds matching slices of two tensors in FP64, with zeros wherever either is not finite."""

    a: Tensor
    b: Tensor
    axis: int
    start: int


def pieces(a: Tensor, b: Tensor) -> Iterator[Piece]:
    a, b = torch.atleast_1d(a, b)
    axis = max(range(a.ndim), key=a.size)
    count = min(math.ceil(a.numel() / _PIECE_ELEMENTS), a.size(axis))
    start = 0
    for left, right in zip(a.tensor_split(count, axis), b.tensor_split(count, axis), strict=True):
        left, right = left.double(), right.double()
        if not (left.sum() + right.sum()).isfinite():
            finite = left.isfinite() & right.isfinite()
            left, right = left.where(finite, 0), right.where(finite, 0)
        yield Piece(left, right, axis, start)
        start += left.size(axis)


def has_floats(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def unequal(a: Tensor, b: Tensor) -> Tensor:
    """Mark where the values differ. NaN equals NaN here, and 0 equals -0."""
    if a.dtype != b.dtype or (a.is_floating_point() and a.itemsize == 1):
        wide = torch.float64 if a.is_floating_point() or b.is_floating_point() else torch.int64
        a, b = a.to(wide), b.to(wide)
    return (a != b) & ((a == a) | (b == b))


def ratio(x: float, y: float) -> float:
    return x / y if y else math.inf if x else 0.0


def measure(a: Tensor, b: Tensor, unit: Format | None, suspects: Tensor | None = None) -> Distance:
    """Measure how far `a` is from `b`. The worst elements are the furthest apart, among the `suspects` if given."""
    apart = size = largest = largest_ulps = growth = total = 0.0
    medians, worst = [], list[tuple[float, tuple[int, ...]]]()
    for piece in pieces(a, b):
        gap = (piece.a - piece.b).abs()
        ulps = gap / spacing(torch.maximum(piece.a.abs(), piece.b.abs()), unit) if unit else gap
        apart, size = math.hypot(apart, norm(gap)), math.hypot(size, norm(piece.b))
        largest, largest_ulps = max(largest, gap.amax().item()), max(largest_ulps, ulps.amax().item())
        growth += (piece.a.abs() - piece.b.abs()).sum().item()
        total += piece.b.abs().sum().item()
        medians.append(ulps.median().item())
        if suspects is not None:
            marked = torch.atleast_1d(suspects).narrow(piece.axis, piece.start, gap.size(piece.axis))
            gap = gap.clamp(min=FP64.min_normal) * marked
        top = gap.flatten().topk(min(_WORST_SHOWN, gap.numel()))
        places = torch.stack(torch.unravel_index(top.indices, gap.shape), dim=1)
        places[:, piece.axis] += piece.start
        worst += [(value, tuple(at[: a.ndim])) for value, at in zip(top.values.tolist(), places.tolist(), strict=True)]
    worst.sort(key=lambda found: (-found[0], found[1]))
    return Distance(
        elements=a.numel(),
        unequal=int(unequal(a, b).count_nonzero()),
        relative=ratio(apart, size),
        largest=largest,
        unit=unit,
        median_ulps=sorted(medians)[len(medians) // 2],
        largest_ulps=largest_ulps,
        bias=ratio(growth, total),
        biased=abs(growth) > apart * max(4, math.sqrt(a.numel()) / 4),
        worst=tuple(_element(a, b, index, unit) for value, index in worst[:_WORST_SHOWN] if value),
    )


def tolerance(a: Tensor, b: Tensor, unit: Format, relative: float) -> Tolerance:
    """Return a round rtol and atol that pass in either order, with a factor of two to spare for similar inputs."""
    rtol = _round_up(max(2 * unit.epsilon, 4 * min(relative, 0.1)))
    needed = max(
        (2 * (piece.a - piece.b).abs() - rtol * torch.minimum(piece.a.abs(), piece.b.abs())).amax().item()
        for piece in pieces(a, b)
    )
    return Tolerance(rtol, _round_up(max(needed, unit.min_subnormal)) if needed > 0 else 0.0)


def _element(a: Tensor, b: Tensor, index: tuple[int, ...], unit: Format | None) -> Element:
    x, y = (side[index].item() for side in (a, b))
    gap = spacing(torch.tensor(max(abs(x), abs(y)), dtype=torch.float64), unit).item() if unit else 1
    return Element(index, x, y, abs(x - y) / gap)


def _round_up(x: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power = math.floor(math.log10(x))
    return next(value for digit in (1, 2, 5, 10) if (value := float(f"{digit}e{power}")) >= x)
