"""Optimizers that step half-precision weights."""

from collections.abc import Iterator
from typing import NamedTuple

from fplint.lint.query.program import Program
from fplint.lint.stubs.optimizers import ADAPTIVE
from fplint.lint.symbolic.dtypes import FLOAT16, Precision
from fplint.lint.symbolic.values import Obj, Value


class Training(NamedTuple):
    """An optimizer that rounds to nearest, on half-precision weights."""

    optimizer: Obj
    precision: Precision
    scaler: Value | None
    step: Value  # the first call that acts on the gradients

    @property
    def scaler_refuses(self) -> bool:
        return self.scaler is not None and self.precision.dtype == FLOAT16

    @property
    def divides_by_zero(self) -> bool:
        return self.precision.dtype == FLOAT16 and self.optimizer.kind in ADAPTIVE


def half_trainings(program: Program) -> Iterator[Training]:
    if program.has("masters") or program.is_test:
        return
    wrapped = {event.args[0] for event in program.find("escape") if _wraps(event.args[1].args[0])}
    steps = program.find("stepped")
    stepped = {event.args[0] for event in steps}
    for event in (*steps, *(each for each in program.find("left") if each.args[0] not in stepped)):
        optimizer = event.args[0]
        if event.precision and isinstance(optimizer, Obj) and optimizer not in wrapped:
            unscale = next((each for each in program.near(event, "scaler.unscale") if each.args[1] is optimizer), None)
            yield Training(optimizer, event.precision, event.argument(1), unscale or event)


def _wraps(callee: Value) -> bool:
    """Whether code that is given an optimizer may put master weights or its own rounding in between."""
    name = getattr(callee, "name", "").rpartition(".")[2].lower()
    return not any(word in name for word in ("schedul", "lr", "warmup", "train", "checkpoint", "save", "load", "log"))
