"""Searching for the fastest plan within the budget. A plan counts only once a real run has verified it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from fplint.domain.formats import FP16
from fplint.domain.gpus import Gpu
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.domain.plans import WIDE, Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.schemes import (
    IN_FP32,
    IN_FP64,
    IN_TF32,
    SCHEMES,
    Scheme,
)
from fplint.profiler.measure.cost import MatmulWork
from fplint.profiler.measure.sensitivity import Table
from fplint.profiler.measure.verify import PlanResult
from fplint.profiler.plan import knapsack
from fplint.profiler.plan.knapsack import TIE, Option
from fplint.profiler.plan.starts import starting_plan, with_wide_modules

# Overrides are fitted to the inputs at hand, so they must leave room for others: this share of the budget is theirs.
MARGIN = 0.8
_TRIES = 4  # for each recipe
_MOST_PRUNED = 3
_SPARE = 0.5  # of the budget: a plan that errs by less has overrides for range, and not for accuracy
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
    offset: float = 1.0  # by this factor an output's error must be smaller, to be within the budget of its spread
    holding_frequencies: Sequence[str] = ()

    def search(self, recipes: Mapping[str, PlanResult], wide: Mapping[str, Sequence[str]]) -> PlanResult:
        """Return the best plan on these recipes or, if none is within the budget, the most accurate.

        `wide` has, for some recipes, whole modules that may be worth keeping wide.
        """
        tried = {_key(each.plan): each for each in recipes.values()}

        def verify(plan: Plan) -> PlanResult:
            if _key(plan) not in tried:
                tried[_key(plan)] = self.verify(plan)
            return tried[_key(plan)]

        starts = {
            name: each if each.failure else verify(starting_plan(each, self.schemes, self.holding_frequencies))
            for name, each in recipes.items()
        }
        accepted = [each for each in starts.values() if self._holds(each, is_fitted=False)]
        fastest = min((each.seconds for each in accepted), default=math.inf)
        widened = [
            verify(with_wide_modules(each.plan, wide[name]))
            for name, each in starts.items()
            if name in wide and recipes[name].seconds * (1 + TIE) < fastest
        ]
        accepted += [each for each in widened if self._holds(each, is_fitted=True)]
        candidates = [_Candidate(self, each, starts) for each in (*starts.values(), *widened) if not each.failure]
        while candidates := [
            candidate for candidate in candidates if candidate.plan and self._could_win(candidate, accepted)
        ]:
            candidate = min(candidates, key=lambda candidate: candidate.seconds)
            assert candidate.plan
            result = verify(candidate.plan)
            if self._holds(result, is_fitted=bool(result.plan.overrides)):
                accepted.append(result)
                candidate.loosen(result)
            else:
                candidate.learn(result)
        if not accepted:
            seen = recipes[HIGHEST.name].trials[0].run.schemes
            narrow = {site.layer for site, schemes in seen.items() if schemes - {IN_FP32, IN_FP64}}
            return verify(Plan(HIGHEST.name, {layer: IN_FP32.name for layer in self.sensitivity if layer in narrow}))
        fastest = min(each.seconds for each in accepted)
        close = [each for each in accepted if each.seconds <= (1 + TIE) * fastest]
        best = min(close, key=lambda each: (len(each.plan.overrides), not self._has_margin(each), each.error))
        return self._pruned(best, starts[best.plan.recipe].plan, verify)

    def _pruned(self, best: PlanResult, start: Plan, verify: Callable[[Plan], PlanResult]) -> PlanResult:
        """Return the plan without the overrides that it turns out not to need.

        After an overflow the search widens each layer that may be to blame, and one of them is often enough.
        """
        recipe = RECIPES[start.recipe]
        if recipe.format is not FP16:
            return best
        needed = {*start.overrides, *_too_large_for_fp16(self.peaks)}
        wider = [
            layer for layer, name in best.plan.overrides.items() if name != WIDE and not SCHEMES[name].is_quantised
        ]
        added = {layer: self.sensitivity[layer][recipe.scheme] for layer in wider if layer not in needed}
        for layer in sorted(added, key=added.__getitem__)[:_MOST_PRUNED]:
            if math.hypot(best.planning_error, added[layer]) > _SPARE * self.budget / self.offset:
                break
            result = verify(Plan(recipe.name, {key: name for key, name in best.plan.overrides.items() if key != layer}))
            if self._holds(result, is_fitted=True) and result.seconds <= (1 + TIE) * best.seconds:
                best = result
        return best

    def _has_margin(self, result: PlanResult) -> bool:
        """Whether it is well within the budget without fp16, so that nothing can overflow or need a loss scale."""
        return result.peak is None and result.error <= self.budget / 2

    def _holds(self, result: PlanResult, *, is_fitted: bool) -> bool:
        has_room = result.planning_error <= self.budget * (MARGIN if is_fitted else 1)
        # cuDNN uses TF32 unasked. That is no good if it is not among the candidates, unless nothing is changed at all.
        is_allowed = IN_TF32 in self.schemes or IN_TF32 not in result.schemes or result.plan == Plan(HIGHEST.name)
        return result.holds(self.budget) and has_room and is_allowed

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
        self._target = 0.95 * MARGIN * planner.budget / planner.offset
        self._limit = self._target**2 - max(0.0, measured - added)
        self._propose()

    def learn(self, result: PlanResult) -> None:
        self._tries += 1
        verdict, budget = result.judge(self._planner.budget).verdict, self._planner.budget
        if verdict in ("unsafe", "low headroom", "fails") and self._avoid_overflow(result):
            pass
        elif result.damage and result.error < math.inf and not result.refusal:
            self._limit = min(self._limit, self._variance) / 4
        elif verdict in ("unsafe", "low headroom", "fails"):
            self._tries = _TRIES
        else:
            over = max(result.planning_error / (MARGIN * budget), result.error / budget, 1.0)
            self._limit = min(self._limit, self._variance) * (0.9 / over) ** 2
        self._propose()

    def loosen(self, result: PlanResult) -> None:
        """Spend what a plan that holds has left of the budget, once. The estimates can err on either side."""
        spare = self._target**2 - result.planning_error**2
        self._tries = max(self._tries + 1, _TRIES - 1) if spare > 0 else _TRIES
        self._limit = self._variance + spare
        self._propose()

    def _avoid_overflow(self, result: PlanResult) -> bool:
        """Widen the layers that feed the ops which overflow or come close. Whether there are new ones."""
        before = len(self._without_fp16)
        for trial in result.trials:
            self._without_fp16 |= {each.source for each in trial.run.ranges.extremes if each.source is not None}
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
            self.plan = Plan(self._recipe.name, {**self._base.plan.overrides, **overrides})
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
        is_settled = own is IN_FP64 or self._base.plan.override_of(layer) is not None  # it is that wide on purpose
        if own in usable or is_settled:
            seconds = sum(each.seconds(planner.gpu, each.scheme) for each in matmuls)
            options.append(Option(seconds, self._scale * errors.get(own, 0.0) ** 2))
        if is_settled:
            return options
        for scheme in usable:
            # A kernel that ignores the recipe's flag ignores an override's too.
            pointless = scheme is IN_TF32 and own is IN_FP32 and self._recipe.scheme is IN_TF32
            is_16_bit = scheme.result.bytes == 2 and not scheme.is_quantised  # no faster than the recipe's own
            if scheme is not own and not pointless and (self._recipe.kind == "flag" or not is_16_bit):
                seconds = sum(each.seconds_overridden(planner.gpu, scheme) for each in matmuls)
                options.append(Option(seconds, self._scale * errors[scheme] ** 2, scheme.name))
        return options
