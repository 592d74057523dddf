"""Join a layer that runs in its own dtypes to the FP64 run around it, in both passes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fplint.compare.implementations.runs import ordinary_call
from fplint.ops.promotion import widened


@dataclass(frozen=True)
class NarrowCall:
    """Holds the tensors of a layer's call in its own dtypes."""

    inputs: list[Tensor]  # and weights, where they need gradients
    outputs: list[Tensor]
    on_gradients: Callable[[list[Tensor], list[Tensor]], None]  # called with the outputs' and the inputs' gradients


class Widen(torch.autograd.Function):
    """Returns FP64 copies of the call's outputs, as a function of the FP64 forms of its inputs."""

    @staticmethod
    def forward(ctx: Any, call: NarrowCall, *wide_inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        return tuple(y.to(widened(y.dtype), copy=True) for y in call.outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        call: NarrowCall = ctx.call
        with ordinary_call():
            seeds = {y: seed.to(y.dtype) for y, seed in zip(call.outputs, given, strict=True) if y.requires_grad}
            narrow = torch.autograd.grad([*seeds], call.inputs, [*seeds.values()], retain_graph=True, allow_unused=True)
            wide = [x if x is None else x.to(widened(x.dtype), copy=True) for x in narrow]
            call.on_gradients([*given], [x for x in wide if x is not None])
        return None, *wide
