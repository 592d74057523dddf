"""Passing the blame for an op's result on to its operands.

A value's drift is how far the narrow run has moved it from its exact value. Its weight says how much each element's
drift adds to the output's error. A pullback turns the result's weight into the operands', so that weight times drift
keeps its sum. A derivative does that only for a small drift and a smooth op.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from fplint.numerics.magnitudes import norm
from fplint.ops.private import tree_leaves
from fplint.profiler.capture.graph import info
from fplint.profiler.capture.replay import Replay, Values

Weight = Tensor | dict[int, Tensor]  # by place, for an op with several results

_LINEAR = frozenset({"add", "sub", "rsub", "neg", "cat", "stack"})
_COMPRESSED = 2**16  # elements, from which an error is kept in bf16


class Pullback(Protocol):
    def __call__(self, weight: Weight) -> Mapping[fx.Node, Weight]: ...


def evaluate(replay: Replay, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    return replay.evaluate(node, *fx.node.map_arg((node.args, node.kwargs), values.__getitem__))


def difference(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Subtract in this float dtype, or its complex form. What is not finite counts as 0, so that sums stay finite."""
    if not (left.is_floating_point() or left.is_complex()):
        return (left.long() - right.long()).to(dtype)
    dtype = dtype.to_complex() if left.is_complex() else dtype
    left, right = left.to(dtype), right.to(dtype)
    found = left - right
    return found if found.sum().isfinite() else (_finite(left) - _finite(right)).nan_to_num(0, 0, 0)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.where(tensor.isfinite(), 0)


def compressed(error: Tensor) -> Tensor:
    return error.bfloat16() if error.numel() >= _COMPRESSED and not error.is_complex() else error


def inner(weight: Tensor, drift: Tensor) -> float:
    return float(torch.vdot(weight.reshape(-1), drift.reshape(-1).to(weight.dtype)).real)


def along(drift: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weight under which this drift counts as 1."""
    size = norm(drift) or 1.0
    return drift.to(drift.dtype if drift.is_complex() else dtype) / size / size


def is_complex(node: fx.Node) -> bool:
    return (dtype := info(node).dtype) is not None and dtype.is_complex


def is_linear(node: fx.Node) -> bool:
    if info(node).name == "_to_copy" or node.target is torch.ops.aten.view.dtype:
        return False
    return info(node).moves or info(node).name in _LINEAR


def _gradients(outputs: Any, weight: Weight, leaves: Mapping[fx.Node, Tensor]) -> dict[fx.Node, Tensor]:
    pairs = [(outputs, weight)] if isinstance(weight, Tensor) else [(outputs[at], each) for at, each in weight.items()]
    pairs = [(output, each.to(output.dtype)) for output, each in pairs if output.requires_grad]
    if not pairs:
        return {}
    found = torch.autograd.grad([x for x, _ in pairs], list(leaves.values()), [x for _, x in pairs], allow_unused=True)
    return {node: each for node, each in zip(leaves, found, strict=True) if each is not None}


@dataclass(frozen=True)
class LinearPullback:
    """Serves views, copies and sums, whose derivative needs none of their values."""

    replay: Replay
    node: fx.Node
    drifting: Sequence[fx.Node]

    def __call__(self, weight: Weight) -> Mapping[fx.Node, Weight]:
        node, like = self.node, tree_leaves(weight)[0]
        if info(node).name == "getitem":
            return {self.drifting[0]: {node.args[1]: like}}  # type: ignore[dict-item]

        def blank(source: fx.Node) -> Tensor:
            dtype = self.replay.dtype.to_complex() if is_complex(source) else self.replay.dtype
            return torch.zeros((), dtype=dtype, device=like.device).expand(info(source).shape or ())

        blanks = {source: blank(source) for source in node.all_input_nodes}
        with torch.enable_grad():
            leaves = {source: blanks[source].requires_grad_() for source in self.drifting}
            return _gradients(evaluate(self.replay, node, blanks), weight, leaves)


@dataclass(frozen=True)
class SecantPullback:
    """Serves elementwise ops by their true change over each operand's drift, across jumps, kinks and poles too."""

    slopes: Mapping[fx.Node, Tensor | None]  # None for 1

    def __call__(self, weight: Weight) -> Mapping[fx.Node, Weight]:
        assert isinstance(weight, Tensor)
        return {
            source: weight if slope is None else (weight * slope).sum_to_size(info(source).shape or ())
            for source, slope in self.slopes.items()
        }


@dataclass(frozen=True)
class MidpointPullback:
    """Serves any other op by its derivative halfway along the drift, which is exact for a product.

    What that leaves out, such as a flipped choice, or all of an op that has no derivative, is charged to the drift
    of the operands as a whole.
    """

    replay: Replay
    node: fx.Node
    operands: Values  # in the narrow run
    drifts: Mapping[fx.Node, Tensor]
    carried: Mapping[int, Tensor]  # how far those drifts moved each result

    def __call__(self, weight: Weight) -> Mapping[fx.Node, Weight]:
        weights = {0: weight} if isinstance(weight, Tensor) else weight
        owed = sum(inner(each, self.carried[at]) for at, each in weights.items() if at in self.carried)
        found = self._derivative(weight)
        rest = owed - sum(inner(each, self.drifts[source]) for source, each in found.items())
        if abs(rest) <= 1e-3 * abs(owed):
            return found
        charged = self._to_charge(found)
        total = sum(inner(each, self.drifts[source]) for source, each in charged.items())
        if total:
            found |= {source: found.get(source, 0) + each * (rest / total) for source, each in charged.items()}
        return found

    def _derivative(self, weight: Weight) -> dict[fx.Node, Tensor]:
        floats = [source for source in self.drifts if info(source).floating]
        with torch.enable_grad(), suppress(RuntimeError):
            leaves = {
                source: torch.sub(self.replay.widen(self.operands[source]), self.drifts[source], alpha=0.5)
                for source in floats
            }
            leaves = {source: each.requires_grad_() for source, each in leaves.items()}
            found = _gradients(evaluate(self.replay, self.node, self.operands | leaves), weight, leaves)
            return {source: each if each.sum().isfinite() else _finite(each) for source, each in found.items()}
        return {}

    def _to_charge(self, found: Mapping[fx.Node, Tensor]) -> dict[fx.Node, Tensor]:
        """Return weights for what the derivative misses: on flipped indices, or else most where it is largest."""
        dtype = self.replay.dtype
        if flipped := [source for source in self.drifts if not info(source).floating]:
            return {source: along(self.drifts[source], dtype) for source in flipped}
        effect = max((norm(each * self.drifts[source]) for source, each in found.items()), default=0.0)
        if effect:
            return {source: (each / effect).abs().square() * self.drifts[source] for source, each in found.items()}
        sizes = {source: norm(_finite(self.replay.widen(self.operands[source]))) for source in self.drifts}
        return {
            source: along(drift, dtype) * (norm(drift) / max(sizes[source], norm(drift))) ** 2
            for source, drift in self.drifts.items()
        }
