"""Compute dot products with the arithmetic of real hardware, to the bit."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fplint.domain.errors import FplintError
from fplint.domain.formats import FP16, FP32, FP64, Format, format_named
from fplint.domain.gpus import Gpu, TensorCore, gpu_named
from fplint.numerics.rounding import binade, round_to
from fplint.numerics.tensors import as_tensor

Order = Literal["serial", "fma", "pairwise"]

# A tile of terms stays in the processor's cache while it is rounded, multiplied and added.
_TILE_ELEMENTS = 1 << 17
_TILE_ROWS = 1 << 12


def tensor_core_dot(
    a: Any, b: Any, c: Any = 0.0, gpu: str | Gpu = "h100", fmt: str | Format = "bf16", accumulate: str = "fp32"
) -> Tensor:
    """Return `sum(a * b) + c` over the last axis, as one accumulator of the GPU's tensor cores computes it.

    `a` and `b` are tensors or arrays whose other axes broadcast, with each other and with `c`. They are rounded
    to nearest in `fmt`, without scaling, and `c` in `accumulate`, "fp32" or "fp16". The result is an FP32 tensor.
    The model is that of Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores".
    """
    gpu = gpu_named(gpu) if isinstance(gpu, str) else gpu
    fmt = fmt if isinstance(fmt, Format) else format_named(str(fmt))
    accumulator = format_named(str(accumulate))
    core = gpu.tensor_cores.get(fmt.name)
    if core is None:
        known = ", ".join(gpu.tensor_cores) or "none"
        raise FplintError(
            f"no model of {fmt.name} tensor cores on the {gpu.label} (modelled there: {known}); "
            "for plain FP32 arithmetic use fp32_dot"
        )
    if accumulator != FP32 and (accumulator != FP16 or fmt.max > FP16.max):
        raise FplintError(f"tensor cores cannot accumulate {fmt.name} in {accumulator.name}: use accumulate='fp32'")
    return _by_rows(partial(_on_tensor_cores, core=core, fmt=fmt, accumulator=accumulator), a, b, c)


def fp32_dot(a: Any, b: Any, c: Any = 0.0, order: Order = "fma") -> Tensor:
    """Return `sum(a * b) + c` over the last axis in FP32, with arguments as for `tensor_core_dot`.

    "fma" is one chain of fused multiply-adds, as on a GPU; "serial" rounds each product and then adds it;
    "pairwise" adds the rounded products as a binary tree, and `c` last.
    """
    if order not in _ORDERS:
        raise FplintError(f"unknown order {order!r}: choose from {', '.join(_ORDERS)}")
    return _by_rows(_ORDERS[order], a, b, c)


def _by_rows(dot: Callable[[Tensor, Tensor, Tensor], Tensor], *arguments: Any) -> Tensor:
    """Broadcast, and give `dot` a few thousand rows at a time, so that no operand is ever expanded in full."""
    a, b, c = (as_tensor(x).detach() for x in arguments)
    mismatch = FplintError(
        f"cannot form dot products from shapes {tuple(a.shape)}, {tuple(b.shape)} and {tuple(c.shape)}: "
        "a and b need last axes of one length, and other axes that broadcast with each other and with c"
    )
    if a.ndim == 0 or a.shape[-1:] != b.shape[-1:]:
        raise mismatch
    if a.is_complex() or b.is_complex() or c.is_complex():
        raise FplintError("dot products of complex numbers are not modelled")
    a_rows, b_rows = (torch.arange(x.shape[:-1].numel(), device=a.device).view(x.shape[:-1]) for x in (a, b))
    try:
        a_rows, b_rows, c = torch.broadcast_tensors(a_rows, b_rows, c.to(a.device, torch.float64))
    except RuntimeError as error:
        raise mismatch from error
    result: Tensor = c.flatten().float()
    if a.numel() and b.numel():
        a, b = ((x.float() if x.itemsize == 1 else x).reshape(-1, x.shape[-1]) for x in (a, b))  # FP8 cannot be indexed
        a_rows, b_rows, starts = a_rows.flatten(), b_rows.flatten(), c.flatten()
        for first in range(0, len(result), _TILE_ROWS):
            rows = slice(first, first + _TILE_ROWS)
            left, right = (x[rows] if len(x) == len(result) else x[at[rows]] for x, at in ((a, a_rows), (b, b_rows)))
            result[rows] = dot(left, right, starts[rows])
    return result.view(c.shape)


def _tiles(x: Tensor, fmt: Format, block: int) -> Iterator[Tensor]:
    """Yield runs of terms rounded to `fmt`, as FP32 [steps, block, rows]. Harmless zeros pad the last step."""
    for tile in x.split(_TILE_ELEMENTS // len(x) // block * block, dim=1):
        tile = _rounded(tile.contiguous(), fmt)
        if tile.shape[1] % block:
            tile = torch.nn.functional.pad(tile, (0, -tile.shape[1] % block))
        yield tile.view(len(x), -1, block).permute(1, 2, 0).contiguous()


def _rounded(x: Tensor, fmt: Format) -> Tensor:
    return round_to(x if x.dtype == torch.float32 else x.double(), fmt).float()


def _on_tensor_cores(a: Tensor, b: Tensor, c: Tensor, core: TensorCore, fmt: Format, accumulator: Format) -> Tensor:
    """Each step cuts its products and the accumulator to a common quantum, adds them exactly, and cuts the sum."""
    total = round_to(c, accumulator)
    for left, right in zip(_tiles(a, fmt, core.block), _tiles(b, fmt, core.block), strict=True):
        narrow = _fits_32_bits(left, right, core)
        if not narrow:
            left, right = left.double(), right.double()
        # A product's exponent is the sum of its factors' exponents, not renormalised.
        tops = _power(left, fmt).mul_(_power(right, fmt)).amax(1).double()
        for products, top in zip(left * right, tops, strict=True):
            quantum = torch.maximum(top, _power(total, accumulator)).mul_(2.0**-core.aligned_bits)
            if narrow:
                quanta = products.div_(quantum.float().clamp_(min=FP32.min_normal)).int().sum(0, dtype=torch.int32)
            quantum.clamp_(FP64.min_normal, FP32.max**2)  # zero and infinity must pass through the division
            if not narrow:
                quanta = products.div_(quantum).trunc_().sum(0)
            total = (total / quantum).trunc_().add_(quanta).mul_(quantum)
            if accumulator == FP16:
                total = round_to(total, FP16)
                continue
            total.view(torch.int64).bitwise_and_(-(1 << (FP64.fraction_bits - core.sum_bits)))
            if not narrow:
                total = torch.where(total.abs() > FP32.max, total * math.inf, round_to(total, FP32, "truncate"))
    return total


def _power(x: Tensor, fmt: Format) -> Tensor:
    """Return two to each value's exponent. A subnormal has its format's least exponent, and a zero has none."""
    return x.sign().abs_().mul_(binade(x).clamp_(min=fmt.min_normal))


def _fits_32_bits(a: Tensor, b: Tensor, core: TensorCore) -> bool:
    """Return whether FP32 holds every product and quantum, and int32 every sum. That is twice as fast as FP64."""
    if core.block << (core.aligned_bits + 2) > 1 << 31:
        return False
    # One less than its bits keeps the order of magnitudes, but for zero, which becomes the largest.
    least = [(x.view(torch.int32) - 1).bitwise_and_(0x7FFFFFFF).amin().view(torch.float32).item() for x in (a, b)]
    largest = [x.abs().amax().item() for x in (a, b)]
    return least[0] * least[1] > 2.0**-100 and largest[0] * largest[1] < 2.0**60 and max(largest) < math.inf


def _serial(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    total = c.float()
    for left, right in zip(_tiles(a, FP32, 1), _tiles(b, FP32, 1), strict=True):
        for product in (left * right).squeeze(1):
            total += product
    return total


def _fma_chain(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    total = c.float()
    for left, right in zip(_tiles(a, FP32, 1), _tiles(b, FP32, 1), strict=True):
        for product in (left.double() * right).squeeze(1):
            total = _add_to_odd(product, total.double()).float()
    return total


def _add_to_odd(x: Tensor, y: Tensor) -> Tensor:
    """Add in FP64 and set the last bit if the sum is inexact, so that rounding again is as good as rounding once."""
    total = x + y
    from_y = total - x
    error = (x - (total - from_y)).add_(y - from_y).mul_(total)  # Knuth's two-sum; negative if |total| is too large
    bits = total.view(torch.int64)
    return bits.sub_((error < 0).long()).bitwise_or_((error.abs_() > 0).long()).view(torch.float64)


def _pairwise(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    sums = _rounded(a, FP32) * _rounded(b, FP32)
    while sums.shape[1] > 1:
        paired = sums.shape[1] // 2 * 2
        sums = torch.cat([sums[:, 0:paired:2] + sums[:, 1:paired:2], sums[:, paired:]], dim=1)
    return sums[:, 0] + c.float()


_ORDERS = {"serial": _serial, "fma": _fma_chain, "pairwise": _pairwise}
