"""The primitive ATen matmuls and convolutions, and how a GPU computes one in a given format."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor

from fplint.domain.formats import BF16, E4M3, FP16, FP32, FP64, TF32, Format
from fplint.domain.gpus import Gpu
from fplint.numerics.rounding import round_scaled, round_to
from fplint.runtime import flags
from fplint.runtime.private import OpOverload

aten = torch.ops.aten
Args = Sequence[Any]

SLICE_ELEMENTS = 2**23  # a matrix over four times this size is converted a slice at a time
HALF_DTYPES = {BF16: torch.bfloat16, FP16: torch.float16}


@dataclass(frozen=True)
class Product:
    kind: Literal["matmul", "conv"]
    operands: Callable[[Args], tuple[int, int]]  # positions of the two multiplied tensors
    terms: Callable[[Args], int]  # K: the products summed into one output
    bias: int | None = None  # position of what is added; the argument there may be None
    uses_tf32: bool = True
    multiplications: Callable[[Args, Tensor], int] | None = None  # where it is not outputs times terms

    def flops(self, args: Args, result: Any) -> int:
        value = value_of(result)
        return 2 * (self.multiplications(args, value) if self.multiplications else value.numel() * self.terms(args))


def value_of(result: Any) -> Tensor:
    """A product's one tensor: convolution_backward returns it among Nones."""
    return result if isinstance(result, Tensor) else next(part for part in result if part is not None)


def as_result(op: OpOverload, args: Args, value: Tensor) -> Any:
    """The inverse of `value_of`."""
    return tuple(value if wanted else None for wanted in args[10]) if op is aten.convolution_backward.default else value


def _matmul(first: int, *, uses_tf32: bool = True) -> Product:
    return Product(
        "matmul", lambda _: (first, first + 1), lambda args: args[first].shape[-1], 0 if first else None, uses_tf32
    )


def _taps(weight: Tensor, stride: Sequence[int], groups: int, *, transposed: bool) -> int:
    """Terms in an output of a convolution. A transposed one skips the taps that fall between strides."""
    if not transposed:
        return prod(weight.shape[1:])
    strides = list(stride) * (weight.dim() - 2)  # one stride may stand for all
    return weight.shape[0] // groups * prod(-(-size // by) for size, by in zip(weight.shape[2:], strides, strict=False))


def _backward_terms(args: Args) -> int:
    grad, source, weight, _, stride, _, _, transposed, _, groups, wanted = args
    if wanted[0]:
        return _taps(weight, stride, groups, transposed=not transposed)
    positions = source if transposed else grad
    return int(positions.shape[0] * prod(positions.shape[2:]))


PRODUCTS: dict[OpOverload, Product] = {
    aten.mm.default: _matmul(0),
    aten.bmm.default: _matmul(0),
    aten.addmm.default: _matmul(1),
    aten.baddbmm.default: _matmul(1),
    aten.addbmm.default: Product("matmul", lambda _: (1, 2), lambda args: args[1].shape[0] * args[1].shape[2], bias=0),
    aten.mv.default: _matmul(0, uses_tf32=False),
    aten.addmv.default: _matmul(1, uses_tf32=False),
    aten.dot.default: _matmul(0, uses_tf32=False),
    aten.vdot.default: _matmul(0, uses_tf32=False),
    aten.convolution.default: Product(
        "conv",
        lambda _: (0, 1),
        lambda args: _taps(args[1], args[3], args[8], transposed=args[6]),
        bias=2,
        multiplications=lambda args, out: (args[0] if args[6] else out).numel() * prod(args[1].shape[1:]),
    ),
    # Asked for one gradient, of the input or of the weight: fused.py splits any other call.
    aten.convolution_backward.default: Product(
        "conv",
        lambda args: (0, 2) if args[10][0] else (0, 1),
        _backward_terms,
        multiplications=lambda args, _: (args[1] if args[7] else args[0]).numel() * prod(args[2].shape[1:]),
    ),
}


def product_of(op: OpOverload, args: Args) -> Product | None:
    """The op's entry, if this call multiplies dense real floating-point tensors."""
    product = PRODUCTS.get(op)
    if product is None or (op is aten.convolution_backward.default and sum(args[10]) != 1):
        return None
    operands = [args[place] for place in product.operands(args)]
    return product if all(is_dense(operand) and operand.is_floating_point() for operand in operands) else None


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def multiply(op: OpOverload, args: Args, kwargs: Mapping[str, Any], fmt: Format, gpu: Gpu) -> Tensor:
    """The product as the GPU computes it in this format, as float32 (float64 for FP64).

    Operands are rounded and summed in FP32. The bias and the result are rounded for 16-bit formats, and to bf16 for
    FP8, whose operands are scaled per tensor. For convolution_backward the result is the one gradient asked for.
    """
    product = PRODUCTS[op]
    if fmt is TF32 and not product.uses_tf32:
        fmt = FP32
    stored = {E4M3: BF16, TF32: FP32}.get(fmt, fmt)
    first, second = product.operands(args)
    ready = list(args)
    ready[first] = _rounded(args[first], fmt, gpu)
    if product.bias is not None and args[product.bias] is not None:
        ready[product.bias] = _rounded(args[product.bias], stored, gpu)
    if op is aten.convolution_backward.default:  # the third tensor gives only its shape, but its dtype must match
        ready[3 - second] = torch.empty_like(args[3 - second], dtype=ready[first].dtype)

    exact = flags.flags_for(FP32) if args[first].is_cuda else flags.EXACT_CPU
    with nullcontext() if flags.hold(exact) else flags.Pin(exact), flags.autocast_off():
        if op in (aten.mm.default, aten.addmm.default) and args[second].numel() > 4 * SLICE_ELEMENTS:
            result = _by_columns(op, ready, kwargs, fmt, gpu)
        else:
            ready[second] = _rounded(args[second], fmt, gpu)
            result = value_of(op(*ready, **kwargs))
    return _rounded(result, stored, gpu)


def _rounded(tensor: Tensor, fmt: Format, gpu: Gpu) -> Tensor:
    if fmt is FP64:
        return tensor.double()
    if fmt in HALF_DTYPES:
        return tensor.to(HALF_DTYPES[fmt]).float()
    if fmt is FP32:
        return tensor.float()
    if fmt is TF32:
        return round_to(tensor.float(), TF32, "truncate" if gpu.truncates_tf32 else "nearest")
    return round_scaled(tensor.float(), fmt)


def _by_columns(op: OpOverload, args: Args, kwargs: Mapping[str, Any], fmt: Format, gpu: Gpu) -> Tensor:
    """mm or addmm without a converted copy of the whole right operand."""
    *bias, left, right = args
    result: Tensor = left.new_empty(left.shape[0], right.shape[1])
    step = max(1, SLICE_ELEMENTS // right.shape[0])
    # FP8 has one scale for the whole tensor, so each slice is rounded beside a column of the largest magnitude.
    peak = torch.linalg.vector_norm(right, torch.inf).expand(right.shape[0], 1) if fmt is E4M3 else None
    for start in range(0, right.shape[1], step):
        columns = slice(start, start + step)
        if peak is None:
            part = _rounded(right[:, columns], fmt, gpu)
        else:
            part = _rounded(torch.cat([right[:, columns], peak], 1), fmt, gpu)[:, :-1]
        result[:, columns] = op(*(each.expand_as(result)[:, columns] for each in bias), left, part, **kwargs)
    return result
