"""First-order sensitivity: each local error's inner product with the output's vector-Jacobian product.

One backward pass for each random probe serves every layer and format at once. The passes run in FP32 on the weights
as they are: a Jacobian needs two good digits, while the errors that it carries were taken against FP64.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.schemes import (
    Scheme,
)
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.capture.replay import Replay
from fplint.profiler.measure.corrections import Corrections, Group
from fplint.profiler.measure.error import ErrorNorm
from fplint.profiler.measure.local import LocalErrors
from fplint.profiler.ranks import Ranks

_FEWEST_PROBES, _MOST_PROBES = 16, 48  # 16 are within about 18% of the truth
_SPARE_FLOPS = 5e11  # a model that is cheap to run gets as many as this buys


def probe_count(trace: Trace) -> int:
    """Choose the number of probes from the work and not from the clock, so that every run gives the same report."""
    return max(_FEWEST_PROBES, min(_MOST_PROBES, int(_SPARE_FLOPS / trace.work)))


class _Tap(torch.autograd.Function):
    """Stands for `result + amounts @ errors` at zero amounts."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, amounts: Tensor, errors: list[Tensor | None], as_sizes: list[bool]) -> Tensor:
        ctx.errors, ctx.as_sizes = errors, as_sizes
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        inner = [_response(grad, *each) for each in zip(ctx.errors, ctx.as_sizes, strict=True)]
        return grad, torch.stack(inner).double().cpu(), None, None


def _response(grad: Tensor, error: Tensor | None, as_size: bool) -> Tensor:
    """Return the inner product, or a size with the same mean square and far less spread.

    Low-bit plans need the second, since they rank hundreds of similar layers. An input's rounding is shared along a row
    of the result, and a weight's along a column. Other pairs of products are independent, and add only noise.
    """
    if error is None:
        return grad.new_zeros(())
    if not as_size:
        return grad.reshape(-1) @ error.reshape(-1).to(grad)
    products = (grad * error).reshape(-1, grad.shape[-1])
    rows, columns = (products.sum(axis).square().sum() for axis in (1, 0))
    return torch.maximum(rows + columns - products.square().sum(), torch.minimum(rows, columns)).sqrt()


def responses(
    trace: Trace,
    error_norm: ErrorNorm,
    local: LocalErrors,
    schemes: Sequence[Scheme],
    corrections: Corrections,
    seeds: Sequence[int],
    ranks: Ranks,
) -> Mapping[fx.Node, Tensor]:
    """Return for each matmul, as [probe, scheme], how far its error moves the output along that probe."""
    amounts = {node: torch.zeros(len(schemes), dtype=torch.float64, requires_grad=True) for node in trace.matmuls}
    as_sizes = [scheme.is_low_bit for scheme in schemes]
    replay = Replay(trace, [each.node for each in error_norm.judged], torch.float32)

    def tapped(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        result = replay.evaluate(node, args, kwargs)
        errors, group = local.tensors.pop(node), Group(info(node).site, local.measured[node].terms)
        for place, scheme in enumerate(schemes):
            if (group, scheme) in corrections and (error := errors[place]) is not None:
                errors[place] = corrections[group, scheme].excess(result).add_(error).bfloat16()
        out: Tensor = _Tap.apply(result, amounts[node], errors, as_sizes)  # type: ignore[no-untyped-call]
        return out

    with torch.enable_grad():
        outputs = replay.run(tapped)

    def respond(seed: int) -> Tensor:
        pairs = [
            (out, probe.to(out))
            for out, probe in zip(outputs, error_norm.probe(seed), strict=True)
            if out.requires_grad
        ]
        if not pairs:
            return torch.zeros(len(amounts), len(schemes), dtype=torch.float64)
        tensors, probes = zip(*pairs, strict=True)
        found = torch.autograd.grad(tensors, list(amounts.values()), probes, retain_graph=True, materialize_grads=True)
        return torch.stack(found)

    return dict(zip(amounts, torch.stack(ranks.map("probing sensitivity", respond, seeds), 1), strict=True))
