"""Splitting a recorded run's error among its ops, or tracing its NaN to one of them."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from fplint.domain.formats import Format
from fplint.domain.schemes import IN_FP32, Scheme
from fplint.numerics.rounding import format_of
from fplint.ops.sites import Site
from fplint.profiler.blame.pullbacks import difference, inner
from fplint.profiler.blame.sweep import Shares, Sweep
from fplint.profiler.capture.graph import info
from fplint.profiler.hazards.faults import Fault

_TOLERANCE = 0.1  # how far from 1 the shares may sum
_MUCH = 0.3
_CANCELLING = 10.0  # shares whose sizes add up to more than this mostly cancel, and rank nothing


@dataclass(frozen=True)
class Attribution:
    sweep: Sweep
    shares: Shares  # where there is a fault, of the error that made its operand invalid, as 0 is for `log`
    fault: Fault | None = None
    schemes: Mapping[Site, Collection[Scheme]] = field(default_factory=dict)  # in which each line's matmuls ran
    names: Mapping[fx.Node, str] = field(default_factory=dict)  # of the weights, buffers and inputs
    rounded: Mapping[fx.Node, Tensor] = field(default_factory=dict)  # the exact values of the rounded constants
    under_autocast: bool = False

    def format_of(self, node: fx.Node) -> Format:
        """Return the format that a floating node's op rounds to. For FP32 matmuls that may be TF32."""
        dtype = (info(node).dtype or torch.float32).to_real()
        ran_in = [each for each in self.schemes.get(info(node).site, ()) if each is not IN_FP32]
        multiplies = info(node).matmul or info(node).name == "getitem"
        return ran_in[0].coarsest if ran_in and multiplies and dtype == torch.float32 else format_of(dtype)

    @property
    def cancellation(self) -> fx.Node | None:
        """The subtraction of nearly equal numbers that much of the error passes through, if there is one."""
        return first_major({node: share for node, (share, _) in self.shares.cancelled.items()})

    @property
    def total(self) -> float:
        return 1.0 if self.fault else sum(self.shares.own.values())

    @property
    def by_line(self) -> dict[Site, float]:
        found: dict[Site, float] = defaultdict(float)
        for node, share in self.shares.own.items():
            found[info(node).site.source_line] += share
        return found

    @property
    def is_trusted(self) -> bool:
        if self.fault:
            return True
        return abs(self.total - 1) <= _TOLERANCE and sum(map(abs, self.by_line.values())) <= _CANCELLING


def first_major(shares: Mapping[fx.Node, float]) -> fx.Node | None:
    """Return the first op that much of the error passes through."""
    return next((node for node in reversed(list(shares)) if shares[node] >= _MUCH), None)


def of_fault(sweep: Sweep, fault: Fault) -> Shares:
    """Split the error in the operands that made the op fail."""
    drifts = {node: drift for node, drift in sweep.at_poles.get(fault.node, {}).items() if drift.any()}
    return sweep.shares(sweep.weights_along(drifts))


def of_outputs(sweep: Sweep, weights: Mapping[fx.Node, Tensor], reference: Mapping[fx.Node, Tensor]) -> Shares:
    """Split the outputs' error against the reference, as these weights measure it."""

    def weighted(values: Mapping[fx.Node, Tensor]) -> float:
        return sum(
            inner(each, difference(values[node].to_dense(), reference[node], each.dtype.to_real()))
            for node, each in weights.items()
        )

    total = weighted(sweep.narrow)
    if not total:
        return Shares({}, {}, {})
    scaled = {node: each / total for node, each in weights.items()}
    # A replay cannot take the other branch of a Python `if`. So the error that it lacks goes to the flipped choices.
    if sweep.trace.decides and (choices := _first_flips(sweep)):
        drifts = {node: sweep.drifts[node] for node in choices}
        scaled |= sweep.weights_along(drifts, weighted(sweep.exact) / total)
    return sweep.shares(scaled)


def _first_flips(sweep: Sweep) -> list[fx.Node]:
    def takes_floats(node: fx.Node) -> bool:
        return any(info(source).floating or info(source).shape is None for source in node.all_input_nodes)

    return list(filter(takes_floats, sweep.flips))
