"""Follow a GradScaler's skipped steps, which are no failure unless no scale would help."""

from collections.abc import Iterator

from fplint.domain import hazards as kinds
from fplint.ops.sites import Site
from fplint.watcher.observers.base import Observation

_STREAK = 3  # skipped steps in a row that get a replay
_FALL, _LOW = 1024, 64  # a scale has collapsed once it has fallen this many times, to this or less


class Scaling:
    def __init__(self) -> None:
        self.scale: float | None = None
        self.skipped = 0
        self._streak = 0
        self._best = 0.0  # the highest scale at which a step was made
        self._has_collapsed = False
        self._replays = 4  # that may still be spent on skipped steps

    def note(self, scale: float, *, is_skipped: bool) -> None:
        self.scale, self._streak = scale, self._streak + 1 if is_skipped else 0
        self.skipped += is_skipped
        self._best = self._best if is_skipped else max(self._best, scale)

    @property
    def collapses(self) -> bool:
        """Whether this skipped step is the first to take the scale so low."""
        if self._has_collapsed or not self._streak or self.scale is None:
            return False
        return self.scale <= 1 or self.scale <= min(self._best / _FALL, _LOW)

    def takes_a_replay(self) -> bool:
        """Whether this skipped step is worth replaying unscaled. A new scaler skips several by design."""
        is_suspect = bool(self._best) and self._streak == _STREAK and self._replays > 0
        self._replays -= is_suspect
        return is_suspect or self.collapses

    def warnings(self, site: Site, cause: str) -> Iterator[Observation]:
        if self.collapses and self.scale is not None:
            self._has_collapsed = True
            start = f" from {self._best:,g}" if self._best > self.scale else ""
            message = f"the loss scale has fallen{start} to {self.scale:,g}, after {self.skipped:,} skipped steps"
            yield Observation(kinds.SCALE_COLLAPSE, site, self.scale, message + (f": {cause}" if cause else ""))
