"""Finds the steps of training whose model, dtype or scaler another file may give."""

from collections.abc import Iterator

from fplint.lint.query.graph import MOVES, ancestors, consumers, origin
from fplint.lint.query.program import Program
from fplint.lint.stubs.table import LOSSES
from fplint.lint.stubs.tensors import reduces_all
from fplint.lint.symbolic import events
from fplint.lint.symbolic.values import Obj, Value, items_of, storage


def training_steps(program: Program) -> Iterator[Value]:
    """Yields each optimizer, clip, moving average and update of weights."""
    yield from program.find("optimizer", events.Clip, events.AverageKept)
    for update in program.find("add", "sub", "lerp", "copy_"):
        if update.in_place and origin(storage(update)).op == "parameter":
            yield update


def depends_on_caller(program: Program, step: Value) -> bool:
    """Returns whether the step's weights come in as an argument, or it clips gradients that were made elsewhere."""
    if isinstance(step, events.Clip):
        return not program.near(step, *events.BACKWARDS, events.ScalerStep)
    pending = [step.argument(0, "params") or step]
    for value in pending:
        is_unbuilt = isinstance(value, Obj) and value.cls is not None and value.site is None
        is_parameter = value.option.endswith(")")  # those options are named "function(parameter)"
        if is_unbuilt or is_parameter:
            return True
        sources = (getattr(value, name, None) for name in ("owner", "base", "parent", "maybe_module"))
        if len(pending) < 50:
            pending += (*filter(None, sources), *items_of(value), *value.args)
    return False


def is_only_for_training(program: Program, value: Value) -> bool:
    """Returns whether it is part of a loss, or is computed only while a module is in training mode."""
    flags = (
        outcome for test, outcome in value.context.path.items() if isinstance(test, Obj) and test.name == "training"
    )
    later = (value, *consumers(program, value, MOVES | {"add", "sub", "mul", "div", "neg", "log", "log_softmax"}))
    is_averaged = any(each.op == "mean" and reduces_all(each) for each in later)
    return any(flags) or is_averaged or any(each.op in LOSSES for each in (*later, *ancestors(value)))
