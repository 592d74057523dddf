"""Say what one op call means for a comparison: its operands and numbers, and whether it can run in FP64."""

import re
from array import array
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fplint.ops.private import OpOverload
from fplint.ops.sites import Site
from fplint.ops.table import Args, is_dense

_QUANTISED_OP = re.compile("quant|_scaled_mm|pack_mm")
_INTEGER_RANGES = (7, 8, 15, 127, 128, 255)
_BYTES = (torch.int8, torch.uint8)

Step = tuple[str | None, int | None, int | None, tuple[float, ...]]  # file, line, column and scalar arguments


def operands_of(args: Args, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return an op's dense tensors. It is called for every op, and a pytree walk would take ten times as long."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and is_dense(value):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += operands_of(value, {})
    return found


@cache
def is_kernel(op: OpOverload) -> bool:
    """Whether the op must run in its own dtypes, since what it computes in is hidden."""
    return op.namespace not in ("aten", "prim", "prims", "profiler") or bool(_QUANTISED_OP.search(op.name()))


def scalars_of(op: OpOverload, args: Args) -> tuple[float, ...]:
    """Return the numbers that an op computes with, as opposed to sizes. A mask's value depends on the dtype."""
    kinds = (int, float) if _is_pointwise(op) else (float,)
    return tuple(arg for arg in args if type(arg) in kinds and 1e-15 < abs(arg) < 1e4)


@cache
def _is_pointwise(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags


def step_of(op: OpOverload, site: Site, args: Args) -> Step:
    """Return what shows that a run in another dtype took the same branch, with the same constants."""
    scalars = scalars_of(op, args) if _is_pointwise(op) else ()
    return site.file, site.line, site.column, tuple(array("f", scalars))  # torch passes some on in FP32


def holds_quantised(tensor: Tensor) -> bool:
    """Whether a stored tensor is a matrix of 8-bit numbers, or of smaller ones packed into integers."""
    if tensor.dim() < 2 or not tensor.numel() or tensor.dtype == torch.bool:
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.itemsize == 1
    return int(tensor.max()) > (1 if tensor.dtype in _BYTES else 2**24)


def quantises(op: OpOverload, name: str, operands: list[Tensor], results: list[Tensor]) -> bool:
    """Whether the op works on 8-bit numbers, or rounds values that were scaled to fill such a range."""
    if is_kernel(op):
        return bool(_QUANTISED_OP.search(op.name())) or any(map(holds_quantised, operands))
    if name == "round":
        return results[0].numel() > 1 and float(results[0].abs().max()) in _INTEGER_RANGES
    return False
