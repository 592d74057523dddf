"""Composite ops that take another route on CUDA than on the CPU, sent down one with the same rounding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fplint.domain.schemes import (
    IN_FP32,
    scheme_of,
)
from fplint.numerics.rounding import format_of
from fplint.ops.backward import in_both_passes
from fplint.ops.flags import switched
from fplint.ops.private import OpOverload, aten_op, composite_kernel
from fplint.runtime.emulate.arithmetic import casting, forced, fuses_attention, permitted, state
from fplint.runtime.emulate.autocast import cast_eligible
from fplint.runtime.emulate.halves import HALVES

Kernel = Callable[..., Any]


def _rnn(usual: Kernel, *args: Any) -> Any:
    """Run an RNN as cuDNN does, which has its own TF32 flag and in 16 bits computes the gates in FP32."""
    dtype = args[0].dtype
    if dtype != torch.float64 and torch.is_autocast_enabled("cpu"):
        dtype = torch.float16  # whichever dtype autocast was given
    scheme = permitted("rnn") if dtype == torch.float32 else scheme_of(format_of(dtype))
    with switched(torch.backends.mkldnn, False), casting():
        wide = cast_eligible(args, torch.float32)
        return cast_eligible(in_both_passes(partial(forced, scheme), partial(usual, *wide)), dtype)


def _attention(usual: Kernel, *args: Any, **kwargs: Any) -> Any:
    """Run attention as CUDA's fused kernel. With dropout or a learned mask, the CPU's matmuls would obey the flags."""
    call = partial(usual, *args, **kwargs)
    allowed = torch.backends.cuda.mem_efficient_sdp_enabled() or torch.backends.cuda.flash_sdp_enabled()
    return in_both_passes(partial(forced, IN_FP32), call) if allowed and fuses_attention(*args[:2]) else call()


def _dropout(usual: Kernel, source: torch.Tensor, p: float, train: bool) -> Any:
    """Run dropout as CUDA does. The CPU rounds 1 / (1 - p) to 16 bits, which biases every value."""
    if train and 0 < p < 1 and source.dtype in HALVES:
        return torch.native_dropout(source, p, train)[0]
    return usual(source, p, train)


def _kernel(route: Kernel, usual: Kernel, *args: Any, **kwargs: Any) -> Any:
    return route(usual, *args, **kwargs) if state.mode and not args[0].is_nested else usual(*args, **kwargs)


_ROUTES: dict[str, Kernel] = {
    **{f"{cell}.{form}": _rnn for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")},
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
}
KERNELS: dict[OpOverload, Kernel] = {
    aten_op(name): partial(_kernel, route, usual)
    for name, route in _ROUTES.items()
    if (usual := composite_kernel(aten_op(name)))
}
