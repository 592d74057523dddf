"""First-order sensitivity: each local error's inner product with the output's vector-Jacobian product.

One backward pass for each random probe serves every layer and format at once. The passes run in FP32 on the weights
as they are: a Jacobian needs two good digits, while the errors that it carries were taken against FP64.

The mean square of those inner products is the squared error, and 16 probes are within about 18% of it. A costly model
gets fewer, and each then also gives a *size*, which has the same mean square and far less spread. An input's rounding
is shared along a row of the result, and a weight's along a column. Other pairs of terms in the inner product are
independent, add only noise, and are left out of the size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.schemes import Scheme
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.capture.replay import Replay
from fplint.profiler.measure.corrections import Corrections, Group
from fplint.profiler.measure.error import ErrorNorm
from fplint.profiler.measure.local import LocalErrors
from fplint.profiler.ranks import Ranks

_FEWEST_PROBES, _ENOUGH_PROBES, _MOST_PROBES = 4, 16, 48
_SPARE_FLOPS = 2e11  # a model that is cheap to run gets as many as this buys
_MANY_OUTPUTS = 256  # with fewer, the error that a layer happens to cause is far from its typical size


@dataclass(frozen=True)
class Probes:
    seeds: Sequence[int]
    trust: Sequence[float]  # for each scheme, the weight of the inner products. The sizes have the rest

    @classmethod
    def chosen(cls, trace: Trace, error_norm: ErrorNorm, schemes: Sequence[Scheme], share: slice) -> "Probes":
        """Choose their number from the work and not from the clock, so that every run gives the same report."""
        # Low-bit plans rank hundreds of similar layers, which takes sizes and many of them.
        needs_many = sum(map(Tensor.numel, error_norm.reference)) < _MANY_OUTPUTS or any(s.is_low_bit for s in schemes)
        count = max(_ENOUGH_PROBES if needs_many else _FEWEST_PROBES, min(_MOST_PROBES, int(_SPARE_FLOPS / trace.work)))
        # Sizes miss an error that all elements share, such as a bias, so the inner products keep a part.
        trust = [0.0 if scheme.is_low_bit else min(count / _ENOUGH_PROBES, 1.0) for scheme in schemes]
        return cls(range(count)[share], trust)


@dataclass(frozen=True)
class Responses:
    """Holds how far each matmul's error moves the output along each probe."""

    by_matmul: Mapping[fx.Node, Tensor]  # as [probe, scheme, 2]: an inner product and a size
    trust: Tensor
    outputs: Sequence[Tensor]  # of the FP32 replay that was probed

    def errors(self, matmuls: Sequence[fx.Node]) -> list[float]:
        """Return the output's error under each scheme. The matmuls' errors may add up or cancel."""
        inner, sizes = torch.stack([self.by_matmul[node] for node in matmuls]).unbind(-1)
        squares = self.trust * inner.sum(0).square() + (1 - self.trust) * sizes.square().sum(0)
        return squares.mean(0).sqrt().nan_to_num(torch.inf, torch.inf).tolist()


class _Tap(torch.autograd.Function):
    """Passes the result on, and gives `respond(gradient)` as the gradient of `slot`."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, slot: Tensor, respond: Any) -> Tensor:
        ctx.respond = respond
        return result.view_as(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.respond(grad), None


def _respond(errors: Sequence[Tensor | None], trust: Sequence[float], is_conv: bool, grad: Tensor) -> Tensor:
    found = torch.zeros(len(errors), 2, dtype=torch.float64)
    for place, error in enumerate(errors):
        if error is not None and trust[place] == 1:
            found[place, 0] = grad.reshape(-1) @ error.reshape(-1).to(grad)
        elif error is not None:
            found[place, 0], found[place, 1] = _inner_and_size(error.to(grad).mul_(grad), is_conv)
    return found


def _inner_and_size(terms: Tensor, is_conv: bool) -> tuple[Tensor, Tensor]:
    if is_conv:  # a channel is a column, and each position of each sample a row
        rows, columns = terms.sum(1), terms.sum([0, *range(2, terms.dim())])
    else:
        terms = torch.atleast_2d(terms)
        rows, columns = terms.sum(-1), terms.sum(-2)
    by_row, by_column, alone = (torch.linalg.vector_norm(each).double() ** 2 for each in (rows, columns, terms))
    return rows.sum(), torch.maximum(by_row + by_column - alone, torch.minimum(by_row, by_column)).sqrt()


def responses(
    trace: Trace,
    error_norm: ErrorNorm,
    local: LocalErrors,
    schemes: Sequence[Scheme],
    corrections: Corrections,
    probes: Probes,
    ranks: Ranks,
) -> Responses:
    slots = {node: torch.zeros(len(schemes), 2, dtype=torch.float64, requires_grad=True) for node in trace.matmuls}
    replay = Replay(trace, [each.node for each in error_norm.judged], torch.float32)

    def tapped(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        result = replay.evaluate(node, args, kwargs)
        errors, group = local.tensors.pop(node), Group(info(node).site, local.measured[node].terms)
        for place, scheme in enumerate(schemes):
            if (group, scheme) in corrections and (error := errors[place]) is not None:
                errors[place] = corrections[group, scheme].excess(result).add_(error).bfloat16()
        respond = partial(_respond, errors, probes.trust, info(node).name.startswith("convolution"))
        out: Tensor = _Tap.apply(result, slots[node], respond)  # type: ignore[no-untyped-call]
        return out

    with torch.enable_grad():
        outputs = replay.run(tapped)

    def probe(seed: int) -> Tensor:
        signs = error_norm.probe(seed)
        pairs = [(out, each.to(out)) for out, each in zip(outputs, signs, strict=True) if out.requires_grad]
        if not pairs:
            return torch.zeros(len(slots), len(schemes), 2, dtype=torch.float64)
        tensors, weights = zip(*pairs, strict=True)
        found = torch.autograd.grad(tensors, list(slots.values()), weights, retain_graph=True, materialize_grads=True)
        return torch.stack(found)

    found = torch.stack(ranks.map("probing sensitivity", probe, probes.seeds), 1)
    trust = torch.tensor(probes.trust, dtype=torch.float64)
    return Responses(dict(zip(slots, found, strict=True)), trust, [each.detach() for each in outputs])
