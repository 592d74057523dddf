"""Choosing which of a profile's runs to explain, and how much to spend on their repairs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fplint.domain.blame import Blame
from fplint.domain.errors import FplintError
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.profiler.blame.explain import Explainer
from fplint.profiler.blame.regions import wide_modules
from fplint.profiler.measure.verify import PlanResult, Verifier
from fplint.profiler.options import TODAY
from fplint.profiler.plan.knapsack import TIE

_USUAL_FIRST = ("bf16", "fp16", "autocast-bf16", "autocast-fp16", "high")
_SPARE_FLOPS = 1e11  # a model that is cheap to run gets as many reruns as this buys
_FEWEST_RERUNS, _RERUNS_IF_ASKED, _MOST_RERUNS = 2, 16, 32


@dataclass
class Explanations:
    verifier: Verifier
    recipes: Mapping[str, PlanResult]
    budget: float
    asked: str | None
    found: dict[str, Blame] = field(default_factory=dict)
    _wide: dict[str, list[str]] = field(default_factory=dict)

    def misses(self, result: PlanResult) -> bool:
        """Whether the run itself shows a loss. A refusal for lost updates, say, has no line."""
        return replace(result, refusal=None, scored=None).judge(self.budget).verdict in ("over budget", "unsafe")

    @property
    def fastest_miss(self) -> str | None:
        missing = {name: self.recipes[name] for name in _USUAL_FIRST if name in self.recipes}
        missing = {name: each for name, each in missing.items() if self.misses(each)}
        if self.verifier.references[0].trace.work > _SPARE_FLOPS / 10 and self.misses(self.recipes[HIGHEST.name]):
            return None  # one explanation is all that a costly model gets, and FP32's says more
        least = min((each.seconds for each in missing.values()), default=math.inf)
        return next((name for name, each in missing.items() if each.seconds <= (1 + TIE) * least), None)

    def wide_modules(self) -> dict[str, list[str]]:
        """Return, for the recipes like the fastest that misses, the modules that its blame says to keep wide."""
        if (name := self.fastest_miss) is None:
            return {}
        self._explain(name, self.verifier, self.recipes[name])
        alike = (other for other, each in self.recipes.items() if RECIPES[other].kind == RECIPES[name].kind)
        return {other: self._wide[name] for other in alike if self._wide[name] and self.misses(self.recipes[other])}

    def report(self, today: tuple[Verifier, PlanResult] | None, *, by_default: bool) -> dict[str, Blame]:
        """Return what was asked for or else, by default, what misses: today, FP32 itself, and the fastest recipe."""
        runs = {name: (self.verifier, each) for name, each in self.recipes.items()} | ({TODAY: today} if today else {})
        usual = (name for name in (TODAY, HIGHEST.name, self.fastest_miss) if name in runs and by_default)
        names = [self.asked] if self.asked else [name for name in usual if name and self.misses(runs[name][1])]
        for name in names:
            same = (other for other in self.found if runs[other][1].trials is runs[name][1].trials)
            if twin := next(same, None):
                self.found[name] = self.found[twin]
            self._explain(name, *runs[name])
        return {name: self.found[name] for name in names}

    def _explain(self, name: str, verifier: Verifier, result: PlanResult) -> None:
        if name in self.found:
            return
        self._wide[name] = []
        if result.failure:
            self.found[name] = Blame(math.inf, "error", (), 0.0, (f"It fails to run: {result.failure}",))
            return
        verifier.ranks.announce(f"explaining {name}")
        emulated = replace(verifier, runner=replace(verifier.runner, native=False), timer=None)
        explainer = Explainer(emulated, result, self.budget, self.recipes[HIGHEST.name].error)
        try:
            self._wide[name] = wide_modules(explainer.found[0])
            self.found[name] = explainer.blame(self._reruns(name))
        except (RuntimeError, IndexError, FplintError) as error:  # the verdicts stand without it
            note = f"Its ops could not be replayed: {str(error).strip().splitlines()[0]}"
            self.found[name] = Blame(result.error, "error", (), 0.0, (note,))

    def _reruns(self, name: str) -> int:
        if self.asked and name != self.asked:
            return 0
        affordable = int(_SPARE_FLOPS / self.verifier.references[0].trace.work)
        return min(max(affordable, _RERUNS_IF_ASKED if self.asked else _FEWEST_RERUNS), _MOST_RERUNS)
