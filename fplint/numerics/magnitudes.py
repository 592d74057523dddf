"""Measure the sizes of a tensor's values."""

import math

import torch
from torch import Tensor


def norm(tensor: Tensor) -> float:
    tensor = tensor.detach()
    if tensor.dtype == torch.float32 and 1e-12 < (quick := float(torch.linalg.vector_norm(tensor))) < 1e18:
        return quick
    # Squares of FP32 values neither overflow nor vanish in FP64.
    return float(torch.linalg.vector_norm(tensor, dtype=torch.complex128 if tensor.is_complex() else torch.float64))


def peak(tensor: Tensor) -> float:
    """Return the largest magnitude, or NaN if there is a NaN."""
    if not tensor.numel():
        return 0.0
    if not tensor.is_contiguous():  # a reduction is many times faster in memory order
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    low, high = map(float, tensor.detach().aminmax())
    return math.nan if math.isnan(high) else max(high, -low)
