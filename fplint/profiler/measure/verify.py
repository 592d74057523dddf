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
from fplint.domain.results import Outcome, Verdict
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


@dataclass(frozen=True)
class PlanResult:
    plan: Plan
    trials: Sequence[Trial]  # one for each batch, those kept out of planning last
    planned_on: int
    seconds: float  # timed on a GPU, and otherwise the estimate
    estimated_seconds: float
    peak: float | None  # the largest value that fp16 has to hold, if the plan uses it
    refusal: Judgement | None = None  # by evidence from outside these trials, such as a loss curve

    @property
    def error(self) -> float:
        return max(trial.run.error for trial in self.trials)

    @property
    def planning_error(self) -> float:
        return max(trial.run.error for trial in self.trials[: self.planned_on])

    @property
    def failure(self) -> str | None:
        return next((trial.run.failure for trial in self.trials if trial.run.failure), None)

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
        """Return the one verdict on all the evidence, the gravest first."""
        if self.failure:
            return Judgement("fails")
        if (self.headroom or math.inf) < 1:
            return Judgement("unsafe", "overflows")
        if self.error == math.inf:
            is_reshaped = any(trial.run.has_other_shape for trial in self.trials)
            return Judgement("unsafe", "the output's shape changes" if is_reshaped else "NaN or inf")
        if self.refusal and self.refusal.verdict == "unsafe":
            return self.refusal
        if self.error > budget:
            return Judgement("over budget")
        if self.damage:
            return Judgement("unsafe", self.damage[0].reason)
        if self.refusal:
            return self.refusal
        return Judgement("low headroom" if (self.headroom or math.inf) < REQUIRED_HEADROOM else "within budget")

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
        )


@dataclass(frozen=True)
class Verifier:
    runner: Runner
    references: Sequence[Reference]
    planned_on: int
    ranks: Ranks
    timer: Callable[[Runner, Plan], float] | None = None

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
        return PlanResult(plan, trials, self.planned_on, seconds, estimate, max(peaks) or None)
