"""Proposing overrides for a recipe from the layers' sensitivities, and correcting those after each real run."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fplint.domain.formats import FP16, FP32
from fplint.domain.gpus import Gpu
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.domain.plans import Plan
from fplint.domain.recipes import RECIPES
from fplint.domain.results import LOSS, Objective
from fplint.domain.schemes import IN_FP32, IN_FP64, IN_TF32, Scheme
from fplint.profiler.measure.cost import MatmulWork
from fplint.profiler.measure.sensitivity import Table
from fplint.profiler.measure.verify import PlanResult
from fplint.profiler.plan import knapsack
from fplint.profiler.plan.knapsack import Option

# Overrides are fitted to the inputs at hand, so they must leave room for others: this share of the budget is theirs.
MARGIN = 0.8
BROKEN = ("unsafe", "low headroom", "fails")
_ANY_ERROR = 1e3  # stands for no limit
_TRIES = 4  # for each recipe
_SIBLING_HEADROOM = 256  # a layer of Flan-T5-small peaks 75 times higher on one text than on another


@dataclass(frozen=True)
class Problem:
    """Holds what a search goes by."""

    sensitivity: Table
    peaks: Mapping[str, float]  # by layer
    takers: Mapping[Scheme, Collection[str]]  # the layers that can take each quantised scheme
    weights: Mapping[str, Sequence[int]]  # the shape of each layer's largest parameter
    schemes: Sequence[Scheme]
    gpu: Gpu
    budget: float
    objective: Objective = "speed"
    offset: float = 1.0  # by this factor an output's error must be smaller, to be within the budget of its spread
    has_torchao: bool = True

    @property
    def target(self) -> float:
        """Return the error to aim overrides at."""
        return min(0.95 * MARGIN * self.budget / self.offset, _ANY_ERROR)

    @property
    def tie(self) -> float:
        return knapsack.TIES[self.objective]

    def is_cheaper(self, cost: float, other: float) -> bool:
        return cost * (1 + self.tie) < other

    def low_bit_on(self, recipe: str) -> list[Scheme]:
        """Return the low-bit schemes that torchao alone can put on top of this recipe."""
        kind, fmt = RECIPES[recipe].kind, RECIPES[recipe].format
        # torchao's INT8 sums can overflow in fp16 before they are scaled, which only its own code shows.
        if kind == "autocast" or (fmt is FP16 and not self.has_torchao):
            return []
        return [each for each in self.schemes if each.is_low_bit and (each.keeps_dtype or each.result is fmt)]

    def too_large_for_fp16(self) -> set[str]:
        """Return the layers that fp16 cannot hold. If one block's overflows, its twins in others need more room too."""

        def kind(layer: str) -> tuple[str, ...]:
            return tuple(part for part in layer.split(".") if not part.isdigit())[-2:]

        overflowing = {kind(layer) for layer, peak in self.peaks.items() if peak > FP16.max}
        return {
            layer
            for layer, peak in self.peaks.items()
            if peak * (_SIBLING_HEADROOM if kind(layer) in overflowing else REQUIRED_HEADROOM) > FP16.max
        }


def candidates_on(problem: Problem, bases: Sequence[PlanResult], starts: Mapping[str, PlanResult]) -> list["Candidate"]:
    """Return the candidates. Low-bit layers are not mixed with other overrides, so that torchao can apply them all."""
    ordinary = [each for each in problem.schemes if not each.is_low_bit]
    sound = [each for each in bases if each.judge(problem.budget).verdict not in BROKEN]
    sound.sort(key=lambda each: each.estimated_seconds)  # of plans that are equally small, the first is taken
    return [
        *(Candidate(problem, each, starts, ordinary) for each in bases if not each.failure),
        *(Candidate(problem, each, starts, low) for each in sound if (low := problem.low_bit_on(each.plan.recipe))),
    ]


class Candidate:
    """Proposes the best overrides, from among these schemes, for one recipe."""

    def __init__(
        self, problem: Problem, base: PlanResult, recipes: Mapping[str, PlanResult], schemes: Sequence[Scheme]
    ) -> None:
        self._problem, self._base, self._schemes = problem, base, schemes
        self._recipe = RECIPES[base.plan.recipe]
        self._tries = 0
        self._matmuls: dict[str, list[MatmulWork]] = defaultdict(list)
        for site, each in base.trials[0].work.matmuls.items():
            self._matmuls[site.layer].append(each)
        self._without_fp16 = problem.too_large_for_fp16()
        self.avoid_overflow(base)

        # Squared errors add up, roughly. What the recipe measures beyond that sum comes from ops other than matmuls.
        # Under autocast those follow their layer's format, but in a cast model they stay, whatever is overridden.
        twin = recipes.get(f"autocast-{self._recipe.name}", base)
        self._scale = min(max(self._measured_over_estimated(twin), 0.5), 100.0)
        added = self._scale * self._estimated(base)
        measured = base.planning_error**2 if self._recipe.kind == "cast" and base.planning_error < math.inf else 0.0
        self._floor = max(0.0, measured - added)
        self.aim(problem.target)

    @property
    def error(self) -> float:
        """Return the error that the proposed plan is expected to have."""
        return math.sqrt(self._floor + self._variance)

    def aim(self, error: float) -> None:
        self._limit = error**2 - self._floor
        self._propose()

    def learn(self, result: PlanResult) -> None:
        self._tries += 1
        verdict, budget = result.judge(self._problem.budget).verdict, self._problem.budget
        if verdict in BROKEN and self.avoid_overflow(result):
            pass
        elif result.damage and result.error < math.inf and not result.refusal:
            self._limit = min(self._limit, self._variance) / 4
        elif verdict in BROKEN:
            self._tries = _TRIES
        else:
            over = max(result.planning_error / (MARGIN * budget), result.error / budget, 1.0)
            self._limit = min(self._limit, self._variance) * (0.9 / over) ** 2
        self._propose()

    def loosen(self, result: PlanResult) -> None:
        """Spend what a plan that holds has left of the budget, once. The estimates can err on either side."""
        spare = self._problem.target**2 - result.planning_error**2
        self._tries = max(self._tries + 1, _TRIES - 1) if spare > 0 else _TRIES
        self._limit = self._variance + spare
        self._propose()

    def avoid_overflow(self, result: PlanResult) -> bool:
        """Widen the layers that feed the ops which overflow or come close. Whether there are new ones."""
        before = len(self._without_fp16)
        for trial in result.trials:
            self._without_fp16 |= {each.source for each in trial.run.ranges.extremes if each.source is not None}
        return len(self._without_fp16) > before

    def _estimated(self, result: PlanResult) -> float:
        return sum(row.get(result.scheme_of(layer), 0.0) ** 2 for layer, row in self._problem.sensitivity.items())

    def _measured_over_estimated(self, result: PlanResult) -> float:
        estimated = self._estimated(result)
        return result.planning_error**2 / estimated if 0 < estimated < math.inf > result.planning_error else 1.0

    def _propose(self) -> None:
        layers, measured = list(self._problem.sensitivity), self._base.cost(self._problem.objective)
        estimated = measured if self._problem.objective == "memory" else self._base.estimated_seconds
        choice = None
        if self._tries < _TRIES:
            options = [self._options(layer) for layer in layers]
            choice = knapsack.choose(options, self._limit, estimated, self._problem.tie)
        self.plan: Plan | None = None
        if choice:
            overrides = {
                layer: option.override for layer, option in zip(layers, choice, strict=True) if option.override
            }
            self.plan = Plan(self._recipe.name, {**self._base.plan.overrides, **overrides})
            self._variance = sum(option.variance for option in choice)
            self.cost = (estimated + sum(option.cost for option in choice)) * measured / (estimated or 1.0)

    def _options(self, layer: str) -> list[Option]:
        """Return what the layer can run in, each with what it adds to the cost."""
        problem = self._problem
        errors, own = problem.sensitivity[layer], self._base.scheme_of(layer)
        usable = [each for each in self._schemes if not each.is_quantised or layer in problem.takers[each]]
        if layer in self._without_fp16:
            usable = [scheme for scheme in usable if scheme.result is not FP16]
        stays = Option(0.0, self._scale * errors.get(own, 0.0) ** 2)
        if layer == LOSS or own is IN_FP64 or self._base.plan.override_of(layer):  # no module, or wide on purpose
            return [stays]
        if self._schemes[0].is_low_bit:
            usable = [] if own.result is FP16 and layer in self._without_fp16 else usable
            added = (Option(self._added(layer, each), stays.variance + errors[each] ** 2, each.name) for each in usable)
            return [stays, *added]
        options = [stays] if own in usable else []
        for scheme in usable:
            # A kernel that ignores the recipe's flag ignores an override's too.
            pointless = scheme is IN_TF32 and own is IN_FP32 and self._recipe.scheme is IN_TF32
            is_16_bit = scheme.result.bytes == 2 and not scheme.is_quantised  # no faster than the recipe's own
            if scheme is not own and not pointless and (self._recipe.kind == "flag" or not is_16_bit):
                options.append(Option(self._added(layer, scheme), self._scale * errors[scheme] ** 2, scheme.name))
        return options

    def _added(self, layer: str, scheme: Scheme) -> float:
        gpu, shape = self._problem.gpu, self._problem.weights.get(layer, (0,))
        if self._problem.objective == "speed":
            matmuls = self._matmuls[layer]
            return sum(each.seconds_overridden(gpu, scheme) - each.seconds(gpu, each.scheme) for each in matmuls)
        size = self._recipe.format.bytes if self._recipe.kind == "cast" else FP32.bytes
        if scheme.is_low_bit:
            return scheme.weight.bytes(*shape) - math.prod(shape) * size
        return math.prod(shape) * max(0, scheme.result.bytes - size)
