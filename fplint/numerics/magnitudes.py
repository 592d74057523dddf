"""Measure the sizes of a tensor's values."""

import math

import torch
from torch import Tensor


def norm(tensor: Tensor) -> float:
    """Return the L2 norm, even where the squares would overflow or underflow."""
    tensor = tensor.detach()
    if tensor.dtype == torch.float32 and 1e-12 < (quick := float(torch.linalg.vector_norm(tensor))) < 1e18:
        return quick
    wide = tensor.abs().double() if tensor.is_complex() else tensor.double()
    if 1e-100 < (plain := float(torch.linalg.vector_norm(wide))) < math.inf:
        return plain
    largest = peak(wide)
    return largest * float(torch.linalg.vector_norm(wide / largest)) if 0 < largest < math.inf else largest


def peak(tensor: Tensor) -> float:
    """Return the largest magnitude, or NaN if there is a NaN."""
    if not tensor.numel():
        return 0.0
    if not tensor.is_contiguous():  # a reduction is many times faster in memory order
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    low, high = map(float, tensor.detach().aminmax())
    return math.nan if math.isnan(high) else max(high, -low)
