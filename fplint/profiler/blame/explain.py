"""Explaining one run of a profile: its lines' shares on the worst batch, and a repair that holds on every batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, fx

from fplint.domain import hazards as kinds
from fplint.domain.blame import Blame, Place, Repair
from fplint.domain.recipes import RECIPES
from fplint.domain.wording import count
from fplint.profiler.blame import attribution, lines
from fplint.profiler.blame.attribution import Attribution
from fplint.profiler.blame.edits import edit_for
from fplint.profiler.blame.originals import originals_of
from fplint.profiler.blame.regions import needed_parts, ranked_parts, width, within_limits
from fplint.profiler.blame.repair import Parts, RepairSearch
from fplint.profiler.blame.sweep import Shares, Sweep
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.hazards.faults import op_name
from fplint.profiler.hazards.seen import Seen
from fplint.profiler.measure.judged import JudgedOutput
from fplint.profiler.measure.reference import Reference
from fplint.profiler.measure.region import Region
from fplint.profiler.measure.trial import INPUT, Trial
from fplint.profiler.measure.verify import PlanResult, Verifier
from fplint.profiler.ranks import Ranks

_CLEAR_OF_FP32 = 100  # an error this many times FP32's is replayed in FP32, which is twice as fast
_IN_THE_OUTPUT = (kinds.LOST_SPREAD, kinds.TIED_SCORES)


@dataclass(frozen=True)
class Explainer:
    verifier: Verifier  # whose runner gave the result
    result: PlanResult
    budget: float
    fp32_error: float  # the least error that the model has, in FP32 or as it is written

    @cached_property
    def _worst(self) -> tuple[Trial, Reference]:
        def badness(pair: tuple[Trial, Reference]) -> tuple[bool, bool, float]:
            run = pair[0].run
            return run.error > self.budget, bool(run.ranges.overflow or run.damage), run.error

        return max(zip(self.result.trials, self.verifier.references, strict=True), key=badness)

    @property
    def _is_autocast(self) -> bool:
        return RECIPES[self.result.plan.recipe].kind == "autocast"

    @cached_property
    def _damage(self) -> Seen | None:
        """The hazard for which a run is refused although its error is within the budget. The shares are then of it."""
        run = self._worst[0].run
        return run.damage[0] if run.damage and run.error <= self.budget else None

    @cached_property
    def found(self) -> tuple[Attribution, str]:
        """The ops' shares, and what they are shares of."""
        (trial, reference), runner = self._worst, self.verifier.runner
        recording = runner.record(self.result.plan, reference, trial.loss_scale)
        trace = recording.trace
        originals, names = originals_of(trace, recording.outside, reference.trace)
        judged = [_node_of(each, trace) for each in reference.error_norm.judged]
        damaged = [node for node in trace.steps if self._damage and info(node).site == self._damage.site]
        damaged = [node for node in damaged if info(node).shape is not None]
        outputs = [*filter(None, judged), *trace.outputs.values()]
        is_clear = _CLEAR_OF_FP32 * self.fp32_error < trial.run.error
        sweep = Sweep(trace, originals, [*outputs, *damaged], torch.float32 if is_clear else torch.float64)
        fault = sweep.faults.first(outputs)
        if trial.run.ranges.overflow and trial.run.error <= self.budget:
            fault = sweep.faults.first()
        elif trial.run.error < math.inf:
            fault = None
        shares, what = (
            (attribution.of_fault(sweep, fault), "NaN or infinity") if fault else self._shares(sweep, damaged)
        )
        return Attribution(sweep, shares, fault, trial.run.schemes, names, originals, self._is_autocast), what

    def _shares(self, sweep: Sweep, damaged: Sequence[fx.Node]) -> tuple[Shares, str]:
        trial, reference = self._worst
        drifting = [node for node in damaged if sweep.drift(node).any()]
        flipped = [node for node in (drifting or sweep.flips) if node in sweep.flips]
        if trial.run.has_other_shape or (self._damage and self._damage.kind not in _IN_THE_OUTPUT and drifting):
            nodes = [node for node in flipped if _op_of(node) == _op_of(flipped[0])]
            drifts = {node: sweep.drifts[node] for node in nodes} or {node: sweep.drift(node) for node in drifting[-1:]}
            what = f"error in {op_name(next(iter(drifts)))}" if drifts else "error"
            return sweep.shares(sweep.weights_along(drifts)), what
        error_norm, scale = reference.error_norm, trial.loss_scale / self.verifier.runner.task.loss_scale
        nodes_or_none = [_node_of(each, sweep.trace) for each in error_norm.judged]
        pairs = list(zip(nodes_or_none, error_norm.reference, strict=True))
        found = [_unscaled(sweep.narrow[node], scale) if node else exact for node, exact in pairs]
        weights, what = error_norm.weights(found), "error"
        if self._damage and self._damage.kind is kinds.LOST_SPREAD:
            weights = [_by_spread(ours, exact) for ours, exact in zip(found, error_norm.reference, strict=True)]
            what = "error in the spread"
        by_node: dict[fx.Node, Tensor] = {}
        for (node, _), weight in zip(pairs, weights, strict=True):
            if node and (info(node).floating or node in sweep.flips):
                by_node[node] = by_node[node] + weight if node in by_node else weight
        expected = {node: _unscaled(each, 1 / scale) for node, each in pairs if node}
        return attribution.of_outputs(sweep, by_node, expected), what

    def blame(self, reruns: int) -> Blame:
        """Return the explanation. A repair is searched for with up to this many runs of the model."""
        found, what = self.found
        ranked = lines.ranked(found)
        blame = Blame(self.result.error, what, ranked, found.total, tuple(lines.notes(found)))
        if replace(self.result, refusal=None).holds(self.budget) or not reruns:
            return blame
        run, dtype = self._worst[0].run, width(found)
        known = [each.site for each in run.damage] + [each.site for each in run.ranges.extremes]
        if reruns == 2 and found.is_trusted and not found.fault and not self._one_line_may_do(found):
            reruns = 1  # the first of the two would try that line
        search = RepairSearch(lambda parts: self._rerun(self._region(parts), [self._worst[1]]), self.budget, reruns)
        needed = needed_parts(found, dtype)
        ranking = dict.fromkeys((*needed, *ranked_parts(found, dtype, known)))
        parts = search.smallest(within_limits(list(ranking), found), needed)
        if search.reruns <= 0:
            runs, better = count(len(search.tried), "run"), "a smaller one" if parts else "one"
            note = f"The search for a repair stopped after {runs}, and may have missed {better}."
            blame = replace(blame, notes=(*blame.notes, note))
        if parts and len(self.verifier.references) > 1:
            search.tried[parts] = self._rerun(self._region(parts), self.verifier.references)
        if parts and search.tried[parts].holds(self.budget):
            return replace(blame, repair=self._repair(parts, search.tried[parts]))
        closest = search.closest()
        if closest and search.tried[closest].error < 0.8 * self.result.error:
            return replace(blame, closest=self._repair(closest, search.tried[closest]))
        return blame

    def _one_line_may_do(self, found: Attribution) -> bool:
        """Whether the error may be within the budget without the worst line's share. Shares are of its square."""
        return (1 - max(found.by_line.values(), default=0.0)) * self.result.error**2 <= self.budget**2

    def _region(self, parts: Parts) -> Region:
        found = self.found[0]
        constants = found.sweep.trace.constants
        literals = [(constants[node], exact) for node, exact in found.rounded.items() if node not in found.names]
        sites = frozenset(part.line for part in parts if not part.tensors)
        return Region(sites, width(found), frozenset(name for part in parts for name in part.tensors), literals)

    def _rerun(self, region: Region, references: Sequence[Reference]) -> PlanResult:
        runner = replace(self.verifier.runner, region=region, metric=None)
        verifier = Verifier(runner, references, len(references), Ranks(self.verifier.ranks.progress))
        return verifier.verify([self.result.plan], "trying a repair")[0]

    def _repair(self, parts: Parts, result: PlanResult) -> Repair:
        region = self._region(parts)
        places = sorted((site.file, site.line) for site in region.lines if site.file and site.line)
        tensors = sorted(name for name in region.tensors if not name.startswith(INPUT))
        return Repair(
            tuple(Place(*each) for each in places),
            result.error,
            edit_for(region, under_autocast=self._is_autocast),
            tuple(tensors),
        )


def _op_of(node: fx.Node) -> tuple[str, object]:
    return info(node).name, info(node).site


def _node_of(judged: JudgedOutput, trace: Trace) -> fx.Node | None:
    """Return the node of another run that stands for the judged one, if it has one of the same shape."""
    node: object = trace.outputs.get(judged.name)
    if judged.entering:
        op_id, place = judged.entering
        node = next((each.args[place] for each in trace.steps if info(each).id == op_id), None)
    return node if isinstance(node, fx.Node) and info(node).shape == info(judged.node).shape else None


def _unscaled(tensor: Tensor, loss_scale: float) -> Tensor:
    tensor = tensor.to_dense()
    return tensor if loss_scale == 1 else tensor.double() / loss_scale


def _by_spread(found: Tensor, exact: Tensor) -> Tensor:
    """Return the weights that measure each column's error against its spread over the rows."""
    axes = [axis for axis, size in enumerate(exact.shape) if size > 1]
    rows, error = axes[:-1] or axes, found.to(exact) - exact
    return ((error - error.mean(rows, keepdim=True)) / exact.var(rows, keepdim=True)).nan_to_num(0, 0, 0)
