"""Defines what a program does besides computing tensors. Stubs emit these events, and rules find them by type."""

from dataclasses import dataclass
from typing import dataclass_transform

from fplint.lint.symbolic.dtypes import DTypeInfo
from fplint.lint.symbolic.values import Obj, Value


@dataclass_transform(eq_default=False)
class Event(Value):
    """An event is in the trace like any value. Each subclass is a dataclass that is compared by identity."""

    def __init_subclass__(cls) -> None:
        if cls.__annotations__:
            dataclass(eq=False, repr=False)(cls)


class MainGuard(Event):
    """The file tests `__name__ == "__main__"`."""


class ScriptWork(Event):
    """The code parses a command line, hands a function to a launcher, or runs its own functions on import."""


class SkippedCall(Event):
    """The interpreter ran out of budget and did not follow a call, which may have done anything."""


class Yield(Event):
    """A generator, fixture or context manager lets its caller run."""


class GpuUse(Event):
    """Something is made on a GPU or moved to one."""


class Factorisation(Event):
    """A matrix is factorised or inverted, or a linear system is solved."""


class Collective(Event):
    """Tensors are reduced or gathered across ranks."""


class MasterWeights(Event):
    """A library that may keep float32 master weights or its own loss scale is in use."""


class ReducedPrecision(Event):
    """A training framework may be set to half precision."""


class ReducedLoad(Event):
    """A pretrained model is loaded in a dtype that is not known to be float32."""

    model: Obj


class CudnnConfigured(Event):
    """cuDNN is switched off, or its flags are set as a group."""


class AutocastCacheCleared(Event):
    """Autocast's cached copies of the weights are dropped by hand."""


class HalfTested(Event):
    """A half dtype is compared with another dtype, so the code may adapt to it."""


class HalvesToldApart(Event):
    """A half dtype is compared with float16 or with bfloat16."""


class AutocastEntered(Event):
    caches_weights: bool  # False unless it is certain


class DefaultDtypeSet(Event):
    precision: DTypeInfo | None


class ModuleCast(Event):
    precision: DTypeInfo | None


class Compile(Event):
    precision: DTypeInfo | None  # of the module's weights


class FlagEvent(Event):
    flag: str


class FlagRead(FlagEvent):
    """The event also stands for the value that is read, so that writing it back can be recognised."""


class FlagWrite(FlagEvent):
    value: Value


class ManualSeed(Event):
    """A random generator is seeded."""

    seed: Value | None


class Assertion(Event):
    claim: Value


class HalfStore(Event):
    """A half-precision value is stored where another was."""

    old: Value
    new: Value
    outlives_call: bool
    precision: DTypeInfo | None
    every_step: bool = False  # a library repeats it, although no loop is in sight


class AverageKept(Event):
    """A library keeps a moving average of a model, in the model's dtype."""

    model: Value


class Escape(Event):
    """An optimizer or a scaler is passed to code that the interpreter cannot see."""

    target: Obj
    call: Obj  # the result, whose operands are the callee and its arguments


class GradAssigned(Event):
    grad: Value


class Backward(Event):
    """A loss is backpropagated with no scaler or framework."""

    loss: Value
    gradient: Value | None  # one that is passed in, which may carry a scale


class ScaledBackward(Event):
    scaler: Value
    loss: Value


class FrameworkBackward(Event):
    precision: DTypeInfo | None  # of the framework's autocast


class FrameworkUnscale(Event):
    """A framework unscales the gradients, perhaps to clip them."""


class Clip(Event):
    limit: Value
    modules: list[Obj]  # whose gradients are clipped, as far as is known


class ZeroGrad(Event):
    optimizer: Value


class OptimizerWeights(Event):
    """A known optimizer's weights are recorded when it steps, and at the end of the root that built it."""

    optimizer: Obj
    scaler: Value | None
    at_step: bool
    precision: DTypeInfo | None  # of the half-precision weights that it is sure to update


class Step(Event):
    optimizer: Value


class OptimizerStep(Step):
    """`step()` is called directly on an optimizer, or on something unknown that may be one."""


class ScalerStep(Step):
    scaler: Value


class ScalerUnscale(Event):
    optimizer: Value
    scaler: Value


class ScalerUpdate(Event):
    scaler: Value


class ScalerRestored(Event):
    """A scaler's state is loaded."""

    scaler: Value


BACKWARDS = (Backward, ScaledBackward, FrameworkBackward)
