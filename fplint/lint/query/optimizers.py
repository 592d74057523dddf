"""Finds optimizers that step half-precision weights."""

from collections.abc import Iterator
from typing import NamedTuple

from fplint.lint.query.program import Program
from fplint.lint.stubs.optimizers import ADAPTIVE
from fplint.lint.symbolic.dtypes import FLOAT16, DTypeInfo
from fplint.lint.symbolic.events import Escape, MasterWeights, OptimizerWeights, ScalerUnscale
from fplint.lint.symbolic.values import Obj, Value


class HalfTraining(NamedTuple):
    """An optimizer that rounds to nearest is updating half-precision weights."""

    optimizer: Obj
    precision: DTypeInfo
    scaler: Value | None
    step: Value  # the first call that acts on the gradients

    @property
    def scaler_refuses(self) -> bool:
        return self.scaler is not None and self.precision.dtype == FLOAT16

    @property
    def divides_by_zero(self) -> bool:
        return self.precision.dtype == FLOAT16 and self.optimizer.kind in ADAPTIVE


def half_trainings(program: Program) -> Iterator[HalfTraining]:
    if program.has(MasterWeights) or program.is_test:
        return
    wrapped = {event.target for event in program.events(Escape) if _wraps(event.callee)}
    snapshots = program.events(OptimizerWeights)
    steps = [each for each in snapshots if each.at_step]
    stepped = {each.optimizer for each in steps}
    for weights in (*steps, *(each for each in snapshots if each.optimizer not in stepped)):
        if weights.precision and weights.optimizer not in wrapped:
            near = (each for each in program.near(weights, ScalerUnscale) if isinstance(each, ScalerUnscale))
            step = next((each for each in near if each.optimizer is weights.optimizer), weights)
            yield HalfTraining(weights.optimizer, weights.precision, weights.scaler, step)


def _wraps(callee: Value) -> bool:
    """Returns whether code that is given an optimizer may put master weights or its own rounding in between."""
    name = getattr(callee, "name", "").rpartition(".")[2].lower()
    return not any(word in name for word in ("schedul", "lr", "warmup", "train", "checkpoint", "save", "load", "log"))
