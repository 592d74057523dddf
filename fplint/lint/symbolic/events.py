"""Defines what a program does besides computing tensors. Stubs emit these events, and rules find them by type."""

from dataclasses import dataclass

from fplint.lint.symbolic.dtypes import Precision
from fplint.lint.symbolic.values import Obj, Value


class Event(Value):
    """An event has a site, a context and an order in the trace, like any value."""


class MainGuard(Event):
    """The file tests `__name__ == "__main__"`."""


class ScriptWork(Event):
    """The code parses a command line, hands a function to a launcher, or runs its own functions on import."""


class SkippedCall(Event):
    """The interpreter ran out of budget and did not follow a call, which may have done anything."""


class GpuUse(Event):
    """Something is made on a GPU or moved to one."""


class Collective(Event):
    """Tensors are reduced or gathered across ranks."""


class MasterWeights(Event):
    """A library that may keep float32 master weights or its own loss scale is in use."""


class ReducedPrecision(Event):
    """A training framework may be set to half precision."""


class ReducedLoad(Event):
    """A pretrained model is loaded in a dtype that is not known to be float32."""


class CudnnConfigured(Event):
    """cuDNN is switched off, or its flags are set as a group."""


class AutocastCacheCleared(Event):
    """Autocast's cached copies of the weights are dropped by hand."""


@dataclass(eq=False)
class AutocastEntered(Event):
    caches_weights: bool  # for certain


@dataclass(eq=False)
class DefaultDtypeSet(Event):
    precision: Precision | None


@dataclass(eq=False)
class ModuleCast(Event):
    precision: Precision | None


@dataclass(eq=False)
class Compile(Event):
    precision: Precision | None  # of the module's weights


@dataclass(eq=False)
class FlagEvent(Event):
    flag: str


class FlagRead(FlagEvent):
    """The event also stands for the value that is read, so that writing it back can be recognised."""


@dataclass(eq=False)
class FlagWrite(FlagEvent):
    value: Value


@dataclass(eq=False)
class Seed(Event):
    seed: Value | None


@dataclass(eq=False)
class Assertion(Event):
    claim: Value


@dataclass(eq=False)
class HalfStore(Event):
    """A half-precision value is stored where another was."""

    old: Value
    new: Value
    outlives_call: bool
    precision: Precision | None
    every_step: bool = False  # a library repeats it, although no loop is in sight


@dataclass(eq=False)
class Escape(Event):
    """An optimizer or a scaler is passed to code that the interpreter cannot see."""

    target: Obj
    callee: Value


@dataclass(eq=False)
class GradAssigned(Event):
    grad: Value


@dataclass(eq=False)
class Backward(Event):
    loss: Value
    gradient: Value | None  # one that is passed in, which may carry a scale


@dataclass(eq=False)
class ScaledBackward(Event):
    scaler: Value
    loss: Value


@dataclass(eq=False)
class FrameworkBackward(Event):
    precision: Precision | None  # of the framework's autocast


class FrameworkUnscale(Event):
    """A framework unscales the gradients, perhaps to clip them."""


@dataclass(eq=False)
class Clip(Event):
    limit: Value
    modules: list[Obj]  # whose gradients are clipped, as far as is known


@dataclass(eq=False)
class ZeroGrad(Event):
    optimizer: Value


@dataclass(eq=False)
class Step(Event):
    optimizer: Value


class OptimizerStep(Step):
    """`step()` is called directly on an optimizer, or on something unknown that may be one."""


@dataclass(eq=False)
class OptimizerWeights(Event):
    """A known optimizer's weights are recorded when it steps, and at the end of the root that built it."""

    optimizer: Obj
    scaler: Value | None
    at_step: bool
    precision: Precision | None  # of the half-precision weights that it is sure to update


@dataclass(eq=False)
class ScalerUnscale(Event):
    optimizer: Value
    scaler: Value


@dataclass(eq=False)
class ScalerStep(Step):
    scaler: Value


@dataclass(eq=False)
class ScalerUpdate(Event):
    scaler: Value


@dataclass(eq=False)
class ScalerRestored(Event):
    scaler: Value


BACKWARDS = (Backward, ScaledBackward, FrameworkBackward)
