"""What the watcher saw in a real run. Steps count from 0."""

from dataclasses import dataclass
from typing import Literal

from fplint.domain.blame import Repair

Cause = Literal["precision", "maths", "data"]


@dataclass(frozen=True)
class RunHazard:
    code: str
    step: int
    layer: str
    file: str | None
    line: int | None
    message: str
    value: float  # the number in the message
    runs_out: int | None = None  # where headroom shrinks, the step at which none is expected to be left
    rank: int | None = None


@dataclass(frozen=True)
class Failure:
    step: int
    what: str  # a clause, such as "the loss is NaN"
    cause: Cause | None  # None where the step could not be replayed
    layer: str
    file: str | None
    line: int | None
    reason: str  # a clause on the first op that went wrong, or on why it is not known
    repair: Repair | None = None  # its error is that of the loss
    notes: tuple[str, ...] = ()
    saved: str | None = None  # the folder that holds the step
    rank: int | None = None


@dataclass(frozen=True)
class Sample:
    """Holds the numbers of one step that was inspected. Each is None where it does not apply."""

    step: int
    headroom: float | None
    loss_scale: float | None
    lost_updates: float | None  # the share of 16-bit weights that their step left unchanged


@dataclass(frozen=True)
class WatchedRun:
    steps: int = 0
    skipped: int = 0  # by a GradScaler
    hazards: tuple[RunHazard, ...] = ()
    failure: Failure | None = None
    samples: tuple[Sample, ...] = ()
    notes: tuple[str, ...] = ()
