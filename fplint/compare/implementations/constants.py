"""Give both sides the same constants, where theirs differ only by how they were rounded.

One side stores a rotary table in bf16, and the other computes it from FP32 frequencies. Left alone, that rounding
would show in every later value, and hide a smaller bug.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from fplint.compare.implementations.patterns import as_fp64, distance
from fplint.compare.implementations.weights import is_table, stored_in
from fplint.domain.formats import FP32, FP64

LARGEST_CONSTANT = 1 << 20  # elements
_MOST_WORK = 1 << 27
_NEAR = 0.05
_COMPUTED = 4 * FP32.roundoff  # a stored constant was computed in FP32 before it was cast
_POWER = 32 * FP32.roundoff  # a power, such as a rotary frequency, magnifies the rounding of its exponent
_WELL_KNOWN = (math.pi, 2 * math.pi, math.e, math.log(2), math.log(10), *(math.sqrt(k * math.pi) for k in (0.5, 1, 2)))


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Bounds how far a constant may be from its exact value."""

    relative: float = 0.0
    absolute: float = 0.0
    sines: tuple[tuple[Tensor, Tensor], ...] = ()  # sorted magnitudes, and a tighter absolute bound for each

    @classmethod
    def of_stored(cls, tensor: Tensor) -> "Uncertainty":
        fmt = stored_in(tensor)
        # The error of a sine grows with its angle, which is at most the position.
        angles = _COMPUTED * min(max(tensor.shape), 4096) if is_table(tensor) else 0.0
        return cls(fmt.roundoff + _POWER, angles + (fmt.min_subnormal if fmt.bytes == 2 else 0.0))

    def joined(self, other: "Uncertainty") -> "Uncertainty":
        sines = {id(each): each for each in (*self.sines, *other.sines)}
        return Uncertainty(max(self.relative, other.relative), max(self.absolute, other.absolute), (*sines.values(),))

    def through_sine(self, angles: Tensor) -> "Uncertainty":
        """Return the uncertainty of these angles' sines and cosines, which is small where the angle is."""
        angles = (angles.imag if angles.is_complex() else angles).detach().flatten().cpu()
        bounds = self.absolute + self.relative * angles.abs()
        sizes, order = torch.cat([angles.sin(), angles.cos()]).abs().sort()
        return Uncertainty(0.0, float(bounds.max()), ((sizes, bounds.repeat(2)[order]),))

    def bound(self, values: Tensor) -> Tensor:
        """Return how far each of these values may be off. A sine is recognised by its value, wherever it was moved."""
        sizes = values.abs().contiguous()
        absolute = torch.full_like(sizes, -1)
        for known, bounds in self.sines:
            places = torch.searchsorted(known, sizes * (1 - 1e-14)).clamp(max=len(known) - 1)
            absolute = absolute.maximum(bounds[places].where(known[places] <= sizes * (1 + 1e-14), -1))
        return self.relative * sizes + absolute.where(absolute >= 0, self.absolute)


NO_UNCERTAINTY = Uncertainty()


class Constants:
    """Holds one side's constants as vectors along each axis, so that the other side's layout does not matter."""

    def __init__(self) -> None:
        self._vectors: dict[int, list[Tensor]] = defaultdict(list)
        self._uncertainty = NO_UNCERTAINTY
        self.were_guessed = False  # rounding left some of them too much alike to be told apart
        self.were_contradicted = False  # the other side has a near copy that rounding does not explain

    def add(self, constant: Tensor, uncertainty: Uncertainty) -> None:
        self._uncertainty = self._uncertainty.joined(uncertainty)
        for vectors in _along_each_axis(as_fp64(constant).cpu().clone()):
            length = vectors.shape[-1]
            # A table's first row is whole, so a side that takes one row at a time never adds it.
            whole = torch.arange(2, dtype=torch.float64, device="cpu")[:, None].expand(2, length)
            self._vectors[length] += [vectors.reshape(-1, length), whole]

    def nearest(self, constant: Tensor, uncertainty: Uncertainty) -> Tensor | None:
        """Return the constant rebuilt from these vectors, or None if rounding does not explain the change."""
        relative = uncertainty.relative + self._uncertainty.relative
        absolute = uncertainty.absolute + self._uncertainty.absolute
        if not relative and not absolute:
            return constant
        values = as_fp64(constant).cpu().clone()
        is_near, best = False, None
        for view in _along_each_axis(values):
            length = view.shape[-1]
            # Single numbers are so close together that some neighbour is always near.
            if length not in self._vectors or (length == 1 < values.numel() and (best or absolute > 1e-3)):
                continue
            known = self._known(length)
            if length > 1 and values.numel() * len(known) > _MOST_WORK:
                continue
            found, second = (known[places].view(view.shape) for places in _two_nearest(view.reshape(-1, length), known))
            if self._is_rounding(view, found, uncertainty).all():
                is_sure = values.numel() == 1 or (length > 1 and not self._is_rounding(view, second, uncertainty).any())
                best = (view, found, is_sure) if is_sure or not best else best
                if is_sure:
                    break
            is_near |= length > 4 and 1e-5 < distance(view, found) < _NEAR
        if not best:
            self.were_contradicted |= is_near
            return None
        view, found, is_sure = best
        self.were_guessed |= not is_sure and not found.equal(view)
        view.copy_(found)
        return (torch.view_as_complex(values) if constant.is_complex() else values).to(constant.device)

    def _is_rounding(self, theirs: Tensor, ours: Tensor, uncertainty: Uncertainty) -> Tensor:
        return ((ours - theirs).abs() <= uncertainty.bound(theirs) + self._uncertainty.bound(ours)).all(-1)

    def _known(self, length: int) -> Tensor:
        if len(found := self._vectors[length]) > 1:
            joined = torch.cat(found)
            found[:] = [joined.unique()[:, None] if length == 1 else joined.unique(dim=0)]
        return torch.cat([found[0], -found[0][found[0].any(1)]])


def _two_nearest(rows: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each row's nearest known row, and of its second nearest. Single numbers get no second."""
    if rows.shape[1] > 1:
        places = torch.cdist(rows, known, compute_mode="donot_use_mm_for_euclid_dist").topk(2, largest=False).indices
        return places[:, 0], places[:, 1]
    ordered, order = known[:, 0].sort()
    places = order[torch.bucketize(rows[:, 0].contiguous(), (ordered[1:] + ordered[:-1]) / 2)]
    return places, places


def _along_each_axis(values: Tensor) -> Iterator[Tensor]:
    """Yield views with each axis last, the longest first, and then one of single numbers."""
    for axis in sorted(range(values.dim()), key=values.size, reverse=True):
        if values.size(axis) > 2:
            yield values.movedim(axis, -1)
    if values.dim() and values.shape[-1] % 2 == 0 and values.shape[-1] > 4:  # a rotary table may hold each value twice
        for halves in (values.unflatten(-1, (2, -1)), values.unflatten(-1, (-1, 2)).mT):
            if halves[..., 0, :].abs().equal(halves[..., 1, :].abs()):
                yield halves
    yield values[..., None]


@lru_cache(1024)
def literal_error(value: float) -> float:
    """Return how much a literal such as 0.1070322243 may have lost by being cut short, relative to its size."""
    digits = next((count for count in range(1, 14) if float(f"{value:.{count}g}") == value), 0)
    return 10.0 ** (1 - digits) if digits >= 8 and exact_scalar(value) == value else 0.0


@lru_cache(1024)
def exact_scalar(value: float) -> float:
    """Return the number that a literal such as 0.7978845608 stands for, if FP32 cannot tell the two apart."""
    if value == FP64.epsilon:  # torch.finfo(x.dtype).eps
        return FP32.epsilon
    if not 1e-3 < abs(value) < 1e3 or float(f"{value:.5g}") == value:
        return value
    size = abs(value)
    candidates = [*_WELL_KNOWN, *(1 / each for each in _WELL_KNOWN)]
    if 1 / 256 < size < 256:
        candidates += [math.sqrt(round(size**2)), 1 / math.sqrt(max(1, round(size**-2)))]
    for known in candidates:
        if abs(size - known) <= FP32.epsilon * known:
            return math.copysign(known, value)
    return value
