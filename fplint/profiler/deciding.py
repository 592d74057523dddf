"""The verdicts: on each recipe, on the program as it runs today, and on the plan that is advised or checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fplint.domain.formats import FORMATS, TF32
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.schemes import IN_FP32, IN_FP64, Scheme
from fplint.numerics.rounding import format_of
from fplint.profiler.hazards.detectors import ObservedRun
from fplint.profiler.measure.analysis import LayerAnalysis
from fplint.profiler.measure.layers import forward_ranges, pooled_sensitivity, quantisable_layers
from fplint.profiler.measure.verify import PlanResult, Verifier
from fplint.profiler.options import Options
from fplint.profiler.plan.search import Planner
from fplint.profiler.plan.starts import frequency_holders
from fplint.profiler.subject import Today
from fplint.profiler.task import dtype_for_trials
from fplint.profiler.training import TrainingJudge

_SAME_AS = {"medium": "high"}  # on CUDA


@dataclass(frozen=True)
class Decider:
    verifier: Verifier
    options: Options
    budget: float
    training: TrainingJudge | None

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
        """Return the recipes with what training has shown of them so far."""
        return {name: self.training.of(each) if self.training else each for name, each in recipes.items()}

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
            return same
        result = self.verifier_of(today).verify([Plan(name)], "running it as it is today")[0]
        if self.training:
            return self.training.of_today(result, replace(runner, task=self.training.trainer.runner.task))
        return result

    def checked(self, plan: Plan) -> PlanResult:
        """Return the result of the plan, on the model as `apply` would leave it."""
        runner, today = self.verifier.runner, self.verifier.runner.task.subject.today
        if today and today.is_narrow and not plan.widen_to_fp32:
            runner = replace(runner, start=Today(weights=today.weights, inputs=today.inputs))
        result = replace(self.verifier, runner=runner).verify([plan], "checking the plan")[0]
        if self.training is None:
            return result
        result = self.training.after_training(result)
        return result if runner is self.verifier.runner else self.training.with_stored_weights(result)

    def search(
        self, recipes: Mapping[str, PlanResult], analyses: Sequence[LayerAnalysis], wide: Mapping[str, Sequence[str]]
    ) -> PlanResult:
        """Return the best plan. One that training refuses rules out its coarsest format, and the search goes on."""
        schemes: Sequence[Scheme] = self.options.schemes
        while True:
            chosen = self._planner(schemes, analyses).search(self._candidates(recipes, schemes), wide)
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

    def _planner(self, schemes: Sequence[Scheme], analyses: Sequence[LayerAnalysis]) -> Planner:
        references, trace = self.verifier.references, analyses[0].reference.trace

        def verify(plan: Plan) -> PlanResult:
            result = self.verifier.verify([plan], "verifying a plan")[0]
            return self.training.of(result) if self.training else result

        return Planner(
            pooled_sensitivity(analyses),
            {layer: seen.peak for layer, seen in forward_ranges(references).items()},
            quantisable_layers(trace),
            schemes,
            self.options.gpu,
            self.budget,
            verify,
            offset=1.0 if self.training else max(each.uses.offset for each in references),
            holding_frequencies=frequency_holders(trace, self.verifier.runner.task.subject.model),
        )


def _failed(like: PlanResult, failure: str) -> PlanResult:
    run = ObservedRun.failed(failure)
    return replace(like, trials=[replace(trial, run=run) for trial in like.trials], peak=None)
