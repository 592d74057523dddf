"""The quickest matmuls and convolutions that the CPU has, for results whose order of summation does not matter.

torch's own FP32 matmul goes to MKL, which on AMD's processors runs at half the speed of oneDNN. A convolution that does
not go to oneDNN, as none in FP64 does, first copies out every patch of the whole batch.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from fplint.ops.flags import switched
from fplint.ops.private import onednn_linear
from fplint.ops.table import Args

aten = torch.ops.aten

_LEAST_PRODUCTS = 2**23  # oneDNN compiles a kernel for each new shape
_LEAST_SIDE = 8
_MOST_PATCHES = 2**22  # elements
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_ONE_GRADIENT = ([True, False, False], [False, True, False])  # of the input, or of the weight


def quickly(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the op beneath autograd, as a dispatch mode does. A large FP32 `mm` or `addmm` goes to oneDNN."""
    if op in _CONVOLUTIONS and not kwargs:
        return _convolution(op, args)
    return _with_bias(_product(*args[-2:]), args) if _suits_onednn(op, args, kwargs) else op(*args, **kwargs)


def differentiably(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Do the same above autograd, in the backward pass too."""
    if op is aten.convolution_backward.default and not kwargs and list(args[10]) in _ONE_GRADIENT:
        return _ConvolutionGradient.apply(*args)  # type: ignore[no-untyped-call]
    if not _suits_onednn(op, args, kwargs):
        return quickly(op, *args, **kwargs)
    return _with_bias(_Product.apply(*args[-2:]), args)  # type: ignore[no-untyped-call]


def _convolution(op: Any, args: Args) -> Any:
    """Run a convolution, or take one of its gradients: by oneDNN, or in FP64 a few samples at a time."""
    if args[0].dtype is not torch.float64 or not args[0].is_cpu:
        with switched(torch.backends.mkldnn, True):
            return op(*args)
    batched = 1 if op is aten.convolution.default else 2
    patches = max(each.numel() for each in args[:batched]) * prod(args[batched].shape[2:])
    parts = min(len(args[0]), patches // _MOST_PATCHES + 1)
    if parts <= 1:
        return op(*args)
    chunks = zip(*(each.tensor_split(parts) for each in args[:batched]), strict=True)
    results = [op(*chunk, *args[batched:]) for chunk in chunks]
    if batched == 1:
        return torch.cat(results)
    of_input, *of_weights = zip(*results, strict=True)
    return torch.cat(of_input) if args[10][0] else None, *(
        sum(each) if wanted else None for each, wanted in zip(of_weights, args[10][1:], strict=True)
    )


def _with_bias(product: Tensor, args: Args) -> Tensor:
    return product.add_(args[0]) if len(args) == 3 else product


def _suits_onednn(op: Any, args: Args, kwargs: Any) -> bool:
    if (op is not aten.mm.default and op is not aten.addmm.default) or kwargs:
        return False
    left, right = args[-2:]
    if not (_is_plain_matrix(left) and _is_plain_matrix(right)) or left.shape[1] != right.shape[0]:
        return False
    is_large = left.numel() * right.shape[1] >= _LEAST_PRODUCTS and min(*left.shape, *right.shape) >= _LEAST_SIDE
    return is_large and args[0].dtype is torch.float32 and torch.backends.mkldnn.is_available()


def _is_plain_matrix(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype is torch.float32 and tensor.dim() == 2


def _product(left: Tensor, right: Tensor) -> Tensor:
    return onednn_linear(left.contiguous(), right.T if right.T.is_contiguous() else right.contiguous().T)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        of_left, of_right = ctx.needs_input_grad
        ctx.save_for_backward(left if of_right else None, right if of_left else None)
        return _product(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        return None if right is None else _product(grad, right.T), None if left is None else _product(left.T, grad)


class _ConvolutionGradient(torch.autograd.Function):
    """Takes one gradient of a convolution. torch's own derivative of that loops over the groups."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, source: Tensor, weight: Tensor, *rest: Any) -> Any:
        ctx.options, ctx.of_weight = rest[1:-1], rest[-1][1]
        ctx.save_for_backward(grad, source if ctx.of_weight else weight)
        return _convolution(aten.convolution_backward.default, (grad, source, weight, *rest))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        # The result is linear in `grad` and in one operand. What comes in takes the place of the other operand.
        (grad, operand), own = ctx.saved_tensors, int(ctx.of_weight)
        pair = (operand, incoming[1]) if ctx.of_weight else (incoming[0], operand)
        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[0]:
            found[0] = _convolution(aten.convolution.default, (*pair, None, *ctx.options))
        if ctx.needs_input_grad[2 - own]:
            args = (grad, *pair, None, *ctx.options, _ONE_GRADIENT[1 - own])
            found[2 - own] = _convolution(aten.convolution_backward.default, args)[1 - own]
        return tuple(found)
