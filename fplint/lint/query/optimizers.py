"""Finds optimizers that step half-precision weights."""

from collections.abc import Iterator
from typing import NamedTuple

from fplint.lint.query.program import Program
from fplint.lint.stubs.optimizers import ADAPTIVE
from fplint.lint.symbolic.dtypes import FLOAT16, DTypeInfo
from fplint.lint.symbolic.events import Escape, MasterWeights, OptimizerWeights, ScalerUnscale
from fplint.lint.symbolic.values import Obj, Value, items_of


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
        return self.precision.dtype == FLOAT16 and self.optimizer.name in ADAPTIVE


def half_trainings(program: Program) -> Iterator[HalfTraining]:
    if program.has(MasterWeights) or program.is_test:
        return
    snapshots = program.events(OptimizerWeights)
    steps = [each for each in snapshots if each.at_step]
    stepped = {each.optimizer for each in steps}
    for weights in (*steps, *(each for each in snapshots if each.optimizer not in stepped)):
        if weights.precision and (weights.at_step or not _may_be_wrapped(program, weights.optimizer)):
            near = (each for each in program.near(weights, ScalerUnscale) if isinstance(each, ScalerUnscale))
            step = next((each for each in near if each.optimizer is weights.optimizer), weights)
            yield HalfTraining(weights.optimizer, weights.precision, weights.scaler, step)


def _may_be_wrapped(program: Program, optimizer: Obj) -> bool:
    """Returns whether what unseen code made of the optimizer may take its place, with master weights in between.

    A result that is dropped cannot. One that is returned or passed on beside the optimizer is a companion, such as a
    scheduler.
    """
    calls = [each.call for each in program.users(optimizer) if isinstance(each, Escape)]
    groups = [items_of(optimizer.context.root.result), *(call.args for call in calls)]
    contents = [{each for value in group for each in (value, *items_of(value))} for group in groups]
    return any(not call.is_discarded and not any({optimizer, call} <= each for each in contents) for call in calls)
