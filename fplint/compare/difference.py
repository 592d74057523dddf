"""Restate the difference between two tensors on a scale where rounding errors all have a similar size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fplint.domain.formats import FP64, Format
from fplint.numerics.rounding import binade, spacing

_ENOUGH = 16  # elements for a typical size to mean something


@dataclass(frozen=True)
class Difference:
    """Holds tensors that have the shape of the pair, scaled so that the largest value is near 1."""

    value: Tensor  # of the two, the one nearer zero, so that a wild element does not set its own scale
    gap: Tensor  # A - B
    local: Tensor  # the typical magnitude in each element's row, column and so on
    excess: Tensor  # what storing each side does not explain of |gap|, over the magnitude that its errors scale with
    informative: Tensor  # marks the elements that show the level of noise: neither small nor saturated
    one_signed: bool

    @classmethod
    def of(cls, a: Tensor, b: Tensor, stored: tuple[Format, Format]) -> "Difference":
        storing = (spacing(a, stored[0]) + spacing(b, stored[1])) / 2
        masks = _mask_values(a, b, storing)
        a, b = a.where(~masks, 0), b.where(~masks, 0)
        unit = binade(torch.maximum(a.abs().amax(), b.abs().amax())).clamp(min=FP64.min_normal)
        a, b, storing = a / unit, b / unit, storing / unit
        value = torch.where(a.abs() < b.abs(), a, b)
        local = _local_size(value)
        above, below = value.clamp(min=0).norm(), value.clamp(max=0).norm()
        # After a ReLU or a softmax, a row can be small though the errors that went into it were not.
        balanced = min(above, below) > max(above, below) / 3
        scale = torch.maximum(value.abs(), local if balanced else local.clamp(min=rms(value)))
        excess = ((a - b).abs() - storing).clamp(min=0) / scale.clamp(min=1e-100)
        one_signed = bool(min(above, below) <= max(above, below) / 100)
        return cls(value, a - b, local, excess, _informative(value, scale), one_signed)


def rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


def _mask_values(a: Tensor, b: Tensor, storing: Tensor) -> Tensor:
    """Mark where both hold the same huge filler, such as -1e9, beside which any error would look small."""
    size = torch.minimum(a.abs(), b.abs())
    huge = size == size.amax()
    if 0 < size.where(~huge, 0).amax() < size.amax() / 1000:
        return huge & ((a - b).abs() <= 2 * storing)
    return torch.zeros_like(huge)


def _local_size(value: Tensor) -> Tensor:
    """Estimate the root mean square around each element, as a product of one factor for each axis.

    No factor is under a tenth: a row that is nearly zero may be what is left of larger numbers.
    """
    squares = value.square()
    overall = squares.mean().clamp(min=1e-200)
    local = overall
    for axis, length in enumerate(value.shape):
        others = [other for other in range(value.ndim) if other != axis]
        if length > 1 and value.numel() >= _ENOUGH * length:
            local = local * (squares.mean(others, keepdim=True) / overall).clamp(min=0.01)
    return local.sqrt().clamp(min=1e-100).expand_as(value)


def _informative(value: Tensor, scale: Tensor) -> Tensor:
    low, high = value.aminmax()
    margin = (high - low) / 50
    unsaturated = (value > low + margin) & (value < high - margin)
    prominence = value.abs() / scale
    if unsaturated.sum() >= _ENOUGH / 2:
        prominence *= unsaturated
    least = prominence.flatten().topk(min(_ENOUGH, value.numel())).values[-1].clamp(max=0.5)
    return (prominence >= least) & (prominence > 0)
