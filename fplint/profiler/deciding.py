"""The verdicts: on each recipe, on the program as it runs today, and on the plan that is advised or checked."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fplint.domain.formats import FORMATS, TF32
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.results import LOSS
from fplint.domain.schemes import IN_FP32, IN_FP64, Scheme
from fplint.numerics.rounding import format_of
from fplint.profiler.hazards.detectors import ObservedRun
from fplint.profiler.measure.analysis import LayerAnalysis
from fplint.profiler.measure.eligibility import fits_fp8_kernel
from fplint.profiler.measure.layers import forward_ranges, pooled_sensitivity
from fplint.profiler.measure.scores import Scorer
from fplint.profiler.measure.verify import PlanResult, Verifier
from fplint.profiler.options import Options
from fplint.profiler.plan.by_score import ScoreSearch
from fplint.profiler.plan.candidates import Problem
from fplint.profiler.plan.search import Planner
from fplint.profiler.plan.starts import frequency_holders
from fplint.profiler.subject import Today
from fplint.profiler.task import dtype_for_trials
from fplint.profiler.training import TrainingJudge
from fplint.runtime.apply import modules_of
from fplint.runtime.apply.quantising import has_torchao

_SAME_AS = {"medium": "high"}  # on CUDA


@dataclass(frozen=True)
class Decider:
    verifier: Verifier
    options: Options
    budget: float
    training: TrainingJudge | None
    scorer: Scorer | None
    uniform: dict[str, PlanResult] = field(default_factory=dict)  # by scheme, once the search has run

    @property
    def is_fp64(self) -> bool:
        subject = self.verifier.runner.task.subject
        return dtype_for_trials(subject.model, subject.batches[0]) is not None

    def recipes(self) -> dict[str, PlanResult]:
        # An FP64 model may well raise in FP32, which is an answer.
        found = self.verifier.verify([Plan(HIGHEST.name)], "running the recipes", must_run=not self.is_fp64)
        names = [name for name, recipe in RECIPES.items() if recipe.scheme in self.options.schemes]
        plans = [Plan(name) for name in names if name not in (HIGHEST.name, *_SAME_AS)]
        results = {each.plan.recipe: each for each in (*found, *self.verifier.verify(plans, "running the recipes"))}
        if self.training:
            self.training.train_leading(names, has_own_fp16=found[0].peak is not None)
        return self.judged({name: results[_SAME_AS.get(name, name)] for name in names})

    def judged(self, recipes: Mapping[str, PlanResult]) -> dict[str, PlanResult]:
        """Return the results with what training, or the score, has shown of them so far."""
        judge = self.training.of if self.training else self.scorer.known if self.scorer else lambda each: each
        return {name: judge(each) for name, each in recipes.items()}

    def verifier_of(self, today: Today) -> Verifier:
        return replace(self.verifier, runner=replace(self.verifier.runner, start=today))

    def today(self, today: Today, recipes: Mapping[str, PlanResult]) -> PlanResult:
        gpu, runner = self.options.gpu, self.verifier_of(today).runner
        flag = today.flag if gpu.has(TF32) else HIGHEST.name
        name = f"autocast-{today.autocast}" if today.autocast else flag
        formats = [FORMATS[today.autocast]] if today.autocast else []
        if lacking := [fmt for fmt in (*formats, *map(format_of, today.weights.values())) if not gpu.has(fmt)]:
            return _failed(recipes[HIGHEST.name], f"the {gpu.label} has no {lacking[0].name}")
        if today.failure:
            return _failed(recipes[HIGHEST.name], today.failure)
        same = recipes.get(name)
        differs = today.is_narrow or self.is_fp64 or runner.task.wide_loss or (today.autocast and flag != HIGHEST.name)
        if same and not differs and (runner.scales_loss or not self.training or same.peak is None):
            return self.scorer.of(same) if self.scorer else same
        result = self.verifier_of(today).verify([Plan(name)], "running it as it is today")[0]
        if self.training:
            return self.training.of_today(result, replace(runner, task=self.training.trainer.runner.task))
        return self.scorer.of(result, runner) if self.scorer else result

    def checked(self, plan: Plan) -> PlanResult:
        """Return the result of the plan, on the model as `apply` would leave it."""
        runner, today = self.verifier.runner, self.verifier.runner.task.subject.today
        if today and today.is_narrow and not plan.widen_to_fp32:
            runner = replace(runner, start=Today(weights=today.weights, inputs=today.inputs))
        result = replace(self.verifier, runner=runner).verify([plan], "checking the plan")[0]
        if self.training is None:
            return self.scorer.of(result, None if runner is self.verifier.runner else runner) if self.scorer else result
        result = self.training.after_training(result)
        return result if runner is self.verifier.runner else self.training.with_stored_weights(result)

    def search(
        self, recipes: Mapping[str, PlanResult], analyses: Sequence[LayerAnalysis], wide: Mapping[str, Sequence[str]]
    ) -> PlanResult:
        """Return the best plan. One that training refuses rules out its coarsest format, and the search goes on."""
        schemes: Sequence[Scheme] = self.options.schemes
        while True:
            planner = self._planner(schemes, analyses, recipes)
            starts = planner.starts(self._candidates(recipes, schemes))
            self.uniform.update(planner.uniform(starts) if self.training is None else {})
            if self.scorer:
                return ScoreSearch(planner, self.scorer).search(starts, self.uniform.values())
            chosen = planner.search(starts, self.uniform.values(), wide)
            if self.training is None:
                return chosen
            trained = self.training.after_training(chosen)
            narrow = [each for each in schemes if each in chosen.schemes - {IN_FP32, IN_FP64}]
            if trained.holds(self.budget) or not chosen.holds(self.budget) or not narrow:
                return trained
            coarsest = min(narrow, key=lambda scheme: scheme.coarsest.fineness)
            schemes, recipes = [each for each in schemes if each is not coarsest], self.judged(recipes)

    def _candidates(self, recipes: Mapping[str, PlanResult], schemes: Sequence[Scheme]) -> dict[str, PlanResult]:
        # A cast model trains in 16-bit storage, and a plan for training keeps its weights in FP32.
        return {
            name: each
            for name, each in recipes.items()
            if name not in _SAME_AS
            and RECIPES[name].scheme in schemes
            and not (self.training and RECIPES[name].kind == "cast")
        }

    def _planner(
        self, schemes: Sequence[Scheme], analyses: Sequence[LayerAnalysis], recipes: Mapping[str, PlanResult]
    ) -> Planner:
        references, trace = self.verifier.references, analyses[0].reference.trace
        model, sensitivity = self.verifier.runner.task.subject.model, pooled_sensitivity(analyses)
        tried: dict[Any, PlanResult] = {each.plan.key: each for each in recipes.values()}

        def verify(plan: Plan) -> PlanResult:
            plan = Plan(plan.recipe, {layer: name for layer, name in plan.overrides.items() if layer != LOSS})
            if plan.key not in tried:
                result = self.verifier.verify([plan], "verifying a plan")[0]
                tried[plan.key] = self.training.of(result) if self.training else result
            return tried[plan.key]

        def takes(layer: str, scheme: Scheme) -> bool:
            if scheme.is_low_bit:
                return scheme in sensitivity[layer]
            return layer in trace.layers and fits_fp8_kernel(trace.layers[layer])

        weights = {
            path: max((each.shape for each in module.parameters(recurse=False)), key=math.prod, default=(0,))
            for path, module in modules_of(model).items()
        }
        problem = Problem(
            sensitivity,
            {layer: seen.peak for layer, seen in forward_ranges(references).items()},
            {each: [layer for layer in sensitivity if takes(layer, each)] for each in schemes if each.is_quantised},
            weights,
            schemes,
            self.options.gpu,
            self.budget,
            self.options.optimize,
            offset=1.0 if self.training else max(each.uses.offset for each in references),
            has_torchao=has_torchao(),
        )
        return Planner(problem, verify, frequency_holders(trace, model))


def _failed(like: PlanResult, failure: str) -> PlanResult:
    run = ObservedRun.failed(failure)
    return replace(like, trials=[replace(trial, run=run) for trial in like.trials], peak=None)
