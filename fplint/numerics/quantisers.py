"""Quantise a tensor with a scale for each row or block, step by step as torchao does.

Which dtype a scale is formed in, and whether it divides or its reciprocal multiplies, changes some of the values.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fplint.domain.formats import E4M3, FP32, Format
from fplint.domain.schemes import Operand
from fplint.numerics.rounding import round_scaled, spacing


def quantised(x: Tensor, operand: Operand) -> Tensor:
    """Return the values that the codes and scales stand for, in FP32. Blocks run along the last axis."""
    if x.numel() == 0 or not operand.is_scaled:
        return x.float()
    if operand.scaling == "per-tensor":
        return round_scaled(x.float(), operand.format)
    blocks = (x.float() if x.dtype == torch.float64 else x).detach().unflatten(-1, (-1, operand.block(x.shape[-1])))
    peaks = blocks.abs().amax(-1, keepdim=True).clamp(min=operand.least_peak)
    return _RULES[operand.scaling](blocks, peaks, operand.format).flatten(-2)


def _codes(scaled: Tensor, fmt: Format) -> Tensor:
    """Round to nearest, ties to even, and saturate."""
    if fmt.is_integer:
        return scaled.float().round().clamp(-fmt.max - 1, fmt.max)
    scaled = scaled.clamp(-fmt.max, fmt.max)
    gap = spacing(scaled, fmt)
    return scaled.div_(gap).round_().mul_(gap)


def _rows(blocks: Tensor, peaks: Tensor, fmt: Format) -> Tensor:
    if fmt.is_integer:
        scale = (peaks / (fmt.max + 0.5)).clamp(min=FP32.epsilon).float()
        return _codes(blocks * (1 / scale), fmt) * scale
    scale = (peaks / fmt.max).float()
    return _codes(blocks.float() / scale, fmt) * scale


def _groups(blocks: Tensor, peaks: Tensor, fmt: Format) -> Tensor:
    scale = (peaks / (fmt.max + 0.5)).clamp(min=torch.finfo(blocks.dtype).smallest_normal)
    return _codes(blocks * (1 / scale), fmt) * scale.float()


def _mx(blocks: Tensor, peaks: Tensor, fmt: Format) -> Tensor:
    """Round the scale up, so that nothing saturates. The OCP specification rounds it down."""
    exponent = (peaks.float() / fmt.max).log2().ceil().clamp(-127, 127)
    # torchao does not scale a block up by the least scale, so all of it rounds to zero.
    return _codes(blocks.float() * torch.where(exponent == -127, 1.0, (-exponent).exp2()), fmt) * exponent.exp2()


def _nv(blocks: Tensor, peaks: Tensor, fmt: Format) -> Tensor:
    whole = peaks.amax().float() / (E4M3.max * fmt.max)
    scale = _codes((peaks.float() / fmt.max / whole).clamp(min=E4M3.min_normal), E4M3)
    scaled = blocks.float() * (1 / whole / scale)
    # Under 1e-33 the reciprocal overflows, and zero times that is NaN, whose bits torchao turns into the code for 1.5.
    return _codes(scaled.nan_to_num(1.5).copysign(scaled), fmt) * (whole * scale)


_RULES: dict[str, Callable[[Tensor, Tensor, Format], Tensor]] = {"rows": _rows, "groups": _groups, "mx": _mx, "nv": _nv}
