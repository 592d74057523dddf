"""Products that carry their format with them, as custom ops.

torch.compile drops a change of flags from its graph but cannot look inside such an op, and FP8 has no flag.
They stand in for ATen's below autograd, so they need no derivatives of their own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fplint.domain.formats import E4M3, FORMATS, FP32, Format
from fplint.domain.gpus import DEFAULT_GPU
from fplint.runtime import attention
from fplint.runtime.flags import Pin, flags_for
from fplint.runtime.fused import opener
from fplint.runtime.private import OpOverload, TorchDispatchMode, base_name, scaled_mm, schema_text
from fplint.runtime.products import PRODUCTS, Args, as_result, multiply, product_of

aten = torch.ops.aten
_LIBRARY = torch.library.Library("fplint", "DEF")


def _run(op: OpOverload, name: str, *args: Any, **kwargs: Any) -> Any:
    if name != E4M3.name:
        with Pin(flags_for(FORMATS[name])):
            return op(*args, **kwargs)
    if op in (aten.mm.default, aten.addmm.default) and not kwargs and _has_fp8_kernel(*args[-2:]):
        return _fp8_matmul(*args[-2:], *args[:-2])
    return as_result(op, args, multiply(op, args, kwargs, E4M3, DEFAULT_GPU).to(args[0].dtype))


def _has_fp8_kernel(left: Tensor, right: Tensor) -> bool:
    if not left.is_cuda or torch.version.hip or torch.cuda.get_device_capability(left.device) < (8, 9):
        return False
    return left.numel() > 0 and right.numel() > 0 and all(size % 16 == 0 for size in right.shape)


def _fp8_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    def quantised(matrix: Tensor) -> tuple[Tensor, Tensor]:
        scale = (matrix.abs().amax().float() / E4M3.max).clamp_min(FP32.min_normal)
        return (matrix.float() / scale).to(torch.float8_e4m3fn).contiguous(), scale

    (rows, row_scale), (columns, column_scale) = quantised(left), quantised(right.T)
    fits = bias is not None and bias.shape == right.shape[1:]
    result = scaled_mm(rows, columns.T, row_scale, column_scale, bias if fits else None, out_dtype=left.dtype)
    return result if bias is None or fits else result + bias


def _define(op: OpOverload) -> Any:
    name = base_name(op)
    _LIBRARY.define(schema_text(op).replace(f"aten::{name}(", f"{name}(str format, "))
    _LIBRARY.impl(name, partial(_run, op), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fplint::{name}", lambda _, *args, **kwargs: op(*args, **kwargs), lib=_LIBRARY)
    return getattr(torch.ops.fplint, name).default


_PINNED = {op: _define(op) for op in PRODUCTS}


class Pinning(TorchDispatchMode):
    """Replaces each product by its twin in one format."""

    def __init__(self, fmt: Format) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._format = fmt

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op not in attention.KERNELS and (opened := opener(op, args)):
            with self:
                return opened(*args, **kwargs)
        return _PINNED[op](self._format.name, *args, **kwargs) if product_of(op, args) else op(*args, **kwargs)
