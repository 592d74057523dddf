"""Searching for the fastest plan within the budget. A plan counts only once a real run has verified it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from fplint.domain.formats import FP16
from fplint.domain.gpus import Gpu
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.schemes import (
    IN_FP32,
    IN_FP64,
    IN_TF32,
    Scheme,
)
from fplint.profiler.measure.cost import MatmulWork
from fplint.profiler.measure.sensitivity import Table
from fplint.profiler.measure.verify import PlanResult
from fplint.profiler.plan import knapsack
from fplint.profiler.plan.knapsack import TIE, Option

# Overrides are fitted to the inputs at hand, so they must leave room for others: this share of the budget is theirs.
MARGIN = 0.8
_TRIES = 4  # for each recipe
_SIBLING_HEADROOM = 256  # a layer of Flan-T5-small peaks 75 times higher on one text than on another


@dataclass(frozen=True)
class Planner:
    sensitivity: Table
    peaks: Mapping[str, float]  # by layer
    quantisable: Collection[str]
    schemes: Sequence[Scheme]
    gpu: Gpu
    budget: float
    verify: Callable[[Plan], PlanResult]

    def search(self, recipes: Mapping[str, PlanResult]) -> PlanResult:
        """Return the best plan on these recipes or, if none is within the budget, the most accurate."""
        accepted = [each for each in recipes.values() if self._holds(each)]
        candidates = [_Candidate(self, each, recipes) for each in recipes.values() if not each.failure]
        tried = {_key(each.plan): each for each in recipes.values()}
        while candidates := [
            candidate for candidate in candidates if candidate.plan and self._could_win(candidate, accepted)
        ]:
            candidate = min(candidates, key=lambda candidate: candidate.seconds)
            assert candidate.plan
            if _key(candidate.plan) not in tried:
                tried[_key(candidate.plan)] = self.verify(candidate.plan)
            result = tried[_key(candidate.plan)]
            if self._holds(result):
                accepted.append(result)
                candidates.remove(candidate)
            else:
                candidate.learn(result)
        if not accepted:
            highest = recipes[HIGHEST.name]
            narrow = {
                site.layer for site, schemes in highest.trials[0].run.schemes.items() if schemes - {IN_FP32, IN_FP64}
            }
            floor = Plan(HIGHEST.name, {layer: IN_FP32.name for layer in self.sensitivity if layer in narrow})
            return tried.get(_key(floor)) or self.verify(floor)
        fastest = min(each.seconds for each in accepted)
        close = [each for each in accepted if each.seconds <= (1 + TIE) * fastest]
        return min(close, key=lambda each: (len(each.plan.overrides), not self._has_margin(each), each.error))

    def _has_margin(self, result: PlanResult) -> bool:
        """Whether it is well within the budget without fp16, so that nothing can overflow or need a loss scale."""
        return result.peak is None and result.error <= self.budget / 2

    def _holds(self, result: PlanResult) -> bool:
        used = {scheme for schemes in result.trials[0].run.schemes.values() for scheme in schemes}
        fitted = result.planning_error <= self.budget * (MARGIN if result.plan.overrides else 1)
        # cuDNN uses TF32 unasked, which is no good if it is not among the candidates.
        allowed = IN_TF32 in self.schemes or IN_TF32 not in used
        return result.verdict(self.budget) == "within budget" and fitted and allowed

    def _could_win(self, candidate: "_Candidate", accepted: Sequence[PlanResult]) -> bool:
        assert candidate.plan
        overrides = len(candidate.plan.overrides)
        return all(
            candidate.seconds * (1 + TIE) < each.seconds
            or (candidate.seconds <= each.seconds * (1 + TIE) and overrides < len(each.plan.overrides))
            for each in accepted
        )


def _too_large_for_fp16(peaks: Mapping[str, float]) -> set[str]:
    """Return the layers that fp16 cannot hold. If one block's overflows, its twins in others need more room too."""

    def kind(layer: str) -> tuple[str, ...]:
        return tuple(part for part in layer.split(".") if not part.isdigit())[-2:]

    overflowing = {kind(layer) for layer, peak in peaks.items() if peak > FP16.max}
    return {
        layer
        for layer, peak in peaks.items()
        if peak * (_SIBLING_HEADROOM if kind(layer) in overflowing else REQUIRED_HEADROOM) > FP16.max
    }


def _key(plan: Plan) -> tuple[str, frozenset[tuple[str, str]]]:
    return plan.recipe, frozenset(plan.overrides.items())


class _Candidate:
    """Proposes the best overrides for one recipe from the estimates, and corrects those after each real run."""

    def __init__(self, planner: Planner, base: PlanResult, recipes: Mapping[str, PlanResult]) -> None:
        self._planner = planner
        self._base = base
        self._recipe = RECIPES[base.plan.recipe]
        self._tries = 0
        self._matmuls: dict[str, list[MatmulWork]] = defaultdict(list)
        for site, each in base.trials[0].work.matmuls.items():
            self._matmuls[site.layer].append(each)
        self._without_fp16 = _too_large_for_fp16(planner.peaks)
        self._avoid_overflow(base)

        # Squared errors add up, roughly. What the recipe measures beyond that sum comes from ops other than matmuls.
        # Under autocast those follow their layer's format, but in a cast model they stay, whatever is overridden.
        twin = recipes.get(f"autocast-{self._recipe.name}", base)
        self._scale = min(max(self._measured_over_estimated(twin), 0.5), 100.0)
        added = self._scale * self._estimated(base)
        measured = base.planning_error**2 if self._recipe.kind == "cast" and base.planning_error < math.inf else 0.0
        self._limit = (0.95 * MARGIN * planner.budget) ** 2 - max(0.0, measured - added)
        self._propose()

    def learn(self, result: PlanResult) -> None:
        self._tries += 1
        verdict = result.verdict(self._planner.budget)
        if verdict in ("unsafe", "low headroom", "fails"):
            self._tries = self._tries if self._avoid_overflow(result) else _TRIES
        else:
            target = MARGIN * self._planner.budget
            over = max(result.planning_error / target, result.error / self._planner.budget, 1.0)
            self._limit = min(self._limit, self._variance) * (0.9 / over) ** 2
        self._propose()

    def _avoid_overflow(self, result: PlanResult) -> bool:
        """Widen the layers that feed the ops which overflow or come close. Whether there are new ones."""
        before = len(self._without_fp16)
        for trial in result.trials:
            extremes = [trial.run.ranges.overflow, *trial.run.ranges.high.values()]
            self._without_fp16 |= {each.source for each in extremes if each and each.source is not None}
        return len(self._without_fp16) > before

    def _estimated(self, result: PlanResult) -> float:
        return sum(row.get(result.scheme_of(layer), 0.0) ** 2 for layer, row in self._planner.sensitivity.items())

    def _measured_over_estimated(self, result: PlanResult) -> float:
        estimated = self._estimated(result)
        return result.planning_error**2 / estimated if 0 < estimated < math.inf > result.planning_error else 1.0

    def _propose(self) -> None:
        layers = list(self._planner.sensitivity)
        gpu = self._planner.gpu
        multiplying = sum(each.seconds(gpu, each.scheme) for layer in layers for each in self._matmuls[layer])
        other = self._base.estimated_seconds - multiplying
        choice = None
        if self._tries < _TRIES:
            choice = knapsack.choose([self._options(layer) for layer in layers], self._limit, other)
        self.plan: Plan | None = None
        if choice:
            overrides = {
                layer: option.override for layer, option in zip(layers, choice, strict=True) if option.override
            }
            self.plan = Plan(self._recipe.name, overrides)
            self._variance = sum(option.variance for option in choice)
            timed_over_estimated = self._base.seconds / (self._base.estimated_seconds or 1.0)
            self.seconds = (other + sum(option.seconds for option in choice)) * timed_over_estimated

    def _options(self, layer: str) -> list[Option]:
        planner, matmuls = self._planner, self._matmuls[layer]
        errors, own = planner.sensitivity[layer], self._base.scheme_of(layer)
        usable = [scheme for scheme in planner.schemes if layer in planner.quantisable or not scheme.is_quantised]
        if layer in self._without_fp16:
            usable = [scheme for scheme in usable if scheme.result is not FP16]
        options = []
        if own in usable or own is IN_FP64:
            seconds = sum(each.seconds(planner.gpu, each.scheme) for each in matmuls)
            options.append(Option(seconds, self._scale * errors.get(own, 0.0) ** 2))
        if own is IN_FP64:  # it is that wide on purpose
            return options
        for scheme in usable:
            # A kernel that ignores the recipe's flag ignores an override's too.
            pointless = scheme is IN_TF32 and own is IN_FP32 and self._recipe.scheme is IN_TF32
            is_16_bit = scheme.result.bytes == 2 and not scheme.is_quantised  # no faster than the recipe's own
            if scheme is not own and not pointless and (self._recipe.kind == "flag" or not is_16_bit):
                seconds = sum(each.seconds_overridden(planner.gpu, scheme) for each in matmuls)
                options.append(Option(seconds, self._scale * errors[scheme] ** 2, scheme.name))
        return options
