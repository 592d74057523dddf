"""Keep the findings of a run so far, in memory that does not grow with its steps."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from fplint.domain.watching import RunHazard, Sample, WatchedRun
from fplint.watcher.observers.base import Observation

_MOST_SAMPLES, _MOST_HAZARDS = 512, 100


class Findings:
    def __init__(self, on_finding: Callable[[WatchedRun], None]) -> None:
        self.run = WatchedRun()
        self._on_finding = on_finding
        self._places: set[object] = set()

    def change(self, **fields: object) -> None:
        self.run = replace(self.run, **fields)  # type: ignore[arg-type]
        self._on_finding(self.run)

    def warn(self, step: int, found: Iterable[Observation]) -> None:
        for each in found:
            site, code = each.site, each.kind.code
            if (code, site.source_line) not in self._places and len(self._places) < _MOST_HAZARDS:
                self._places.add((code, site.source_line))
                hazard = RunHazard(
                    code, step, site.layer, site.file, site.line, each.message, each.value, each.runs_out
                )
                self.change(hazards=(*self.run.hazards, hazard), steps=max(self.run.steps, step))

    def add(self, sample: Sample) -> None:
        samples = self.run.samples
        if len(samples) >= _MOST_SAMPLES:  # keep the first in each stretch of steps
            width = 2 * sample.step / _MOST_SAMPLES
            samples = tuple(reversed({each.step // width: each for each in reversed(samples)}.values()))
        self.run = replace(self.run, samples=(*samples, sample))
