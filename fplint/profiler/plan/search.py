"""Searching for the cheapest plan within the budget. A plan counts only once a real run has verified it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fplint.domain.formats import FP16
from fplint.domain.plans import WIDE, Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.schemes import IN_FP32, IN_FP64, IN_TF32, SCHEMES
from fplint.profiler.measure.verify import PlanResult
from fplint.profiler.plan.candidates import BROKEN, MARGIN, Problem, candidates_on
from fplint.profiler.plan.knapsack import TIES
from fplint.profiler.plan.starts import starting_plan, with_wide_modules

_MOST_PRUNED = 3
_SPARE = 0.5  # of the budget: a plan that errs by less has overrides for range, and not for accuracy


@dataclass(frozen=True)
class Planner:
    problem: Problem
    verify: Callable[[Plan], PlanResult]  # runs each plan once
    holding_frequencies: Sequence[str] = ()

    def cost(self, result: PlanResult) -> float:
        return result.cost(self.problem.objective)

    def starts(self, recipes: Mapping[str, PlanResult]) -> dict[str, PlanResult]:
        """Return each recipe with the overrides that it needs whatever else is chosen."""
        return {name: each if each.failure else self._start(each) for name, each in recipes.items()}

    def _start(self, recipe: PlanResult) -> PlanResult:
        plan = starting_plan(recipe, self.problem.schemes, self.holding_frequencies, self.problem.budget)
        if not recipe.damage and recipe.judge(self.problem.budget).verdict == "low headroom":
            return replace(recipe, plan=plan)  # wide frequencies cannot lift that refusal, so its run is spared
        return self.verify(plan)

    def uniform(self, starts: Mapping[str, PlanResult]) -> dict[str, PlanResult]:
        """Return each quantised scheme on all the layers that can take it, on top of the best recipe for it."""
        problem, found = self.problem, {}
        for scheme, layers in problem.takers.items():
            bases = [
                each
                for name, each in starts.items()
                if not each.failure and (scheme in problem.low_bit_on(name) or not scheme.is_low_bit)
            ]
            sound = [each for each in bases if each.judge(problem.budget).verdict not in BROKEN]
            bases = [each for each in bases if each.may_hold(problem.budget)] or sound or bases
            while bases and layers:
                base = self.best(bases).plan
                overrides = {layer: scheme.name for layer in layers if not base.override_of(layer)}
                found[scheme.name] = result = self.verify(Plan(base.recipe, {**base.overrides, **overrides}))
                if not (result.peak and result.judge(problem.budget).verdict in BROKEN):
                    break
                bases = [each for each in bases if not each.peak]  # fp16 has no room for the scheme's sums
        return found

    def search(
        self, starts: Mapping[str, PlanResult], uniform: Iterable[PlanResult], wide: Mapping[str, Sequence[str]]
    ) -> PlanResult:
        """Return the best plan on these recipes or, if none is within the budget, the most accurate.

        `wide` has, for some recipes, whole modules that may be worth keeping wide.
        """
        accepted = [each for each in starts.values() if self.accepts(each, is_fitted=False)]
        cheapest = min(map(self.cost, accepted), default=math.inf)
        widened = [
            self.verify(with_wide_modules(each.plan, wide[name]))
            for name, each in starts.items()
            if name in wide and self.problem.is_cheaper(self.cost(self.verify(Plan(name))), cheapest)
        ]
        accepted += [each for each in widened if self.accepts(each, is_fitted=True)]
        accepted += [each for each in uniform if self.accepts(each, is_fitted=False)]
        candidates = candidates_on(self.problem, [*starts.values(), *widened], starts)
        while candidates := [
            candidate
            for candidate in candidates
            if candidate.plan and self.could_win(candidate.cost, candidate.plan, accepted)
        ]:
            candidate = min(candidates, key=lambda candidate: candidate.cost)
            assert candidate.plan
            result = self.verify(candidate.plan)
            if self.accepts(result, is_fitted=bool(result.plan.overrides)):
                accepted.append(result)
                candidate.loosen(result)
            else:
                candidate.learn(result)
        if not accepted:
            return self.most_accurate()
        best = self.best(accepted)
        return self._pruned(best, starts[best.plan.recipe].plan)

    def best(self, results: Sequence[PlanResult]) -> PlanResult:
        """Return the simplest and safest of those that are about as cheap as the cheapest."""
        close = list(results)
        for objective in (self.problem.objective, "speed"):
            cheapest = min(each.cost(objective) for each in close)
            close = [each for each in close if each.cost(objective) <= (1 + TIES[objective]) * cheapest]
        return min(close, key=lambda each: (len(each.plan.overrides), not self._has_margin(each), each.error))

    def most_accurate(self) -> PlanResult:
        seen = self.verify(Plan(HIGHEST.name)).trials[0].run.schemes
        narrow = {site.layer for site, schemes in seen.items() if schemes - {IN_FP32, IN_FP64}}
        overrides = {layer: IN_FP32.name for layer in self.problem.sensitivity if layer in narrow}
        return self.verify(Plan(HIGHEST.name, overrides))

    def accepts(self, result: PlanResult, *, is_fitted: bool) -> bool:
        """Whether its runs allow it. It may still have to be scored."""
        budget, schemes = self.problem.budget, self.problem.schemes
        has_room = result.planning_error <= budget * (MARGIN if is_fitted else 1)
        # cuDNN uses TF32 unasked. That is no good if it is not among the candidates, unless nothing is changed at all.
        is_allowed = IN_TF32 in schemes or IN_TF32 not in result.schemes or result.plan == Plan(HIGHEST.name)
        return result.may_hold(budget) and has_room and (is_allowed or bool(result.plan.low_bit))

    def _pruned(self, best: PlanResult, start: Plan) -> PlanResult:
        """Return the plan without the overrides that it turns out not to need.

        After an overflow the search widens each layer that may be to blame, and one of them is often enough.
        """
        problem, recipe = self.problem, RECIPES[start.recipe]
        if recipe.format is not FP16:
            return best
        needed = {*start.overrides, *problem.too_large_for_fp16()}
        wider = [
            layer for layer, name in best.plan.overrides.items() if name != WIDE and not SCHEMES[name].is_quantised
        ]
        added = {layer: problem.sensitivity[layer][recipe.scheme] for layer in wider if layer not in needed}
        for layer in sorted(added, key=added.__getitem__)[:_MOST_PRUNED]:
            if math.hypot(best.planning_error, added[layer]) > _SPARE * problem.budget / problem.offset:
                break
            others = {key: name for key, name in best.plan.overrides.items() if key != layer}
            result = self.verify(Plan(recipe.name, others))
            if self.accepts(result, is_fitted=True) and not problem.is_cheaper(self.cost(best), self.cost(result)):
                best = result
        return best

    def _has_margin(self, result: PlanResult) -> bool:
        """Whether it is well within the budget without fp16, so that nothing can overflow or need a loss scale."""
        return result.peak is None and result.error <= self.problem.budget / 2

    def could_win(self, cost: float, plan: Plan, accepted: Sequence[PlanResult]) -> bool:
        """Whether it is cheaper than each that is accepted, or as cheap and simpler."""
        overrides, is_cheaper = len(plan.overrides), self.problem.is_cheaper
        return all(
            is_cheaper(cost, self.cost(each))
            or (not is_cheaper(self.cost(each), cost) and overrides < len(each.plan.overrides))
            for each in accepted
        )
