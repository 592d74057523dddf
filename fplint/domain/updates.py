"""Describe an experiment on small weight updates, and its outcome under each storage scheme."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fplint.domain.errors import FplintError
from fplint.domain.formats import FP32, Format

Rounding = Literal["nearest", "stochastic"]


@dataclass(frozen=True)
class ErrorCorrection:
    """Holds the settings of error correction."""

    range: float = 0.5  # of the correction, in spacings of the weight
    outer: Rounding = "nearest"  # of the weight
    inner: Rounding = "stochastic"  # of the correction


@dataclass(frozen=True)
class Experiment:
    format: Format
    weight: float
    step: float
    steps: int
    noise: float  # the standard deviation of a noisy step, over its mean
    correction: ErrorCorrection

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, (self.weight, self.step, self.noise))):
            raise FplintError("the weight, the step and the noise must be finite")
        if abs(self.step) < FP32.min_normal:
            raise FplintError("the step is zero, or too small for FP32: there would be no progress to measure")
        reach = max(abs(self.weight), abs(self.weight + self.step * self.steps))
        if reach + 6 * self.noise * abs(self.step) * math.sqrt(self.steps) > self.format.max:
            raise FplintError(
                f"the weight would overflow {self.format.name}, which ends at {self.format.max:.5g}: "
                "choose a smaller weight or step"
            )


@dataclass(frozen=True)
class StorageOutcome:
    """Holds one scheme's results over many copies of the weight. A scheme's value includes its correction."""

    progress: float  # movement achieved over movement intended
    uncertainty: float  # the standard error of `progress`
    bias: float  # the mean of the final error
    noise: float  # its standard deviation
    clamped: float  # the share of steps whose correction did not fit
    bytes: int
    trajectory: tuple[float, ...]  # the progress of one copy, at even intervals

    @property
    def keeps_updates(self) -> bool:
        return abs(self.progress - 1) <= 0.05 + 3 * min(self.uncertainty, 0.05) and self.clamped == 0


@dataclass(frozen=True)
class Simulation:
    experiment: Experiment
    weight: float  # as stored
    spacing: float  # from there to the next value in the step's direction
    equal: Mapping[str, StorageOutcome]
    noisy: Mapping[str, StorageOutcome]
