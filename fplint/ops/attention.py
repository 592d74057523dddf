"""Fused attention kernels, written out as the matmuls that they hide.

As in the GPU's kernels, 16-bit inputs keep FP32 scores and only the weights are rounded, before the second matmul.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fplint.ops.private import aten_op

_safe_softmax = aten_op("_safe_softmax")  # zeros, not NaN, for a row that is masked throughout


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def _stored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype).to(tensor.dtype)


def _per_query_head(tensor: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[-3] // tensor.shape[-3]
    return _wide(tensor.repeat_interleave(groups, -3) if groups > 1 else tensor)


def _scale(query: Tensor, scale: float | None) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    scores = _wide(query) @ _per_query_head(key, query).mT * _scale(query, scale)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -torch.inf)
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask


def _laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    """Lay heads out in the query's memory order, as the kernels do. Callers `view` the result on that promise."""
    tensor = tensor.to(model.dtype)
    if model.stride(-3) >= model.stride(-2):
        return tensor
    order = [*sorted(range(model.dim() - 1), key=model.stride, reverse=True), model.dim() - 1]
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(model.dim())])


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the output, and a stand-in for the log-sum-exp, which only the fused backward kernel reads."""
    weights = _safe_softmax(_scores(query, key, mask, causal, scale), -1)
    if weights.dtype != query.dtype:  # rounded before they are normalised, so the largest of a row is exact
        peak = weights.amax(-1, keepdim=True).clamp_min(torch.finfo(weights.dtype).tiny)
        weights = _stored(weights / peak, query.dtype) * peak
    output = weights @ _per_query_head(value, query)
    return _laid_out_like(output, query), torch.zeros(query.shape[:-1], dtype=output.dtype, device=output.device)


def _gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, mask: Any, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of the query, key, value and scores. Like the kernels, it computes the scores again."""
    weights = _safe_softmax(_scores(query, key, mask, causal, scale), -1)
    grad = _wide(grad)
    of_value = _stored(weights, query.dtype).mT @ grad
    of_scores = weights * (grad @ _per_query_head(value, query).mT - (grad * _wide(out)).sum(-1, keepdim=True))
    of_scores = _stored(of_scores, query.dtype)
    of_query = of_scores @ _per_query_head(key, query) * _scale(query, scale)
    of_key = of_scores.mT @ _wide(query) * _scale(query, scale)
    if key.shape[-3] != query.shape[-3]:
        of_key, of_value = (each.unflatten(-3, (key.shape[-3], -1)).sum(-3) for each in (of_key, of_value))
    return of_query.to(query.dtype), of_key.to(key.dtype), of_value.to(value.dtype), of_scores


def _forward(call: dict[str, Any], results: int) -> tuple[Any, ...]:
    query, key = call["query"], call["key"]
    output, lse = attend(query, key, call["value"], _mask(call), call["is_causal"], call["scale"])
    if results == 2:
        return output, lse
    unused = torch.zeros((), dtype=torch.int64)  # dropout's state
    if results == 4:
        return output, lse, unused, unused
    return output, lse, None, None, query.shape[-2], key.shape[-2], unused, unused, None


def _backward(call: dict[str, Any], results: int) -> tuple[Any, ...]:
    grad, query, key, value = list(call.values())[:4]
    mask = _mask(call)
    *grads, of_scores = _gradients(grad, query, key, value, call["out"], mask, call["is_causal"], call["scale"])
    if results == 3:
        return tuple(grads)
    wanted = mask is not None and call["grad_input_mask"][3]
    return *grads, of_scores.sum_to_size(mask.shape).to(mask.dtype) if wanted else None


def _mask(call: dict[str, Any]) -> Any:
    return call.get("attn_mask", call.get("attn_bias"))


# Each takes the call's arguments by name and the number of results that the op has.
KERNELS: dict[Any, Callable[[dict[str, Any], int], tuple[Any, ...]]] = {
    aten_op(f"_scaled_dot_product_{kernel}{suffix}"): decomposition
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for suffix, decomposition in (("", _forward), ("_backward", _backward))
}
