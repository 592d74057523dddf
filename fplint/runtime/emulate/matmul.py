"""Computing one matmul or convolution as a GPU does in a given scheme."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fplint.domain.formats import FP32, FP64, Format
from fplint.domain.gpus import Gpu
from fplint.domain.schemes import IN_FP32, IN_TF32, Operand, Scheme
from fplint.numerics.quantisers import quantised
from fplint.numerics.rounding import dtype_of, round_to
from fplint.ops import flags
from fplint.ops.kernels import quickly
from fplint.ops.private import OpOverload
from fplint.ops.table import MATMULS, Args, value_of

aten = torch.ops.aten

SLICE_ELEMENTS = 2**21  # a matrix over four times this size is converted a slice at a time


def multiply(
    op: OpOverload, args: Args, kwargs: Mapping[str, Any], scheme: Scheme, gpu: Gpu, *, any_order: bool = False
) -> Tensor:
    """Return the result in the dtype of the scheme's accumulator, with the operands, bias and result rounded.

    For convolution_backward the result is the one gradient asked for. Plain FP32 has the bits of torch's own kernel,
    unless its terms may be summed in `any_order`.
    """
    matmul = MATMULS[op]
    if scheme is IN_TF32 and not matmul.takes_tf32(args, gpu):
        scheme = IN_FP32
    stored, summed_in = Operand(scheme.result), scheme.accumulator
    first, second = matmul.operands(args)
    ready = list(args)
    ready[first] = _rounded(args[first], scheme.activation, summed_in, gpu)
    if matmul.bias is not None and args[matmul.bias] is not None:
        ready[matmul.bias] = _rounded(args[matmul.bias], stored, summed_in, gpu)
    if op is aten.convolution_backward.default:  # the third tensor gives only its shape, but its dtype must match
        ready[3 - second] = torch.empty_like(args[3 - second], dtype=ready[first].dtype)

    run = partial(quickly, op) if any_order or scheme is not IN_FP32 else op
    with true_fp32(args[first]), flags.autocast_off():
        if op in (aten.mm.default, aten.addmm.default) and args[second].numel() > 4 * SLICE_ELEMENTS:
            result = _by_columns(run, ready, kwargs, scheme, gpu)
        else:
            ready[second] = _rounded_right(args[second], scheme, gpu)
            result = value_of(run(*ready, **kwargs))
    return _rounded(result, stored, summed_in, gpu)


def true_fp32(operand: Tensor) -> AbstractContextManager[None]:
    """Return a context in which FP32 matmuls on this tensor's device round nothing to fewer bits."""
    exact = flags.flags_for(FP32) if operand.is_cuda else flags.EXACT_CPU
    return nullcontext() if flags.hold(exact) else flags.Pin(exact)


def multiply_with_fp16_sums(op: OpOverload, args: Args, kwargs: Mapping[str, Any], step: int) -> Tensor:
    """Return an fp16 matmul whose sum is rounded to fp16 after every `step` terms, as in a tensor core."""
    matmul = MATMULS[op]
    left, right = (args[place] for place in matmul.operands(args))
    total: Tensor = left.new_zeros(*left.shape[:-1], right.shape[-1])
    for rows, columns in zip(left.split(step, -1), right.split(step, -2), strict=True):
        total = (rows.double() @ columns.double()).add_(total).half()  # neither flags nor autocast touch FP64
    total = total.double().mul_(kwargs.get("alpha", 1))
    if matmul.bias is not None and (beta := kwargs.get("beta", 1)):
        total.add_(args[matmul.bias], alpha=beta)
    return total.half()


def _rounded(tensor: Tensor, operand: Operand, held_in: Format, gpu: Gpu) -> Tensor:
    """Return the values that the GPU would multiply, in the dtype of `held_in`."""
    fmt, dtype = operand.format, dtype_of(held_in)
    if operand.is_scaled:
        return quantised(tensor, operand).to(dtype)
    if fmt is FP64 or fmt.bytes == 2:
        return tensor.to(dtype_of(fmt)).to(dtype)
    return round_to(tensor.to(dtype), fmt, "truncate" if gpu.truncates(fmt) else "nearest")


def _rounded_right(tensor: Tensor, scheme: Scheme, gpu: Gpu) -> Tensor:
    """Round the right operand. A linear layer's weight arrives transposed, so its blocks run down the columns."""
    if scheme.is_low_bit and tensor.dim() > 1:
        return _rounded(tensor.mT, scheme.weight, scheme.accumulator, gpu).mT
    return _rounded(tensor, scheme.weight, scheme.accumulator, gpu)


def _by_columns(op: Callable[..., Tensor], args: Args, kwargs: Mapping[str, Any], scheme: Scheme, gpu: Gpu) -> Tensor:
    """Compute mm or addmm without a converted copy of the whole right operand."""
    *bias, left, right = args
    result: Tensor = left.new_empty(left.shape[0], right.shape[1])
    step = max(1, SLICE_ELEMENTS // right.shape[0])
    # The whole tensor may have one scale, so each slice is rounded beside a column of the largest magnitude.
    peak = torch.linalg.vector_norm(right, torch.inf).expand(right.shape[0], 1) if scheme.weight.is_scaled else None
    for start in range(0, right.shape[1], step):
        columns = slice(start, start + step)
        if peak is None:
            part = _rounded_right(right[:, columns], scheme, gpu)
        else:
            part = _rounded_right(torch.cat([right[:, columns], peak], 1), scheme, gpu)[:, :-1]
        result[:, columns] = op(*(each.expand_as(result)[:, columns] for each in bias), left, part, **kwargs)
    return result
