"""Ops that hide matmuls or draws, written out as simpler ATen ops. A new one is one function."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fplint.ops import attention
from fplint.ops.flags import switched
from fplint.ops.higher_order import written_out
from fplint.ops.private import OpOverload, aten_op, base_name, composite_kernel, named_arguments, result_count
from fplint.ops.table import MATMULS, Args, is_dense, matmul_of

aten = torch.ops.aten
Decomposition = Callable[..., Any]

DECOMPOSITIONS: dict[OpOverload, Decomposition] = {}

_OPAQUE = re.compile(
    r"(^|_)(ss)?(add|p|hsp)?mm($|_)|matmul|linear_backward|(^|_)linear$|conv(olution|\dd|_)|attention|_rnn($|_layer|_back)"
    r"|lstm_mps|_lstm$|_gru$|^cudnn_affine|solve|cholesky|^ormqr|^geqrf"
    r"|linalg_(det|slogdet|eig|svd|inv|pinv|lu|ldl|lstsq|qr|householder|matrix_exp)"
)
_NO_MATMULS = {"prim", "prims", "profiler", "c10d", "_c10d_functional"}


def decomposition_of(op: OpOverload, args: Args = ()) -> Decomposition | None:
    """Return a function that does this call through simpler ops, which may decompose in their turn.

    Pass the call's arguments: whether an op decomposes can depend on them, as for convolution_backward, which is
    a matmul once it is asked for one gradient.
    """
    if (parts := DECOMPOSITIONS.get(op) or composite_kernel(op)) is None:
        return None
    if op is aten.convolution_backward.default and args and sum(args[10][:2]) == 1 and not args[10][2]:
        return None
    if op in attention.KERNELS and args and named_arguments(op, args, {})["dropout_p"]:
        return None  # the kernel's random mask cannot be drawn again
    if op not in _TAKES_NESTED and any(isinstance(arg, Tensor) and not is_dense(arg) for arg in args):
        return None
    return parts


@cache
def may_multiply(op: OpOverload) -> bool:
    """Whether any call of the op can hold a matmul. Most ops cannot, and need no closer look."""
    return op in MATMULS or op in DECOMPOSITIONS or composite_kernel(op) is not None or _is_opaque(op)


def hides_matmul(op: OpOverload, args: Args = ()) -> bool:
    """Whether this call may hold a matmul that can be neither decomposed nor computed as a matmul."""
    if not may_multiply(op) or decomposition_of(op, args):
        return False
    if op in MATMULS:  # sparse and complex operands; integers are exact
        inexact = any(isinstance(arg, Tensor) and (arg.is_floating_point() or arg.is_complex()) for arg in args)
        return inexact and matmul_of(op, args) is None
    return op in DECOMPOSITIONS or _is_opaque(op)


@cache
def _is_opaque(op: OpOverload) -> bool:
    return bool(_OPAQUE.search(base_name(op))) if op.namespace == "aten" else op.namespace not in _NO_MATMULS


@contextmanager
def no_fast_path() -> Iterator[None]:
    """Keep nn.TransformerEncoder off its fused path.

    That path returns zeros at padded positions, so runs that are to be compared belong on one side of this context.
    """
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@contextmanager
def unfused() -> Iterator[None]:
    """Avoid the kernels that cannot be decomposed: RNNs, CUDA's FP32 attention with dropout, nested tensors."""
    cuda = torch.backends.cuda
    with (
        switched(torch.backends.mkldnn, False),
        switched(torch.backends.cudnn, False),
        no_fast_path(),
        ExitStack() as stack,
    ):
        stack.callback(cuda.enable_mem_efficient_sdp, cuda.mem_efficient_sdp_enabled())
        cuda.enable_mem_efficient_sdp(False)
        stack.enter_context(written_out())
        yield


def _decomposes(name: str) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        DECOMPOSITIONS[aten_op(name)] = function
        return function

    return register


def _attention_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return attention.KERNELS[op](named_arguments(op, args, kwargs), result_count(op))


def _in_place(op: OpOverload, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return target.copy_(op(target, *args, **kwargs))


def _into(op: OpOverload, *args: Any, out: Tensor, **kwargs: Any) -> Tensor:
    result = op(*args, **kwargs)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _register_variants() -> None:
    DECOMPOSITIONS.update({op: partial(_attention_kernel, op) for op in attention.KERNELS})
    for name in [*map(base_name, MATMULS), "linear", "_addmm_activation"]:
        for variant, function in ((f"{name}_", _in_place), (f"{name}.out", _into)):
            if aten_op(variant) and name != "convolution_backward":
                DECOMPOSITIONS[aten_op(variant)] = partial(function, aten_op(name))


_register_variants()


@_decomposes("_convolution")
def _traced_convolution(*args: Any) -> Any:
    return aten.convolution.default(*args[:9])  # the rest are cuDNN's flags as they were when TorchScript traced it


@_decomposes("convolution_backward")
def _convolution_backward(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    *rest, wanted = args
    backward = aten.convolution_backward.default
    return (
        backward(grad, *rest, [True, False, False])[0] if wanted[0] else None,
        backward(grad, *rest, [False, True, False])[1] if wanted[1] else None,
        grad.sum([0, *range(2, grad.dim())]) if wanted[2] else None,
    )


@_decomposes("conv_tbc")
def _conv_tbc(source: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    result = functional.conv1d(source.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return result.permute(2, 0, 1).contiguous()


@_decomposes("_addmm_activation")
def _addmm_activation(*args: Tensor, use_gelu: bool = False, **kwargs: Any) -> Tensor:
    result = aten.addmm.default(*args, **kwargs)
    return functional.gelu(result) if use_gelu else functional.relu(result)


@_decomposes("_euclidean_dist")
def _euclidean_dist(left: Tensor, right: Tensor) -> Tensor:
    # |a - b|^2 = -2ab + |a|^2 + |b|^2 as one matmul, so the norms are rounded with the operands.
    left_norm, right_norm = left.pow(2).sum(-1, keepdim=True), right.pow(2).sum(-1, keepdim=True)
    left = torch.cat([left * -2, left_norm, torch.ones_like(left_norm)], -1)
    right = torch.cat([right, torch.ones_like(right_norm), right_norm], -1)
    return (left @ right.mT).clamp_min(0).sqrt()


@_decomposes("_trilinear")
def _trilinear(first: Tensor, second: Tensor, third: Tensor, *dims: Any) -> Tensor:
    *expanded, summed = dims[:4]
    rank = first.dim() + len(expanded[0])
    a, b, c = ([dim for dim in range(rank) if dim not in {each % rank for each in added}] for added in expanded)
    kept = [dim for dim in range(rank) if dim not in {each % rank for each in summed}]
    middle = [dim for dim in sorted({*a, *b}) if dim in c or dim in kept]
    return torch.einsum(torch.einsum(first, a, second, b, middle), middle, third, c, kept).contiguous()


@_decomposes("affine_grid_generator")
def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Tensor:
    # Its backward is a composite op, which decomposes by itself.
    def axis(steps: int) -> Tensor:
        ends = torch.linspace(-1, 1, steps, dtype=theta.dtype, device=theta.device)
        return ends if align_corners and steps > 1 else ends * (steps - 1) / steps

    axes = torch.meshgrid([axis(steps) for steps in size[2:]], indexing="ij")
    points = torch.stack([*reversed(axes), torch.ones_like(axes[0])], -1).flatten(0, -2)
    return torch.bmm(points.expand(size[0], -1, -1), theta.mT).view(size[0], *size[2:], len(axes))


@_decomposes("_grouped_mm")
def _grouped_mm(left: Tensor, right: Tensor, offs: Any = None, bias: None = None, out_dtype: Any = None) -> Tensor:
    if offs is None:
        return torch.bmm(left, right).to(out_dtype or left.dtype)
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if left.dim() == right.dim():
        result = torch.stack([left[:, group] @ right[group] for group in groups])
    elif left.dim() == 2:
        result = torch.cat([left[group] @ matrix for group, matrix in zip(groups, right, strict=True)])
        result = functional.pad(result, (0, 0, 0, left.shape[0] - ends[-1]))
    else:
        result = torch.cat([matrix @ right[:, group] for group, matrix in zip(groups, left, strict=True)], 1)
        result = functional.pad(result, (0, right.shape[1] - ends[-1]))
    return result.to(out_dtype or left.dtype)


def _each_sequence(function: Callable[..., Tensor], *nested: Tensor) -> Tensor:
    sequences = zip(*(each.unbind() for each in nested), strict=True)
    return torch.nested.as_nested_tensor([function(*(x[None] for x in group))[0] for group in sequences])


@_decomposes("_native_multi_head_attention")
def _multi_head_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    query, key, value, *rest = named_arguments(aten_op("_native_multi_head_attention"), args, kwargs).values()
    _, heads, in_weight, in_bias, out_weight, out_bias, mask, need_weights, average, mask_type = rest
    if query.is_nested:
        return _each_sequence(lambda *dense: _multi_head_attention(*dense, *rest)[0], query, key, value), None
    q, k, v = (
        functional.linear(source, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for source, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:  # type 1 masks keys, for each item of the batch
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    output = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average else weights) if need_weights else None


@_decomposes("_transformer_encoder_layer_fwd")
def _encoder_layer(*args: Any, **kwargs: Any) -> Tensor:
    x, *rest = named_arguments(aten_op("_transformer_encoder_layer_fwd"), args, kwargs).values()
    if x.is_nested:
        return _each_sequence(lambda dense: _encoder_layer(dense, *rest), x)
    projections, (use_gelu, norm_first, eps), (mask, mask_type) = rest[:6], rest[6:9], rest[17:]
    first_norm, second_norm, up, down = rest[9:11], rest[11:13], rest[13:15], rest[15:17]

    def attend(x: Tensor) -> Any:
        return _multi_head_attention(x, x, x, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Any:
        hidden = functional.linear(x, *up)
        return functional.linear(functional.gelu(hidden) if use_gelu else functional.relu(hidden), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        norm = partial(functional.layer_norm, normalized_shape=x.shape[-1:], weight=weight, bias=bias, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return torch.as_tensor(x)


_TAKES_NESTED = {aten_op("_native_multi_head_attention"), aten_op("_transformer_encoder_layer_fwd")}


def _normal(mean: Any, std: Any = 1.0, **options: Any) -> Any:
    shaped = torch.broadcast_tensors(*(part for part in (mean, std) if isinstance(part, Tensor)))[0]
    return mean + std * shaped.new_empty(shaped.shape).normal_(**options)


def _dropout(source: Tensor, p: float, train: bool | None) -> Any:
    p = 0.0 if train is False else p
    kept = torch.empty_like(source).bernoulli_(1 - p)
    return source * kept * (1 / (1 - p) if p < 1 else 0.0), kept.bool()


# Random ops that also compute, split so that only the draw is fixed.
SPLIT_DRAWS: dict[OpOverload, Callable[..., Any]] = {
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.native_dropout.default: _dropout,
}
