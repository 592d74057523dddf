"""Round a tensor to a format without changing its dtype."""

import math
from typing import Literal

import torch
from torch import Tensor

from fplint.domain.formats import FP32, FP64, Format, format_named

Mode = Literal["nearest", "truncate"]

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def dtype_of(fmt: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, fmt.dtype)
    return dtype


def format_of(dtype: torch.dtype) -> Format:
    return format_named(str(dtype))


def round_to(x: Tensor, fmt: Format, mode: Mode = "nearest") -> Tensor:
    """Return `x` rounded once to `fmt`, in its own dtype, or `x` itself if that changes nothing.

    Nearest breaks ties to even, and overflows to infinity, or to NaN in a format without one.
    Truncation goes toward zero, and so never overflows. Neither is differentiable.
    """
    held = format_of(x.dtype)
    if held.fraction_bits <= fmt.fraction_bits and held.min_exponent >= fmt.min_exponent and held.max <= fmt.max:
        return x
    x = x.detach()
    if x.dtype not in _BITS:
        return round_to(x.float(), fmt, mode).to(x.dtype)
    # torch casts FP64 to 16 bits by way of FP32, which rounds twice.
    if mode == "nearest" and (fmt == FP32 or (held == FP32 and fmt.bytes == 2)):
        return x.to(dtype_of(fmt)).to(x.dtype)
    if held.min_exponent == fmt.min_exponent:
        return _drop_bits(x, held.fraction_bits - fmt.fraction_bits, mode)
    gap = spacing(x, fmt)
    if mode == "nearest":
        return _overflow((x / gap).round_().mul_(gap), fmt)
    cut = (x / gap).trunc_().mul_(gap).clamp_(-fmt.max, fmt.max)
    return torch.where(x.isinf(), x if fmt.has_infinity else math.nan, cut)


def round_scaled(x: Tensor, fmt: Format) -> Tensor:
    """Round as FP8 matmuls do: scale the largest magnitude to the format's largest, round, and scale back."""
    if x.numel() == 0:
        return x
    wide = x.detach() if x.dtype in _BITS else x.detach().float()
    scale = (wide.abs().amax() / fmt.max).clamp_(min=FP32.min_normal)
    scaled = wide / scale
    gap = spacing(scaled, fmt)
    return scaled.div_(gap).round_().mul_(gap).mul_(scale).to(x.dtype)


def round_stochastic(x: Tensor, fmt: Format, generator: torch.Generator) -> Tensor:
    """Round FP32 or FP64 values up with a probability of their distance from the lower neighbour, in gaps."""
    gap = spacing(x, fmt)
    return _overflow(round_stochastic_integer(x / gap, generator).mul_(gap), fmt)


def round_stochastic_integer(x: Tensor, generator: torch.Generator) -> Tensor:
    lower = x.floor()
    chance = torch.rand(x.shape, generator=generator, dtype=x.dtype, device=generator.device).to(x.device)
    return lower.add_(chance < x - lower)


def spacing(x: Tensor, fmt: Format) -> Tensor:
    """Return the gap between the values of `fmt` at each magnitude in `x` (one ULP), in FP32 or FP64."""
    if x.dtype not in _BITS or fmt == FP64:
        x = x.to(torch.float64 if fmt == FP64 else torch.float32)
    return binade(x).clamp_(fmt.min_normal, 2.0 ** (math.frexp(fmt.max)[1] - 1)).mul_(fmt.epsilon)


def binade(x: Tensor) -> Tensor:
    """Return the power of two at or below each FP32 or FP64 magnitude: 0 for a subnormal, infinity if not finite."""
    held = format_of(x.dtype)
    exponent_field = (1 << (8 * held.bytes - 1)) - (1 << held.fraction_bits)
    return (x.detach().view(_BITS[x.dtype]) & exponent_field).view(x.dtype)


def _drop_bits(x: Tensor, count: int, mode: Mode) -> Tensor:
    """Round to a format with the same exponents, where a carry out of the fraction is just what is needed."""
    bits = x.view(_BITS[x.dtype])
    if mode == "nearest":
        kept = (bits >> count).bitwise_and_(1).add_(bits).add_((1 << (count - 1)) - 1).bitwise_and_(-(1 << count))
    else:
        kept = bits & -(1 << count)
    # A NaN's payload can carry into the sign or be cut away. A sum is the quickest way to rule NaN out.
    rounded = kept.view(x.dtype)
    if _cheap_to_inspect(x) and not x.sum().isnan():
        return rounded
    return torch.where(x.isnan(), x, rounded)


def _overflow(rounded: Tensor, fmt: Format) -> Tensor:
    size = rounded.abs()
    if _cheap_to_inspect(size) and size.amax() <= fmt.max:
        return rounded
    return torch.where(size > fmt.max, rounded * math.inf if fmt.has_infinity else math.nan, rounded)


def _cheap_to_inspect(x: Tensor) -> bool:
    """Return whether the values can be read without stalling a GPU or breaking a trace."""
    return type(x) is Tensor and x.device.type == "cpu" and x.numel() > 0
