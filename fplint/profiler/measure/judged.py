"""Choosing the tensors whose error counts as the model's."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from fplint.domain.errors import FplintError
from fplint.domain.wording import some
from fplint.ops.events import OpId
from fplint.profiler.capture.graph import Trace, consumers, info, producer

_SOFTMAXES = ("_softmax", "_log_softmax")


@dataclass(frozen=True)
class JudgedOutput:
    name: str
    node: fx.Node
    logits: int | None = None  # the axis of the classes
    entering: tuple[OpId, int] | None = None  # unless it is an output: the op that takes it, and as which argument


def judged_outputs(trace: Trace, *, logits: bool = False) -> tuple[JudgedOutput, ...]:
    """Return what to judge: the floating outputs or, if there is only a loss or a choice, what enters it."""
    floating = {name: node for name, node in trace.outputs.items() if info(node).floating}
    if not any(info(node).shape and info(node).computed for node in floating.values()):
        behind = {found.node: found for name, node in trace.outputs.items() for found in _behind(node, name, logits)}
        if behind:
            return tuple(behind.values())
    if not any(info(node).computed for node in floating.values()):
        raise FplintError(
            "the model returns no tensor that is computed from floating-point ones, so there is no error to "
            "measure. Return the scores or activations that matter, as tensors."
        )
    return tuple(
        JudgedOutput(name, node, _class_axis(node, logits or "logit" in name.rpartition(".")[2].lower()))
        for name, node in floating.items()
    )


def describe(judged: Sequence[JudgedOutput]) -> str:
    return some(each.name + (" (each row's mean removed)" if each.logits is not None else "") for each in judged)


def _class_axis(node: fx.Node, marked: bool) -> int | None:
    shape = info(node).shape or ()
    axis = -1 if marked and shape else None
    for user in consumers(producer(node)):
        taken = user.all_input_nodes[0]
        if info(user).name in _SOFTMAXES and isinstance(dim := user.args[1], int):
            size = (info(taken).shape or (1,))[dim]
            if info(taken).shape == shape:
                axis = dim
            elif shape[-1:] == (size,):
                axis = -1
    return axis if axis is not None and shape and shape[axis] > 1 else None


def _behind(output: fx.Node, name: str, logits: bool) -> list[JudgedOutput]:
    """Return the tensors behind a scalar or integer output. A loss hides their error, and a choice has none."""
    found, pending, seen = [], [output], {output}
    while pending:
        node = pending.pop()
        for source in node.all_input_nodes:
            if source in seen or not info(source).computed:
                continue
            seen.add(source)
            if not (info(source).floating and info(source).shape):
                pending.append(source)
            elif not (info(node).matmul or info(node).moves or info(node).fused):
                user, taken = _start_of_line(node, source) if info(output).floating else (node, source)
                if taken in user.args:
                    what = "the loss" if info(output).floating else f"`{info(user).name}`"
                    axis = _class_axis(taken, logits)
                    label = f"{'the logits that enter' if axis is not None else 'what enters'} {what}"
                    found.append(JudgedOutput(label, taken, axis, (info(user).id, user.args.index(taken))))
    return found


def _start_of_line(user: fx.Node, taken: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Step back over the rest of the loss's own formula: its source line, and a log-softmax before it."""
    while True:
        maker = producer(taken)
        sources = [source for source in maker.all_input_nodes if info(source).computed and info(source).floating]
        in_formula = info(maker).site == info(user).site or info(maker).name == "_log_softmax"
        if len(sources) != 1 or info(maker).matmul or info(maker).fused or not in_formula:
            return user, taken
        user, taken = maker, sources[0]
