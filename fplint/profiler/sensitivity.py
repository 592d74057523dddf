"""Each layer's sensitivity: the model's error when that layer alone uses a format."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, fx

from fplint.domain.formats import FP32, Format
from fplint.domain.gpus import Gpu
from fplint.domain.results import Role
from fplint.profiler import adjoint
from fplint.profiler.exact import Replays
from fplint.profiler.graph import Trace, consumers, info, origin
from fplint.profiler.hardware import Corrections
from fplint.profiler.local import LocalErrors
from fplint.profiler.reference import Reference
from fplint.profiler.team import Team

Table = dict[str, dict[Format, float]]  # by layer
Method = Literal["adjoint", "exact", "direct"]

_SPOT_FACTOR = 2.5  # how far an estimate may be from a replay of its layer
_WHOLE_FACTOR = 3.0  # how far the whole model's error may exceed what the estimates add up to
_NOISE = 16 * FP32.epsilon  # differences under this are the FP32 replay's own
# The backward ops of functions with a kink: a small error flips their masks, which no derivative shows.
_KINKS = ("threshold_backward", "leaky_relu_backward", "hardtanh_backward", "_prelu_kernel_backward", "max_pool")


@dataclass(frozen=True)
class Sensitivity:
    table: Table
    by_role: Mapping[str, Mapping[Role, Mapping[Format, float]]]
    method: Method
    why_direct: str = ""


@dataclass(frozen=True)
class Measurer:
    reference: Reference
    local: LocalErrors
    formats: Sequence[Format]
    gpu: Gpu
    corrections: Corrections
    team: Team
    # The real model's error with some layers in a format. A graph cannot replay a decision that went the other way.
    run_for_real: Callable[[Sequence[str], Format], float]

    def exact(self) -> Sensitivity:
        return Sensitivity(self._measure(self._replays(torch.float64), self.formats), {}, "exact")

    def estimate(self, seeds: Sequence[int]) -> Sensitivity:
        """By adjoint probes, checked against replays. Where they do not hold, every layer is measured."""
        trace = self.reference.trace
        try:
            responses = adjoint.responses(
                trace, self.reference.yardstick, self.local, self.formats, self.corrections, seeds, self.team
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
        narrow = [fmt for fmt in self.formats if fmt is not FP32]
        # FP32 replays are twice as fast, and exact enough beside a narrower format's error.
        replays = self._replays(torch.float32)
        self.team.announce("checking the estimates")
        if not (reason := self._doubt(table, narrow, replays)):
            return Sensitivity(table, by_role, "adjoint")
        for layer, measured in self._measure(replays, narrow).items():
            table[layer].update(measured)
            # The backward pass is linear, so whatever first order missed belongs to the forward one.
            backward = [errors for role, errors in by_role[layer].items() if role != "forward"]
            for fmt, error in measured.items() if "forward" in by_role[layer] else ():
                rest = error**2 - sum(errors[fmt] ** 2 for errors in backward)
                by_role[layer]["forward"][fmt] = math.sqrt(rest) if rest > 0 else by_role[layer]["forward"][fmt]
        return Sensitivity(table, by_role, "direct", reason)

    def _replays(self, dtype: torch.dtype) -> Replays:
        return Replays(self.reference.trace, self.reference.yardstick, self.gpu, self.corrections, dtype)

    def _combine(self, responses: Mapping[fx.Node, Tensor], nodes: Sequence[fx.Node]) -> dict[Format, float]:
        errors = torch.stack([responses[node] for node in nodes]).sum(0).square().mean(0).sqrt().nan_to_num(math.inf)
        return {
            fmt: math.inf if any(self.local.measured[node].errors[fmt] == math.inf for node in nodes) else error
            for fmt, error in zip(self.formats, errors.tolist(), strict=True)
        }

    def _error(self, replays: Replays, layers: Sequence[str], fmt: Format) -> float:
        trace = self.reference.trace
        if trace.decides and fmt is not FP32:
            return self.run_for_real(layers, fmt)
        return replays.error([node for layer in layers for node in trace.layers[layer]], fmt)

    def _measure(self, replays: Replays, formats: Sequence[Format]) -> Table:
        layers = list(self.reference.trace.layers)
        rows = self.team.map(
            "replaying layers", lambda name: [self._error(replays, [name], fmt) for fmt in formats], layers
        )
        return {layer: dict(zip(formats, row, strict=True)) for layer, row in zip(layers, rows, strict=True)}

    def _doubt(self, table: Table, formats: Sequence[Format], replays: Replays) -> str:
        """Why first order cannot be trusted on this model, if it cannot."""
        trace = self.reference.trace
        if not formats:
            return ""
        if any(info(node).name.startswith(_KINKS) and "backward" in info(node).name for node in trace.steps):
            return "rounding flips ReLU or pooling masks in the backward pass"
        for fmt in formats:
            lost = [layer for layer, row in table.items() if row[fmt] == math.inf]
            if any(
                all(self.local.measured[node].errors[fmt] < math.inf for node in trace.layers[name]) for name in lost
            ):
                return "the model's derivative is not finite on this input"
        coarse, fine = min(formats, key=_fineness), max(formats, key=_fineness)
        for fmt in dict.fromkeys((coarse, fine)):
            finite = [layer for layer, row in table.items() if row[fmt] < math.inf]
            expected = math.hypot(*(table[layer][fmt] for layer in finite))
            if finite and _WHOLE_FACTOR * expected + _NOISE < (whole := self._error(replays, finite, fmt)):
                return f"in {fmt.name} they add up to {expected:.1e}, but the whole model's error is {whole:.1e}"
        ranked = sorted((layer for layer in table if table[layer][coarse] < math.inf), key=lambda x: -table[x][coarse])
        for layer in (name for name in table if name in ranked[:2]):
            estimate, measured = table[layer][coarse], self._error(replays, [layer], coarse)
            if max(estimate, measured) > _SPOT_FACTOR * min(estimate, measured) + _NOISE:
                return f"in {coarse.name} layer {layer!r} was estimated at {estimate:.1e}, but measures {measured:.1e}"
        return ""


def _fineness(fmt: Format) -> tuple[int, int]:
    return fmt.fraction_bits, -fmt.min_exponent


def role_of(trace: Trace, node: fx.Node) -> Role:
    """A backward product gives a weight's gradient if no weight goes in, and only sums lie between it and an output."""
    if not info(node).site.backward:
        return "forward"
    if info(node).name == "convolution_backward":
        return "input-gradient" if node.args[10][0] else "weight-gradient"  # type: ignore[index]
    if info(node).fused or any(origin(source) in trace.weights for source in node.all_input_nodes):
        return "input-gradient"
    pending = [node]
    while pending:
        users = list(consumers(pending.pop()))
        if any(info(user).name != "add" for user in users):
            return "input-gradient"
        pending.extend(users)
    return "weight-gradient"
