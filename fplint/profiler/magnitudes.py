"""The sizes of a tensor's values."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fplint.runtime.products import Product

# A constant this negative, added to scores, is an attention mask: it may overflow to -inf without harm.
MASK_VALUE = -1e4


def norm(tensor: Tensor) -> float:
    tensor = tensor.detach()
    if tensor.dtype == torch.float32 and 1e-12 < (quick := float(torch.linalg.vector_norm(tensor))) < 1e18:
        return quick
    # Squares of FP32 values neither overflow nor vanish in FP64.
    return float(torch.linalg.vector_norm(tensor, dtype=torch.complex128 if tensor.is_complex() else torch.float64))


def peak(tensor: Tensor) -> float:
    """The largest magnitude; NaN if there is a NaN."""
    if not tensor.numel():
        return 0.0
    if not tensor.is_contiguous():  # a reduction is many times faster in memory order
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    low, high = map(float, tensor.detach().aminmax())
    return math.nan if math.isnan(high) else max(high, -low)


def masked_outputs(product: Product, args: Sequence[Any]) -> Tensor | None:
    """Where a matmul's bias is an attention mask, so that its result there means nothing."""
    bias = args[product.bias] if product.kind == "matmul" and product.bias is not None else None
    return bias <= MASK_VALUE if bias is not None and bias.numel() and bias.min() <= MASK_VALUE else None
