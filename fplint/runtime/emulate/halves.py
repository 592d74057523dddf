"""Where the CPU treats 16-bit tensors otherwise than CUDA does, outside matmuls."""

from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from fplint.ops.private import OpOverload, base_name, changes_arguments, tree_map_only
from fplint.ops.table import Args

HALVES = (torch.float16, torch.bfloat16)

# CUDA computes these in FP32 and rounds once. The CPU lacks them, or sums in 16 bits.
_WIDENED = """
    avg_pool3d avg_pool3d_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward embedding_dense_backward
    grid_sampler_2d grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward
    _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward
    multi_margin_loss multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward
    nll_loss_forward nll_loss2d_forward native_layer_norm_backward native_group_norm_backward polygamma round
"""
# The CPU first rounds a Python number to the tensor's dtype.
_WITH_NUMBERS = "add sub rsub"
# The CPU takes FP32 weights with a 16-bit input.
_ONE_DTYPE = "native_layer_norm native_group_norm"
# Only the CPU has these in 16 bits.
_REFUSED = "angle histc igamma igammac"
# Ops that fill a tensor with draws. Which numbers they take from the generator depends on its dtype.
_DRAWS = "rand randn rand_like randn_like normal normal_ uniform_ exponential_ cauchy_ log_normal_"

Treatment = Literal["widen", "numbers", "one dtype", "refuse", "draw"]
_TREATMENTS: dict[Treatment, str] = {
    "widen": _WIDENED,
    "numbers": _WITH_NUMBERS,
    "one dtype": _ONE_DTYPE,
    "refuse": _REFUSED,
    "draw": _DRAWS,
}


@cache
def _treatment(op: OpOverload) -> Treatment | None:
    name = base_name(op)
    if op.namespace != "aten" or (changes_arguments(op) and not name.endswith("_")):  # an `out=` form
        return None
    return next((treatment for treatment, names in _TREATMENTS.items() if name in names.split()), None)


def run(op: OpOverload, args: Args, kwargs: dict[str, Any]) -> Any:
    """Run an op that is no matmul as CUDA would."""
    if (treatment := _treatment(op)) is None:
        return op(*args, **kwargs)
    if treatment == "draw":
        return _draw(op, args, kwargs)
    dtype = next((arg.dtype for arg in args if isinstance(arg, Tensor)), None)
    if dtype not in HALVES:
        return op(*args, **kwargs)
    if treatment == "refuse":
        raise RuntimeError(f"on CUDA, {base_name(op)} is not implemented for {dtype}")
    if treatment == "widen" or (treatment == "numbers" and isinstance(args[1], int | float)):
        result = op(*tree_map_only(Tensor, lambda x: x.float() if x.dtype == dtype else x, args), **kwargs)
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.dtype == torch.float32 else x, result)
    if treatment == "one dtype" and (other := {x.dtype for x in args if isinstance(x, Tensor)} - {dtype}):
        raise RuntimeError(f"on CUDA, {base_name(op)} needs weights of its input's dtype {dtype}, not {other.pop()}")
    return op(*args, **kwargs)


def _draw(op: OpOverload, args: Args, kwargs: dict[str, Any]) -> Any:
    """Draw in FP32 and round, so that a model meets the same noise under every recipe."""
    like = next((arg for arg in args if isinstance(arg, Tensor)), None)
    dtype = kwargs.get("dtype") or (torch.get_default_dtype() if like is None else like.dtype)
    if dtype not in HALVES:
        return op(*args, **kwargs)
    name = base_name(op)
    takes_dtype = like is None or name.endswith("_like")
    wide = tree_map_only(Tensor, Tensor.float, args)
    drawn = op(*wide, **kwargs | ({"dtype": torch.float32} if takes_dtype else {})).to(dtype)
    if name in ("rand", "rand_like") or (name == "uniform_" and len(args) < 3):
        drawn.clamp_(max=1 - torch.finfo(dtype).eps / 2)  # rounding must not reach 1
    return args[0].copy_(drawn) if changes_arguments(op) else drawn
