"""Each layer's sensitivity: the model's error when that layer alone uses a format."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, fx

from fplint.domain.errors import shortage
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
ByRole = Mapping[str, Mapping[Role, dict[Scheme, float]]]
Method = Literal["adjoint", "exact", "direct"]

_SPARE_FLOPS = 5e11  # for replays, where first order fails
_FEWEST_GROUPS = 3
_QUICK_RUN = 5e10  # FLOPs. A real run takes five times as long as a replay
_SPOT_FACTOR = 2.5  # how far an estimate may be from a replay of its layer
_WHOLE_FACTOR = 3.0  # how far the whole model's error may exceed what the estimates add up to
_NOISE = 16 * FP32.epsilon  # differences under this are the FP32 replay's own
# The backward ops of functions with a kink: a small error flips their masks, which no derivative shows.
_KINKS = ("threshold_backward", "leaky_relu_backward", "hardtanh_backward", "_prelu_kernel_backward", "max_pool")


@dataclass(frozen=True)
class Sensitivity:
    table: Table
    by_role: ByRole
    method: Method
    why_direct: str = ""
    groups: int | None = None  # in which the layers were measured, if not one by one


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
        layers = [[name] for name in self.reference.trace.layers]
        rows = self._measure(self._replays(), layers, self.schemes)
        return Sensitivity({name: row for (name,), row in zip(layers, rows, strict=True)}, {}, "exact")

    def estimate(self, probes: adjoint.Probes) -> Sensitivity:
        """Estimate by adjoint probes, checked against replays. Where they do not hold, measure the layers."""
        trace = self.reference.trace
        if not trace.matmuls:
            return Sensitivity({}, {}, "adjoint")
        try:
            responses = adjoint.responses(
                trace, self.reference.error_norm, self.local, self.schemes, self.corrections, probes, self.ranks
            )
        except RuntimeError as failure:
            if shortage(failure):
                raise
            reason = f"the model cannot be differentiated ({str(failure).splitlines()[0]})"
            return self._direct(self._local_errors(), {}, self._replays(), self.schemes, reason)
        table = {layer: self._row(responses, nodes) for layer, nodes in trace.layers.items()}
        roles = {node: role_of(trace, node) for node in trace.matmuls}
        by_role = {
            layer: {
                role: self._row(responses, [node for node in nodes if roles[node] == role])
                for role in dict.fromkeys(roles[node] for node in nodes)
            }
            for layer, nodes in trace.layers.items()
        }
        narrow = [scheme for scheme in self.schemes if scheme is not IN_FP32]
        # FP32 replays are twice as fast, and exact enough beside a narrower format's error.
        replays = self._replays(responses.outputs)
        self.ranks.announce("checking the estimates")
        # Low-bit errors together are too large to add up, and a replay for each layer is too slow to fall back on.
        checked = [scheme for scheme in narrow if not scheme.is_low_bit]
        if reason := self._why_first_order_fails(table, checked, replays):
            return self._direct(table, by_role, replays, narrow, reason)
        return Sensitivity(table, by_role, "adjoint")

    def _direct(
        self, table: Table, by_role: ByRole, replays: Replays, schemes: Sequence[Scheme], reason: str
    ) -> Sensitivity:
        """Correct the estimates by replays: of each layer if that is quick, and else of runs of neighbouring layers."""
        layers, local = list(table), self._local_errors()
        count = min(len(layers), max(_FEWEST_GROUPS, int(_SPARE_FLOPS / self.reference.trace.work / len(schemes))))
        groups = [layers[at * len(layers) // count : (at + 1) * len(layers) // count] for at in range(count)]
        for group, measured in zip(groups, self._measure(replays, groups, schemes), strict=True):
            for scheme, error in measured.items():
                takers = self._takers(group, scheme)
                guesses = ([each[layer][scheme] for layer in takers] for each in (table, local))
                parts = next((each for each in guesses if 0 < math.hypot(*each) < math.inf), [1.0] * len(takers))
                for layer, part in zip(takers, parts, strict=True):
                    table[layer][scheme] = error if error == math.inf else error * part / math.hypot(*parts)
        for layer, roles in by_role.items():
            # The backward pass is linear, so whatever first order missed belongs to the forward one.
            backward = [errors for role, errors in roles.items() if role != "forward"]
            for scheme in roles.get("forward", {}).keys() & schemes:
                if (rest := table[layer][scheme] ** 2 - sum(errors[scheme] ** 2 for errors in backward)) > 0:
                    roles["forward"][scheme] = math.sqrt(rest)
        return Sensitivity(table, by_role, "direct", reason, count if count < len(layers) else None)

    def _local_errors(self) -> Table:
        """Return each layer's largest relative error of its own, which is a guess where there is no derivative."""
        calls = {
            layer: [self.local.measured[node] for node in nodes] for layer, nodes in self.reference.trace.layers.items()
        }
        return {
            layer: {scheme: max(call.errors[scheme] / (call.norm or 1) for call in each) for scheme in each[0].errors}
            for layer, each in calls.items()
        }

    def _replays(self, in_fp32: Sequence[Tensor] | None = None) -> Replays:
        return Replays(self.reference.trace, self.reference.error_norm, self.gpu, self.corrections, in_fp32)

    def _row(self, responses: adjoint.Responses, nodes: Sequence[fx.Node]) -> dict[Scheme, float]:
        return {
            scheme: math.inf if self._overflows(nodes, scheme) else error
            for scheme, error in zip(self.schemes, responses.errors(nodes), strict=True)
            if scheme in self.local.measured[nodes[0]].errors
        }

    def _overflows(self, nodes: Sequence[fx.Node], scheme: Scheme) -> bool:
        return any(self.local.measured[node].errors[scheme] == math.inf for node in nodes)

    def _takers(self, layers: Sequence[str], scheme: Scheme) -> list[str]:
        """Return the layers that can take the scheme. Of several, one that overflows would hide the others' errors."""
        nodes = self.reference.trace.layers
        takers = [layer for layer in layers if scheme in self.local.measured[nodes[layer][0]].errors]
        return [layer for layer in takers if len(layers) == 1 or not self._overflows(nodes[layer], scheme)]

    def _error(self, replays: Replays, layers: Sequence[str], scheme: Scheme) -> float:
        trace = self.reference.trace
        if trace.decides and scheme is not IN_FP32 and trace.work < _QUICK_RUN:
            return self.real_run_error(layers, scheme)
        return replays.error([node for layer in layers for node in trace.layers[layer]], scheme)

    def _measure(
        self, replays: Replays, groups: Sequence[Sequence[str]], schemes: Sequence[Scheme]
    ) -> list[dict[Scheme, float]]:
        def row(group: Sequence[str]) -> dict[Scheme, float]:
            return {
                each: self._error(replays, layers, each) for each in schemes if (layers := self._takers(group, each))
            }

        return self.ranks.map("replaying layers", row, groups)

    def _why_first_order_fails(self, table: Table, schemes: Sequence[Scheme], replays: Replays) -> str:
        """Say why first order cannot be trusted on this model, or return "" if it can."""
        trace = self.reference.trace
        if not schemes:
            return ""
        if any(info(node).name.startswith(_KINKS) and "backward" in info(node).name for node in trace.steps):
            return "rounding flips ReLU or pooling masks in the backward pass"
        for scheme in schemes:
            lost = [layer for layer, row in table.items() if row[scheme] == math.inf]
            if not all(self._overflows(trace.layers[layer], scheme) for layer in lost):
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
