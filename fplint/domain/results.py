"""The profiler reports these values. Mappings of errors are keyed by format name; an overflow is an infinite error."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from fplint.domain.blame import Blame
from fplint.domain.hazards import Hazard
from fplint.domain.plans import Plan
from fplint.domain.training import TrainingResult

Role = Literal["forward", "input-gradient", "weight-gradient"]
Verdict = Literal["within budget", "over budget", "low headroom", "loses updates", "unsafe", "fails", "not scored"]
Objective = Literal["speed", "memory"]

LOSS = "(the loss)"  # in place of a layer: what runs between the model's output and `backward`, such as a discriminator
UNDERFLOWS = "gradients underflow"  # why a run in fp16 is unsafe without a loss scale, or with any
OVERFLOWS = "overflows"  # why a run in fp16 is unsafe
UNSTABLE = "the result changes with the last digit of the inputs, so the formula itself is unstable"  # in FP64 too
STAY_PUT = "weights stay put"  # ends the reason of a run whose steps are rounded away
NO_WEIGHT = "it multiplies no stored weight"  # why attention, say, takes no low-bit scheme


@dataclass(frozen=True)
class Matmul:
    """Describes the calls of one matmul or convolution: one op, issued by one line of one layer."""

    op: str
    role: Role
    file: str | None
    line: int | None
    calls: int
    terms: int  # in each dot product
    flops: int
    condition: float  # norm(|A| |B|) / norm(A B)
    local_error: Mapping[str, float]
    probable_bound: Mapping[str, float]
    worst_case_bound: Mapping[str, float]


@dataclass(frozen=True)
class Layer:
    name: str
    file: str | None
    line: int | None
    flops: int
    local_error: Mapping[str, float]  # of its worst matmul
    sensitivity: Mapping[str, float]  # the model's error when this layer alone uses the format
    recommended: str
    peak: float  # the largest magnitude among its matmuls' operands and results
    rms: float  # the smallest root mean square among them
    matmuls: tuple[Matmul, ...]
    corrected: Mapping[str, float] = field(default_factory=dict)  # by what factor the tensor-core model raised errors
    sensitivity_by_role: Mapping[Role, Mapping[str, float]] = field(default_factory=dict)  # in training only
    cannot_take: Mapping[str, str] = field(default_factory=dict)  # the reason, by low-bit scheme


@dataclass(frozen=True)
class Outcome:
    """Says how the real model fared under one recipe or plan, on its worst batch."""

    verdict: Verdict
    error: float
    speedup: float | None = None  # over `highest`
    weight_bytes: int | None = None
    activation_bytes: int | None = None  # at their peak, on the profiled batch
    headroom: float | None = None  # 65,504 over the largest fp16 value; None without fp16
    top1_agreement: float | None = None
    kl: float | None = None
    metric: float | None = None
    held_out_error: float | None = None
    failure: str | None = None  # why the model does not run
    reason: str | None = None  # why it is unsafe or loses updates, in a few words
    score: float | None = None  # from `evaluate`, if it was called
    drop: float | None = None  # of that score, from FP32's
    held_bytes: int | None = None  # of the weights in the run that was verified, where some are low-bit


@dataclass(frozen=True)
class Scoring:
    """Describes the user's own measure of quality, by which the plan was chosen."""

    name: str
    baseline: float  # FP32's score
    max_drop: float
    noise: float  # how far the score moved with the random seed, or rose under a plan
    calls: int


@dataclass(frozen=True)
class Current:
    """Describes the program as it runs today: its stored dtypes, autocast, loss and optimizer."""

    outcome: Outcome
    setting: str  # in words
    flag: str  # its float32 matmul precision
    autocast: str | None  # the format
    stored: str | None  # the format of its 16-bit weights, if it has any


@dataclass(frozen=True)
class Uncovered:
    """Names an op that may hold a matmul which fplint cannot see."""

    op: str
    layer: str
    file: str | None
    line: int | None


@dataclass(frozen=True)
class Quantisation:
    """Holds what it takes to write a plan as torchao's code."""

    blocks: Mapping[str, int]  # by low-bit layer: how many of its weights share a scale
    uncast: tuple[str, ...]  # overridden modules that need only be left out of the cast, as a rotary embedding does
    by_torchao: bool  # or else the run that verified it had no torchao
    has_fast_path: bool = False  # torch's encoder layer, which bypasses its linear layers unless told not to


@dataclass(frozen=True)
class Profile:
    model: str
    gpu: str
    execution: Literal["emulated", "native"]  # native errors and speed-ups come from the GPU itself
    budget: float  # infinite where a score takes its place
    method: Literal["adjoint", "exact", "direct"]  # direct: first order was asked for, and did not hold
    judged: str  # what the error is the error of
    batches: int
    held_out: int
    recipes: Mapping[str, Outcome]
    plan: Plan
    outcome: Outcome  # of the plan
    layers: tuple[Layer, ...]
    hazards: tuple[Hazard, ...]
    uncovered: tuple[Uncovered, ...]
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    current_recipe: str | None = None
    current_detail: str = ""
    reference_metric: float | None = None
    checked: bool = False  # the plan was given, not searched for
    from_fp64: bool = False  # the model is FP64, and every recipe starts by casting it to FP32
    training: TrainingResult | None = None
    current: Current | None = None  # None where it is not known
    fp64: Outcome | None = None  # of `model.double()`, which is tried where no plan is within budget
    blame: Mapping[str, Blame] = field(default_factory=dict)  # by recipe, or "today"
    uniform: Mapping[str, Outcome] = field(default_factory=dict)  # by quantised scheme, on each layer that can take it
    scoring: Scoring | None = None
    optimize: Objective = "speed"
    batch_size: int | None = None  # that speed and memory are estimated for; None for a large one
    quantisation: Quantisation | None = None  # of a plan with low-bit layers
    asked: tuple[str, ...] = ()  # the schemes that the user named
    explained: str | None = None  # the recipe that they asked about
    details: tuple[str, ...] = ()  # notes on the method, which change nothing that a user would do
    expected_seconds: float | None = None  # that the profile itself was forecast to take

    @property
    def is_timed(self) -> bool:
        return self.execution == "native" and self.batch_size is None
