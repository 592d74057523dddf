"""Matmuls that carry their scheme with them, as custom ops.

torch.compile drops a change of flags from its graph, but it cannot look inside a custom op. FP8 has no flag at all.
These ops replace ATen's below autograd, so they need no derivatives of their own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fplint.domain.formats import E4M3, E5M2, FP32, Format
from fplint.domain.gpus import DEFAULT_GPU
from fplint.domain.schemes import SCHEMES, Scheme
from fplint.numerics.rounding import dtype_of
from fplint.ops import attention
from fplint.ops.decompositions import decomposition_of
from fplint.ops.flags import Pin, flags_for
from fplint.ops.private import OpOverload, TorchDispatchMode, base_name, scaled_mm, schema_text
from fplint.ops.table import MATMULS, Args, as_result, matmul_of
from fplint.runtime.emulate.matmul import multiply

aten = torch.ops.aten
_LIBRARY = torch.library.Library("fplint", "DEF")


def _run(op: OpOverload, name: str, *args: Any, **kwargs: Any) -> Any:
    scheme = SCHEMES[name]
    if not scheme.is_quantised:
        with Pin(flags_for(scheme.multiplier)):
            return op(*args, **kwargs)
    if op in (aten.mm.default, aten.addmm.default) and not kwargs and _has_fp8_kernel(scheme, *args[-2:]):
        return _fp8_matmul(scheme, *args[-2:], *args[:-2])
    return as_result(op, args, multiply(op, args, kwargs, scheme, DEFAULT_GPU).to(args[0].dtype))


def _has_fp8_kernel(scheme: Scheme, left: Tensor, right: Tensor) -> bool:
    formats = {operand.format for operand in scheme.operands}
    if any(operand.scaling != "per-tensor" for operand in scheme.operands) or formats not in ({E4M3}, {E4M3, E5M2}):
        return False  # cuBLAS has no other pair
    if not left.is_cuda or torch.version.hip or torch.cuda.get_device_capability(left.device) < (8, 9):
        return False
    return left.numel() > 0 and right.numel() > 0 and all(size % 16 == 0 for size in right.shape)


def _fp8_matmul(scheme: Scheme, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    def quantised(matrix: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
        scale = (matrix.abs().amax().float() / fmt.max).clamp_min(FP32.min_normal)
        return (matrix.float() / scale).to(dtype_of(fmt)).contiguous(), scale

    rows, row_scale = quantised(left, scheme.activation.format)
    columns, column_scale = quantised(right.T, scheme.weight.format)
    fits = bias is not None and bias.shape == right.shape[1:]
    result = scaled_mm(rows, columns.T, row_scale, column_scale, bias if fits else None, out_dtype=left.dtype)
    return result if bias is None or fits else result + bias


def _define(op: OpOverload) -> Any:
    name = base_name(op)
    _LIBRARY.define(schema_text(op).replace(f"aten::{name}(", f"{name}(str format, "))
    _LIBRARY.impl(name, partial(_run, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fplint::{name}", lambda _, *args, **kwargs: op(*args, **kwargs), lib=_LIBRARY)
    return getattr(torch.ops.fplint, name).default


_PINNED = {op: _define(op) for op in MATMULS}


class Pinning(TorchDispatchMode):
    """Replaces each matmul by the custom op that runs it in this scheme."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scheme = scheme

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in attention.KERNELS and (decomposition := decomposition_of(op, args)):
            with self:
                return decomposition(*args, **kwargs)
        return _PINNED[op](self._scheme.name, *args, **kwargs) if matmul_of(op, args) else op(*args, **kwargs)
