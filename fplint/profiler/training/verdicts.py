"""Refusing a recipe or a plan for what its gradient's error does not show: lost updates, cautions and loss curves."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from fplint.domain.formats import FP32, FP64
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.results import STAY_PUT, UNDERFLOWS
from fplint.domain.training import Curve, TrainingResult, UpdateVerdict
from fplint.profiler.measure.trial import Runner
from fplint.profiler.measure.verify import Judgement, PlanResult
from fplint.profiler.options import TODAY
from fplint.profiler.training.curves import Trainer

PLAN = "the plan"
_LEADING = ("autocast-bf16", "autocast-fp16", "bf16")
_GAP = 0.1  # of FP64's loss, besides twice the gap of `highest`, which shows how much the run amplifies
_LOST = {
    "weight decay": "no weight decay",
    "moment decay": "old gradients never fade",
    "statistics": "statistics stall",
}


@dataclass
class TrainingJudge:
    training: TrainingResult  # without curves
    stored_today: tuple[str, UpdateVerdict, float] | None  # the format of 16-bit weights, their verdict, the lost share
    trainer: Trainer
    curves: dict[str, Curve] = field(default_factory=dict)

    def train_leading(self, recipes: Collection[str], *, has_own_fp16: bool = False) -> None:
        self.trainer = replace(self.trainer, has_own_fp16=has_own_fp16)
        plans = {name: Plan(name) for name in (HIGHEST.name, *_LEADING) if name in recipes}
        self.curves.update(self.trainer.curves({FP64.name: None, **plans}))

    def of(self, result: PlanResult) -> PlanResult:
        """Return the result with any refusal that is known without further training."""
        recipe = RECIPES[result.plan.recipe]
        refusals = [self._about_scaling(result, None)]
        if not result.plan.overrides:  # a cast model fails where autocast to its format does
            refusals.append(self._about_curve(recipe.name if recipe.name in self.curves else f"autocast-{recipe.name}"))
        if recipe.kind == "cast":
            refusals.append(self._about_weights(recipe.name, self.training.verdicts[recipe.name]))
        return _refused(result, refusals)

    def after_training(self, result: PlanResult) -> PlanResult:
        """Return the result of a plan that is about to be advised, having trained under it."""
        name = PLAN if result.plan.overrides else result.plan.recipe
        self.curves.pop(PLAN, None)
        if name not in self.curves:
            self.curves.update(self.trainer.curves({name: result.plan}))
        return _refused(result, [self.of(result).refusal, self._about_curve(name)])

    def of_today(self, result: PlanResult, runner: Runner) -> PlanResult:
        self.curves.update(replace(self.trainer, runner=runner).curves({TODAY: result.plan}))
        scale = None if runner.scales_loss else runner.task_under(result.plan).loss_scale
        refusals = [self._about_scaling(result, scale), self._about_curve(TODAY)]
        return self.with_stored_weights(_refused(result, refusals))

    def with_stored_weights(self, result: PlanResult) -> PlanResult:
        """Return the result of a run whose 16-bit weights stay as they are stored."""
        return _refused(
            result, [result.refusal, self._about_weights(*self.stored_today) if self.stored_today else None]
        )

    def _about_scaling(self, result: PlanResult, scale: float | None) -> Judgement | None:
        """`scale` is the loss's fixed factor, or None under a scaler."""
        found = self.training.loss_scaling if result.peak else None
        if found and (found.verdict == "no scale fits" or (scale and found.lowest and scale < found.lowest)):
            return Judgement("unsafe", UNDERFLOWS)
        return None

    def _about_weights(self, fmt: str, verdict: UpdateVerdict, lost: float | None = None) -> Judgement | None:
        if verdict == "breaks":
            return Judgement("unsafe", "the first step is NaN")
        if verdict != "keeps":
            return Judgement("loses updates", None if lost is None else f"{lost:.0%} of its {fmt} {STAY_PUT}")
        kinds = (each.kind for each in self.training.cautions if fmt in each.formats and FP32.name not in each.formats)
        return next((Judgement("loses updates", _LOST[kind]) for kind in kinds if kind in _LOST), None)

    def _about_curve(self, name: str) -> Judgement | None:
        curve, exact = self.curves.get(name), self.curves.get(FP64.name)
        if curve is None or exact is None or exact.failure or not curve.losses:
            return None
        if curve.failure:
            return Judgement("unsafe", f"breaks at step {len(curve.losses)}")
        gap, amplified = curve.gap(exact) or 0.0, self.curves[HIGHEST.name].gap(exact) or 0.0
        if abs(gap) > _GAP + 2 * abs(amplified):
            return Judgement(
                "unsafe",
                f"loss ends {abs(gap):.0%} {'higher' if gap > 0 else 'lower'}" if gap < 10 else "loss ends far higher",
            )
        return None


def _refused(result: PlanResult, refusals: list[Judgement | None]) -> PlanResult:
    return replace(result, refusal=min(filter(None, refusals), key=lambda each: each.verdict != "unsafe", default=None))
