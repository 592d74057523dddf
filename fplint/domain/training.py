"""`profile --train` adds these values to a profile. Shares run from 0 to 1, and their mappings are keyed by format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

RateSource = Literal["given", "schedule", "optimizer", "assumed"]
UpdateVerdict = Literal["keeps", "slows", "stalls", "breaks"]
ScalingVerdict = Literal["fits", "underflows", "overflows", "no scale fits", "forward fails"]

STEPS = 54  # of a whole run that measures lost updates


@dataclass(frozen=True)
class OptimizerUsed:
    name: str
    assumed: bool  # the target has none
    needs_closure: bool
    lr: float | None  # the largest among its groups; None if it chooses its own
    lr_source: RateSource
    keeps_small_steps: bool = False  # in 16-bit weights, by master weights of its own or the like


@dataclass(frozen=True)
class LossScaling:
    """Describes the backward pass under autocast-fp16. The verdict is on running it without a scale."""

    verdict: ScalingVerdict
    lost: float | None = None  # the share of FP32's nonzero gradient elements that are zero without a scale
    lost_when_scaled: float | None = None  # the same at the highest scale
    error: float | None = None  # what going without a scale adds to the gradient's relative error
    lowest: float | None = None  # the range of scales that neither underflow nor overflow: powers of two
    highest: float | None = None
    init_scale: float | None = None  # for GradScaler, where its own first scale lies outside that range


@dataclass(frozen=True)
class LayerUpdates:
    name: str  # of the module that holds the weights
    elements: int
    lost: Mapping[str, float]
    idle: float


@dataclass(frozen=True)
class SchemeOutcome:
    """Says how well one storage scheme adds the optimizer's steps to 16-bit weights."""

    bytes: int  # per parameter, besides its gradient and the optimizer's state
    progress: float  # movement achieved over movement intended
    error: float  # the distance from where the steps should have led, over the length of that way
    keeps_updates: bool


@dataclass(frozen=True)
class Storage:
    cheapest: str  # of the schemes that keep the updates
    advised: str  # the cheapest of them that a known library offers for this optimizer
    code: tuple[str, ...]  # what to type for that one; nothing for master weights, which every plan has
    schemes: Mapping[str, SchemeOutcome]
    format: str = "bf16"  # fp16 on a GPU without it


@dataclass(frozen=True)
class Caution:
    """Says what else goes wrong once the model, and with it the optimizer's state, is stored in one of `formats`."""

    kind: Literal["weight decay", "moment decay", "epsilon", "statistics"]
    formats: tuple[str, ...]
    message: str  # a clause


@dataclass(frozen=True)
class Curve:
    losses: tuple[float, ...]  # before each step; it ends early at a failure
    skipped: int = 0  # steps that the loss scaler left out
    failure: str | None = None

    def gap(self, exact: "Curve") -> float | None:
        """Return how far the loss ends above `exact`, as a share of it, after as many updates.

        The last quarter of the steps is compared. Steps that a scaler skipped while it found its scale are excused.
        """
        steps = min(len(self.losses), len(exact.losses) + self.skipped)
        length = math.ceil(steps / 4)
        updates = max(steps - self.skipped, length)
        if self.skipped > steps / 2:  # it never found one
            updates = min(steps, len(exact.losses))
        ours, theirs = self.losses[steps - length : steps], exact.losses[updates - length : updates]
        size = sum(map(abs, theirs))
        return (sum(ours) - sum(theirs)) / size if 0 < size < math.inf and not self.failure else None


@dataclass(frozen=True)
class TrainingResult:
    optimizer: OptimizerUsed
    gradient_noise: float | None  # between two batches of the real size; None with one batch
    loss_scaling: LossScaling | None  # None if fp16 is no candidate
    loss_scale: float  # with which fp16 was profiled
    lost_updates: Mapping[str, float]  # the share of trainable elements that a step fails to move
    idle: float  # the part of that share which FP32 does not move either, such as unused embeddings
    progress: Mapping[str, float]  # movement achieved over movement intended
    verdicts: Mapping[str, UpdateVerdict]
    measured_at: tuple[int, int]  # the first and the last step that `lost_updates` averages
    diverged: bool  # the run ended early, since it was no longer finite
    memorised: bool  # its loss fell tenfold on the repeated batches, which shrinks the steps
    layers: tuple[LayerUpdates, ...]
    storage: Storage
    cautions: tuple[Caution, ...]
    curves: Mapping[str, Curve]  # with --steps: "fp64", then recipes by name, and "the plan" and "today" if they differ
    loss_refuses_autocast: bool = False  # it holds binary_cross_entropy
    loss_outside_autocast: bool = False  # the script computes it there
