"""A plan's trials on every batch, summed up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import NamedTuple

from fplint.domain.formats import FP16
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.domain.plans import Plan
from fplint.domain.results import OVERFLOWS, Objective, Outcome, Verdict
from fplint.domain.schemes import (
    IN_FP16,
    IN_FP32,
    Scheme,
)
from fplint.profiler.hazards.seen import Seen
from fplint.profiler.measure.reference import Reference
from fplint.profiler.measure.trial import Runner, Trial
from fplint.profiler.ranks import Ranks


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str | None = None


class Scored(NamedTuple):
    """Holds what `evaluate` made of a plan."""

    max_drop: float
    score: float | None = None  # None until it has been called
    drop: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class PlanResult:
    plan: Plan
    trials: Sequence[Trial]  # one for each batch, those kept out of planning last
    planned_on: int
    seconds: float  # timed on a GPU, and otherwise the estimate
    estimated_seconds: float
    peak: float | None  # the largest value that fp16 has to hold, if the plan uses it
    refusal: Judgement | None = None  # by evidence from outside these trials, such as a loss curve
    scored: Scored | None = None  # where a score judges plans

    @property
    def error(self) -> float:
        return max(trial.run.error for trial in self.trials)

    @property
    def planning_error(self) -> float:
        return max(trial.run.error for trial in self.trials[: self.planned_on])

    @property
    def failure(self) -> str | None:
        failures = (*(trial.run.failure for trial in self.trials), self.scored and self.scored.failure)
        return next(filter(None, failures), None)

    def cost(self, objective: Objective) -> float:
        return self.trials[0].work.weight_bytes if objective == "memory" else self.seconds

    @property
    def headroom(self) -> float | None:
        return FP16.max / self.peak if self.peak else None

    @property
    def damage(self) -> list[Seen]:
        return [each for trial in self.trials for each in trial.run.damage]

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for schemes in self.trials[0].run.schemes.values() for scheme in schemes}

    def judge(self, budget: float) -> Judgement:
        """Return the one verdict on all the evidence, the gravest first.

        An infinite budget leaves it to the score whether the output is good enough.
        """
        if self.failure:
            return Judgement("fails")
        if (self.headroom or math.inf) < 1:
            return Judgement("unsafe", OVERFLOWS)
        if any(trial.run.error == math.inf and not trial.run.has_other_shape for trial in self.trials):
            return Judgement("unsafe", "NaN or inf")
        if self.error == math.inf > budget:
            return Judgement("unsafe", "the output's shape changes")
        if self.refusal and self.refusal.verdict == "unsafe":
            return self.refusal
        if self.error > budget:
            return Judgement("over budget")
        if self.damage and budget < math.inf:
            return Judgement("unsafe", self.damage[0].reason)
        if self.refusal:
            return self.refusal
        if self.scored and self.scored.drop is not None and not self.scored.drop <= self.scored.max_drop:
            if math.isfinite(self.scored.drop):
                return Judgement("over budget", "the score drops too far")
            return Judgement("unsafe", f"the score is {self.scored.score}".replace("nan", "NaN"))
        if (self.headroom or math.inf) < REQUIRED_HEADROOM:
            return Judgement("low headroom")
        return Judgement("not scored" if self.scored and self.scored.drop is None else "within budget")

    def may_hold(self, budget: float) -> bool:
        """Whether nothing refuses it so far."""
        return self.judge(budget).verdict in ("within budget", "not scored")

    def holds(self, budget: float) -> bool:
        return self.judge(budget).verdict == "within budget"

    def scheme_of(self, layer: str) -> Scheme:
        """Return the scheme that does most of the layer's work."""
        return self._schemes.get(layer, IN_FP32)

    @cached_property
    def _schemes(self) -> dict[str, Scheme]:
        matmuls = sorted(self.trials[0].work.matmuls.items(), key=lambda item: item[1].flops)
        return {site.layer: each.scheme for site, each in matmuls}

    def outcome(self, budget: float, baseline: "PlanResult") -> Outcome:
        if self.failure:
            return Outcome("fails", math.inf, failure=self.failure)
        verdict, reason = self.judge(budget)
        agreements = [trial.agreement for trial in self.trials if trial.agreement]
        metrics = [trial.metric for trial in self.trials if trial.metric is not None]
        return Outcome(
            verdict=verdict,
            reason=reason,
            error=self.error,
            speedup=None if baseline.failure else baseline.seconds / self.seconds if self.seconds else 1.0,
            weight_bytes=self.trials[0].work.weight_bytes,
            activation_bytes=self.trials[0].work.activation_bytes,
            headroom=self.headroom,
            top1_agreement=fmean(same for same, _ in agreements) if agreements else None,
            kl=sum(divergence for _, divergence in agreements) / len(agreements) if agreements else None,
            metric=sum(metrics) / len(metrics) if metrics else None,
            held_out_error=max((trial.run.error for trial in self.trials[self.planned_on :]), default=None),
            score=self.scored.score if self.scored else None,
            drop=self.scored.drop if self.scored else None,
            held_bytes=self.trials[0].work.held_bytes if self.plan.low_bit else None,
        )


@dataclass(frozen=True)
class Verifier:
    runner: Runner
    references: Sequence[Reference]
    planned_on: int
    ranks: Ranks
    timer: Callable[[Runner, Plan], float] | None = None
    max_drop: float | None = None  # with one, no plan holds until it has been scored

    def verify(self, plans: Sequence[Plan], label: str, *, must_run: bool = False) -> list[PlanResult]:
        jobs = [(plan, reference) for plan in plans for reference in self.references]
        trials = self.ranks.map(label, lambda job: self.runner.try_plan(*job, must_run=must_run), jobs)
        count = len(self.references)
        return [self._sum_up(plan, trials[place * count : (place + 1) * count]) for place, plan in enumerate(plans)]

    def _sum_up(self, plan: Plan, trials: Sequence[Trial]) -> PlanResult:
        peaks = [0.0]
        for trial, reference in zip(trials, self.references, strict=True):
            peaks += [trial.run.ranges.peak, trial.run.ranges.overflow.value if trial.run.ranges.overflow else 0.0]
            peaks += [
                seen.peak
                for site, seen in reference.values.ranges.items()
                if IN_FP16 in trial.run.schemes.get(site, ()) and not site.backward
            ]
        estimate = trials[0].work.seconds(self.runner.gpu)
        runs = not any(trial.run.failure for trial in trials)
        seconds = (
            self.ranks.map("timing", partial(self.timer, self.runner), [plan])[0] if self.timer and runs else estimate
        )
        scored = None if self.max_drop is None else Scored(self.max_drop)
        return PlanResult(plan, trials, self.planned_on, seconds, estimate, max(peaks) or None, scored=scored)
