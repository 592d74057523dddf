"""Searching for the cheapest plan that keeps a score, in few calls of `evaluate`.

For each error of the output, the sensitivities give the cheapest plan. So only one number is searched for: the largest
error that the score can bear.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fplint.domain.formats import FP32
from fplint.profiler.measure.scores import Scorer
from fplint.profiler.measure.verify import PlanResult
from fplint.profiler.plan.candidates import BROKEN, MARGIN, Candidate, candidates_on
from fplint.profiler.plan.search import Planner

_CALLS = 11  # of `evaluate` in all, unless that leaves fewer than the next for mixed plans
_FEWEST_MIXED = 4
_MOST_STEPS = 24  # most need no call
_CLOSE = 1.03  # errors that differ by less give about the same plan
_INSIDE = 0.2  # a guess stays this far from either end of the range, so that the range always shrinks


class _Point(NamedTuple):
    error: float
    drop: float | None = None  # None where no score was taken


@dataclass
class ScoreSearch:
    planner: Planner
    scorer: Scorer
    _kept: list[PlanResult] = field(default_factory=list)
    _refused: list[PlanResult] = field(default_factory=list)

    def search(self, starts: Mapping[str, PlanResult], uniform: Iterable[PlanResult]) -> PlanResult:
        """Return the best plan or, if none holds, the most accurate."""
        planner, left = self.planner, list(starts.values())
        for each in (left.pop(0), *uniform):  # FP32's score is known, and the report shows the others'
            self._try(each, is_fitted=False)
        while left := [
            each
            for each in left
            if planner.could_win(planner.cost(each), each.plan, self._kept) and not self._is_hopeless(each)
        ]:
            chosen = planner.best(left)
            left = [each for each in left if each is not chosen]
            self._try(chosen, is_fitted=False)
        self._mix(candidates_on(planner.problem, list(starts.values()), starts))
        return planner.best(self._kept) if self._kept else self.scorer.of(planner.most_accurate())

    def _mix(self, candidates: list[Candidate]) -> None:
        planner, calls = self.planner, max(_CALLS, self.scorer.calls + _FEWEST_MIXED)
        errors = [each.planning_error for each in self._kept if each.planning_error < math.inf]
        low = _Point(max([*errors, FP32.roundoff]) / 4)  # an estimate may be below the measured error
        high, error = None, planner.problem.target
        for _ in range(_MOST_STEPS):
            candidate = self._cheapest(candidates, error)
            if candidate is None or not self._is_cheaper(candidate.cost):
                low = _Point(error, low.drop)
            elif high is None and (twin := self._refused_at(candidate.cost)):
                high = _Point(candidate.error, _drop(twin))
            else:
                assert candidate.plan
                result = planner.verify(candidate.plan)
                if result.judge(planner.problem.budget).verdict in BROKEN and not result.plan.low_bit:
                    if not candidate.avoid_overflow(result):
                        candidates.remove(candidate)
                    continue
                result, holds = self._try(result, is_fitted=True)
                if result.failure or (result.peak and result.judge(planner.problem.budget).verdict in BROKEN):
                    candidates.remove(candidate)  # the recipe is to blame, and a smaller error would not help
                elif holds:
                    low = _Point(error, _drop(result))
                else:
                    high = _Point(min(error, candidate.error), _drop(result))
            if self.scorer.calls >= calls or (low.error >= error and high is None):
                return
            if high and high.error < _CLOSE * low.error:
                return
            error = self._between(low, high) if high else error

    def _cheapest(self, candidates: Iterable[Candidate], error: float) -> Candidate | None:
        """Return the candidate with the cheapest plan of this error. The first wins a near tie, so bf16 beats fp16."""
        best = None
        for each in candidates:
            each.aim(error)
            if each.plan and (best is None or self.planner.problem.is_cheaper(each.cost, best.cost)):
                best = each
        return best

    def _between(self, low: _Point, high: _Point) -> float:
        """Guess the error at which the drop is just allowed. Until two drops show otherwise, it goes as the square."""
        goal, span, share = 0.9 * self._room, math.log(high.error / low.error), 0.5
        if goal and high.drop and goal < high.drop < math.inf:
            power = math.log(high.drop / low.drop) / span if low.drop and self.scorer.noise < low.drop < goal else 2
            share = 1 - math.log(high.drop / goal) / power / span
        return low.error * math.exp(span * min(max(share, _INSIDE), 1 - _INSIDE))

    def _try(self, result: PlanResult, *, is_fitted: bool) -> tuple[PlanResult, bool]:
        holds = self.planner.accepts(result, is_fitted=is_fitted)
        if holds:
            result = self.scorer.of(result)
            has_room = not is_fitted or (_drop(result) or 0.0) <= self._room
            holds = result.holds(self.planner.problem.budget) and has_room
        (self._kept if holds else self._refused).append(result)
        return result, holds

    @property
    def _room(self) -> float:
        """The drop that a mixed plan may have. It was picked for scoring well, so it may have been lucky."""
        return max(0.0, MARGIN * self.scorer.max_drop - self.scorer.luck)

    def _is_cheaper(self, cost: float) -> bool:
        return all(self.planner.problem.is_cheaper(cost, self.planner.cost(each)) for each in self._kept)

    def _is_hopeless(self, result: PlanResult) -> bool:
        """Whether a more accurate recipe has already lost too much of the score."""
        lost = (each for each in self._refused if 0 < (_drop(each) or 0) < math.inf and not each.plan.low_bit)
        return any(each.error <= result.error for each in lost)

    def _refused_at(self, cost: float) -> PlanResult | None:
        scored = (each for each in self._refused if _drop(each) is not None)
        is_cheaper = self.planner.problem.is_cheaper
        return next((each for each in scored if not is_cheaper(*sorted((cost, self.planner.cost(each))))), None)


def _drop(result: PlanResult) -> float | None:
    return result.scored.drop if result.scored else None
