"""CUDA's autocast for CPU tensors. The CPU's own leaves softmax, norms, sums and much else in 16 bits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from fplint.ops.private import (
    CAST_CUSTOM_INPUTS,
    OpOverload,
    aten_ops_with_kernel,
    base_name,
    named_arguments,
    tree_leaves,
    tree_map_only,
)
from fplint.runtime.emulate.arithmetic import casting, state

Kernel = Callable[..., Any]


def _is_eligible(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.is_floating_point() and value.dtype != torch.float64


def cast_eligible(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if _is_eligible(x) else x, values)


def _in_dtype(dtype: torch.dtype, op: OpOverload, args: Any, kwargs: Any) -> Any:
    # No cache of cast weights: `emulate` may span a whole training loop, where they would go stale.
    args, kwargs = cast_eligible((args, kwargs), dtype)
    return op(*args, **kwargs)


def _lower(op: OpOverload, args: Any, kwargs: Any) -> Any:
    return _in_dtype(torch.get_autocast_dtype("cpu"), op, args, kwargs)


def _widest(op: OpOverload, args: Any, kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("cpu")
    for tensor in filter(_is_eligible, tree_leaves(args)):
        if torch.float32 in (dtype, tensor.dtype):
            dtype = torch.float32
        elif tensor.dtype != dtype:
            raise RuntimeError(f"CUDA's autocast to {dtype} cannot promote {tensor.dtype} for {base_name(op)}")
    return _in_dtype(dtype, op, args, kwargs)


def _fp32_result(op: OpOverload, args: Any, kwargs: Any) -> Any:
    call = named_arguments(op, args, kwargs)
    if not _is_eligible(args[0]) or call.get("dtype") is not None:
        return op(*args, **kwargs)
    if base_name(op) == "norm":  # other overloads take the dtype
        return op.overloadpacket(*call.values(), dtype=torch.float32)
    return op(*args[: list(call).index("dtype")], **kwargs | {"dtype": torch.float32})


def _refused(op: OpOverload, args: Any, kwargs: Any) -> Any:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast, and CUDA refuses them:"
        " pass the logits to binary_cross_entropy_with_logits or BCEWithLogitsLoss"
    )


# Which overloads have a policy is asked of torch, since it changes between releases.
POLICIES: dict[Kernel, str] = {
    _lower: """
        _convolution convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
        cudnn_convolution cudnn_convolution_transpose addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linear
        linalg_multi_dot linalg_vecdot matmul mm mv prelu gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell
        _thnn_fused_gru_cell _thnn_fused_lstm_cell scaled_dot_product_attention _scaled_dot_product_flash_attention
    """,
    partial(_in_dtype, torch.float32): """
        acos asin cosh erfinv exp expm1 log log10 log1p log2 logsumexp pow reciprocal rsqrt sinh softplus tan
        group_norm layer_norm native_layer_norm rms_norm frobenius_norm nuclear_norm renorm linalg_matrix_sqrth
        cdist cosine_similarity dist pdist binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss
        huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss
        nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
        upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_trilinear3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    """,
    _fp32_result: "cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax norm prod softmax sum",
    _widest: "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot",
    _refused: "binary_cross_entropy",
}


def _kernel(policy: Kernel, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with casting():
        return policy(op, args, kwargs)


@cache
def kernels() -> dict[OpOverload, Kernel]:
    """Return the kernels for the AutocastCPU key: CUDA's policies, and nothing where only the CPU has one."""
    policy_of = {name: policy for policy, names in POLICIES.items() for name in names.split()}
    found: dict[OpOverload, Kernel] = dict.fromkeys(
        aten_ops_with_kernel("AutocastCPU"), torch.library.fallthrough_kernel
    )
    for op in aten_ops_with_kernel("AutocastCUDA"):
        if base_name(op) in policy_of:
            found[op] = partial(_kernel, policy_of[base_name(op)], op)
    return found


def _mirrored(setter: Callable[..., None]) -> Callable[..., None]:
    def set_both(*args: Any) -> None:
        if state.mode and (len(args) == 1 or args[0] in ("cpu", "cuda")):
            setter("cpu", args[-1])
            setter("cuda", args[-1])
        else:
            setter(*args)

    return set_both


@contextmanager
def as_if_cuda() -> Iterator[None]:
    """Keep torch.autocast("cuda") and GradScaler on. They switch themselves off when built without a GPU."""
    with (
        patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        patch.object(torch.cuda, "is_bf16_supported", lambda *_, **__: True),
    ):
        yield


@contextmanager
def one_autocast() -> Iterator[None]:
    """Make "cpu" and "cuda" name the same autocast in an emulating thread, so that the user's own regions hold."""
    cast = getattr(*CAST_CUSTOM_INPUTS)

    def cast_on_both(value: Any, device: str, dtype: torch.dtype) -> Any:  # for custom_fwd(cast_inputs=...)
        return cast(value, "cpu" if state.mode and isinstance(value, Tensor) and value.is_cpu else device, dtype)

    with ExitStack() as stack:
        stack.enter_context(as_if_cuda())
        stack.enter_context(patch.object(*CAST_CUSTOM_INPUTS, cast_on_both))
        for name in ("set_autocast_enabled", "set_autocast_dtype"):
            stack.enter_context(patch.object(torch, name, _mirrored(getattr(torch, name))))
        yield
