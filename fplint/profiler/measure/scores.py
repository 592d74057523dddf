"""Scoring plans with the user's `evaluate`, and telling how much of a drop may be noise."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fplint.domain.errors import FplintError
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST
from fplint.domain.results import Scoring
from fplint.ops.decompositions import no_fast_path
from fplint.ops.state import seeded
from fplint.profiler.measure.trial import Runner
from fplint.profiler.measure.verify import PlanResult, Scored, Verifier
from fplint.profiler.usercode import UserCodeError, user_code
from fplint.runtime.apply import layers, modules_of

_ABOUT_DTYPES = "It is given the model in FP32, and then in other dtypes: cast floating inputs to the model's."
_ROUNDING = 1e-12  # of the score: 0.9 - 0.89 is a little over 0.01


def score_of(evaluate: Callable[..., Any], runner: Runner, plan: Plan, seed: int = 0) -> float:
    """Call `evaluate` on the model under the plan. Its own arithmetic stays in FP32, as it would on a GPU."""
    batch = runner.task.subject.batches[0]
    under = runner.under(plan, batch, around=HIGHEST.name)
    with under as (model, _), no_fast_path(), seeded(seed), _must_be_used():
        modules = modules_of(model)
        emulated: dict[Any, Tensor] = {
            modules[path]: weight.data
            for path in layers.low_bit_schemes(modules)
            if type(weight := modules[path].get_parameter("weight")) is nn.Parameter
        }
        for weight in model.parameters():
            if type(weight) is nn.Parameter:  # it shares its storage with the user's, and `evaluate` may write to it
                weight.data = weight.data.clone()
        with user_code("evaluate(model)", _ABOUT_DTYPES):
            value = evaluate(model)
            if not all(torch.equal(module.weight.to(weight), weight) for module, weight in emulated.items()):
                raise RuntimeError("the quantised weights were overwritten: load weights before the profile")
    if getattr(value, "shape", None) is not None and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, Real):
        what = "None" if value is None else f"a {type(value).__name__}"
        what += f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise FplintError(f"evaluate(model) returned {what}: it must return one number, higher for a better model")
    return float(value)


@contextmanager
def _must_be_used() -> Iterator[None]:
    """Refuse a function that runs only other modules than those under the plan. Every plan would keep its score."""
    planned: set[bool] = set()
    with register_module_forward_pre_hook(lambda module, _: planned.add(layers.setting_of(module) is not None)):
        yield
    if planned == {False}:
        raise FplintError("evaluate(model) ran another model, such as a global one: use the model that it is given")


def baseline_scores(evaluate: Callable[..., Any], runner: Runner) -> list[float]:
    """Return FP32's score under two seeds, and under a third if those differ. The first is the one to keep."""
    scores: list[float] = []
    while len(scores) < (2 if len(set(scores)) < 2 else 3):
        scores.append(score_of(evaluate, runner, Plan(HIGHEST.name), len(scores)))
        if not math.isfinite(scores[-1]):
            shown = str(scores[-1]).replace("nan", "NaN")
            raise FplintError(f"evaluate(model) returned {shown} for the model in FP32, so there is no score to keep")
    return scores


@dataclass
class Scorer:
    evaluate: Callable[..., Any]
    max_drop: float
    baselines: list[float]
    verifier: Verifier
    _known: dict[Any, Scored] = field(default_factory=dict)
    _errors: dict[Any, float] = field(default_factory=dict)

    @property
    def calls(self) -> int:
        return len(self.baselines) + len(self._known)

    def known(self, result: PlanResult, runner: Runner | None = None) -> PlanResult:
        """Return the result with its score, if it has been given one."""
        if result.plan == Plan(HIGHEST.name) and runner is None:
            return replace(result, scored=self._scored(self.baselines[0]))
        return replace(result, scored=self._known.get((result.plan.key, runner is None), result.scored))

    def of(self, result: PlanResult, runner: Runner | None = None) -> PlanResult:
        """Return the result with its score. A `runner` starts from other weights than FP32."""
        key, result = (result.plan.key, runner is None), self.known(result, runner)
        if result.failure or (result.scored and result.scored.drop is not None):
            return result
        label = f"scoring a plan (call {self.calls + 1} of evaluate)"
        (self._known[key],) = self.verifier.ranks.map(label, lambda plan: self._call(plan, runner), [result.plan])
        self._errors[key] = result.error
        return self.known(result, runner)

    def _call(self, plan: Plan, runner: Runner | None) -> Scored:
        try:
            return self._scored(score_of(self.evaluate, runner or self.verifier.runner, plan))
        except UserCodeError as error:  # it worked in FP32, so this is the plan's failure
            return Scored(self.max_drop, failure=f"{error.reason} (in evaluate)")

    def _scored(self, score: float) -> Scored:
        drop = self.baselines[0] - score if math.isfinite(score) else math.inf
        is_at_limit = 0 < drop - self.max_drop <= _ROUNDING * abs(self.baselines[0])
        return Scored(self.max_drop, score, self.max_drop if is_at_limit else drop)

    @property
    def luck(self) -> float:
        """Return the most that the score rose under a plan. Rounding improves no model."""
        return max([0.0, *(-each.drop for each in self._known.values() if each.drop is not None)])

    @property
    def noise(self) -> float:
        return max(self.luck, max(self.baselines) - min(self.baselines))

    @property
    def largest_unnoticed(self) -> float:
        """Return the largest error of the output if no plan changed the score at all, and otherwise 0."""
        is_blind = all(each.drop == 0 for each in self._known.values())
        return max(self._errors.values(), default=0.0) if is_blind else 0.0

    def summary(self, name: str) -> Scoring:
        return Scoring(name, self.baselines[0], self.max_drop, self.noise, self.calls)
