"""Each layer's sensitivity: the model's error when that layer alone uses a format."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, fx

from fplint.domain.formats import FP32
from fplint.domain.gpus import Gpu
from fplint.domain.results import Role
from fplint.domain.schemes import (
    IN_FP32,
    Scheme,
)
from fplint.profiler.capture.graph import Trace, consumers, info, producer
from fplint.profiler.measure import adjoint
from fplint.profiler.measure.corrections import Corrections
from fplint.profiler.measure.exact import Replays
from fplint.profiler.measure.local import LocalErrors
from fplint.profiler.measure.reference import Reference
from fplint.profiler.ranks import Ranks

Table = dict[str, dict[Scheme, float]]  # by layer
Method = Literal["adjoint", "exact", "direct"]

_SPOT_FACTOR = 2.5  # how far an estimate may be from a replay of its layer
_WHOLE_FACTOR = 3.0  # how far the whole model's error may exceed what the estimates add up to
_NOISE = 16 * FP32.epsilon  # differences under this are the FP32 replay's own
# The backward ops of functions with a kink: a small error flips their masks, which no derivative shows.
_KINKS = ("threshold_backward", "leaky_relu_backward", "hardtanh_backward", "_prelu_kernel_backward", "max_pool")


@dataclass(frozen=True)
class Sensitivity:
    table: Table
    by_role: Mapping[str, Mapping[Role, Mapping[Scheme, float]]]
    method: Method
    why_direct: str = ""


@dataclass(frozen=True)
class SensitivityEstimator:
    reference: Reference
    local: LocalErrors
    schemes: Sequence[Scheme]
    gpu: Gpu
    corrections: Corrections
    ranks: Ranks
    # The real model's error with some layers in a format. A graph cannot replay a decision that went the other way.
    real_run_error: Callable[[Sequence[str], Scheme], float]

    def exact(self) -> Sensitivity:
        return Sensitivity(self._measure(self._replays(torch.float64), self.schemes), {}, "exact")

    def estimate(self, seeds: Sequence[int]) -> Sensitivity:
        """Estimate by adjoint probes, checked against replays. Where they do not hold, measure every layer."""
        trace = self.reference.trace
        if not trace.matmuls:
            return Sensitivity({}, {}, "adjoint")
        try:
            responses = adjoint.responses(
                trace, self.reference.error_norm, self.local, self.schemes, self.corrections, seeds, self.ranks
            )
        except RuntimeError as failure:
            reason = f"the model cannot be differentiated ({str(failure).splitlines()[0]})"
            return Sensitivity(self.exact().table, {}, "direct", reason)
        table = {layer: self._combine(responses, nodes) for layer, nodes in trace.layers.items()}
        by_role = {
            layer: {
                role: self._combine(responses, [node for node in nodes if role_of(trace, node) == role])
                for role in dict.fromkeys(role_of(trace, node) for node in nodes)
            }
            for layer, nodes in trace.layers.items()
        }
        narrow = [scheme for scheme in self.schemes if scheme is not IN_FP32]
        # FP32 replays are twice as fast, and exact enough beside a narrower format's error.
        replays = self._replays(torch.float32)
        self.ranks.announce("checking the estimates")
        # Low-bit errors together are too large to add up, and a replay for each layer is too slow to fall back on.
        checked = [scheme for scheme in narrow if not scheme.is_low_bit]
        if not (reason := self._why_first_order_fails(table, checked, replays)):
            return Sensitivity(table, by_role, "adjoint")
        for layer, measured in self._measure(replays, narrow).items():
            table[layer].update(measured)
            if "forward" not in by_role[layer]:
                continue
            # The backward pass is linear, so whatever first order missed belongs to the forward one.
            backward = [errors for role, errors in by_role[layer].items() if role != "forward"]
            for scheme, error in measured.items():
                rest = error**2 - sum(errors[scheme] ** 2 for errors in backward)
                by_role[layer]["forward"][scheme] = math.sqrt(rest) if rest > 0 else by_role[layer]["forward"][scheme]
        return Sensitivity(table, by_role, "direct", reason)

    def _replays(self, dtype: torch.dtype) -> Replays:
        return Replays(self.reference.trace, self.reference.error_norm, self.gpu, self.corrections, dtype)

    def _combine(self, responses: Mapping[fx.Node, Tensor], nodes: Sequence[fx.Node]) -> dict[Scheme, float]:
        # A layer's calls may add up or cancel. Responses to a low-bit scheme are sizes, and have no sign.
        stacked, are_sizes = (
            torch.stack([responses[node] for node in nodes]),
            [each.is_low_bit for each in self.schemes],
        )
        squares = torch.where(torch.tensor(are_sizes), stacked.square().sum(0), stacked.sum(0).square())
        errors = squares.mean(0).sqrt().nan_to_num(math.inf)
        return {
            scheme: math.inf if any(self.local.measured[node].errors[scheme] == math.inf for node in nodes) else error
            for scheme, error in zip(self.schemes, errors.tolist(), strict=True)
            if scheme in self.local.measured[nodes[0]].errors
        }

    def _error(self, replays: Replays, layers: Sequence[str], scheme: Scheme) -> float:
        trace = self.reference.trace
        if trace.decides and scheme is not IN_FP32:
            return self.real_run_error(layers, scheme)
        return replays.error([node for layer in layers for node in trace.layers[layer]], scheme)

    def _measure(self, replays: Replays, schemes: Sequence[Scheme]) -> Table:
        layers = self.reference.trace.layers

        def row(name: str) -> dict[Scheme, float]:
            taken = self.local.measured[layers[name][0]].errors
            return {scheme: self._error(replays, [name], scheme) for scheme in schemes if scheme in taken}

        return dict(zip(layers, self.ranks.map("replaying layers", row, list(layers)), strict=True))

    def _why_first_order_fails(self, table: Table, schemes: Sequence[Scheme], replays: Replays) -> str:
        """Say why first order cannot be trusted on this model, or return "" if it can."""
        trace = self.reference.trace
        if not schemes:
            return ""
        if any(info(node).name.startswith(_KINKS) and "backward" in info(node).name for node in trace.steps):
            return "rounding flips ReLU or pooling masks in the backward pass"
        for scheme in schemes:
            lost = [layer for layer, row in table.items() if row[scheme] == math.inf]
            if any(
                all(self.local.measured[node].errors[scheme] < math.inf for node in trace.layers[name]) for name in lost
            ):
                return "the model's derivative is not finite on this input"
        by_precision = sorted(schemes, key=lambda scheme: scheme.coarsest.fineness)
        coarse, fine = by_precision[0], by_precision[-1]
        for scheme in dict.fromkeys((coarse, fine)):
            finite = [layer for layer, row in table.items() if row[scheme] < math.inf]
            expected = math.hypot(*(table[layer][scheme] for layer in finite))
            if finite and _WHOLE_FACTOR * expected + _NOISE < (whole := self._error(replays, finite, scheme)):
                return f"in {scheme.name} they add up to {expected:.1e}, but the whole model's error is {whole:.1e}"
        ranked = sorted((layer for layer in table if table[layer][coarse] < math.inf), key=lambda x: -table[x][coarse])
        for layer in (name for name in table if name in ranked[:2]):
            estimate, measured = table[layer][coarse], self._error(replays, [layer], coarse)
            if max(estimate, measured) > _SPOT_FACTOR * min(estimate, measured) + _NOISE:
                return f"in {coarse.name} layer {layer!r} was estimated at {estimate:.1e}, but measures {measured:.1e}"
        return ""


def role_of(trace: Trace, node: fx.Node) -> Role:
    """Return the matmul's role. It gives a weight's gradient if no weight goes in, and only sums follow it."""
    if not info(node).site.backward:
        return "forward"
    if info(node).name == "convolution_backward":
        return "input-gradient" if node.args[10][0] else "weight-gradient"  # type: ignore[index]
    if info(node).fused or any(producer(source) in trace.weights for source in node.all_input_nodes):
        return "input-gradient"
    pending = [node]
    while pending:
        users = list(consumers(pending.pop()))
        if any(info(user).name != "add" for user in users):
            return "input-gradient"
        pending.extend(users)
    return "weight-gradient"
