"""Finds the steps of training that cannot be judged without the code around them."""

from collections.abc import Iterator

from fplint.lint.query.graph import origin
from fplint.lint.query.program import Program
from fplint.lint.symbolic import events
from fplint.lint.symbolic.values import Tensor, Value, storage


def open_steps(program: Program) -> Iterator[Value]:
    """Yields each optimizer, clip and update of weights. Other files may give its model, its dtype or its scaler."""
    yield from program.find("optimizer", events.Clip, events.ReducedLoad, events.AverageKept)
    for update in program.find("add", "sub", "lerp", "copy_"):
        if isinstance(update, Tensor) and update.in_place and origin(storage(update)).op == "parameter":
            yield update
