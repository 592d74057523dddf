"""One batch, captured and replayed in FP64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.errors import FplintError
from fplint.numerics.magnitudes import norm
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.capture.outputs import named_tensors
from fplint.profiler.capture.recorder import capture
from fplint.profiler.capture.replay import Observe, Replay
from fplint.profiler.hazards.choices import ReferenceChoices
from fplint.profiler.hazards.faults import Faults, not_finite
from fplint.profiler.hazards.values import ReferenceValues
from fplint.profiler.measure.error import ErrorNorm
from fplint.profiler.measure.judged import JudgedOutput, judged_outputs
from fplint.profiler.measure.uses import Uses
from fplint.profiler.subject import Batch
from fplint.profiler.task import Task

_NOISE = 1e6  # an output that is this many times larger in FP32 than in FP64 is zero but for rounding


@dataclass(frozen=True)
class Reference:
    batch: Batch
    trace: Trace
    error_norm: ErrorNorm
    outputs: dict[str, Tensor]  # every output in FP64, judged or not
    values: ReferenceValues
    choices: ReferenceChoices
    unpromoted: frozenset[str]  # ops that have no FP64 kernel
    uses: Uses
    fp32_failure: str  # where the model first stops being finite, if it does so in FP32 but not in FP64


def trace_of(task: Task, batch: Batch) -> Trace:
    trace = _captured(task, batch, every_float=False)
    if not any(info(node).computed for node in trace.outputs.values()) and not trace.decides:
        return _captured(task, batch, every_float=True)
    return trace


def reference_of(task: Task, batch: Batch, observers: Sequence[Observe] = (), trace: Trace | None = None) -> Reference:
    subject, trace = task.subject, trace or trace_of(task, batch)
    if task.train:
        judged = tuple(JudgedOutput(name, node) for name, node in trace.outputs.items())
    else:
        judged = judged_outputs(trace, logits=task.logits)
    values, choices = ReferenceValues(), ReferenceChoices(trace)

    observers = (values, choices, *observers)

    def observe(node: fx.Node, args: Sequence[Any], result: Any) -> None:
        for observer in observers:
            observer(node, args, result)

    replay = Replay(trace, [*(each.node for each in judged), *trace.outputs.values()])
    with task.watched(batch, "replay"):
        tensors = replay.run(observe=observe)
    outputs = dict(zip(trace.outputs, tensors[len(judged) :], strict=True))
    failure = _first_failure(trace) if _broken(dict(named_tensors(trace.output))) else ""
    if name := _broken(outputs):
        what = f"the gradient of {name}" if task.train else f"{subject.name}'s {name}"
        raise FplintError(
            f"{what} is already NaN or infinite at full precision, so there is nothing to compare with. "
            f"{failure or _first_failure(trace)}Fix that, or give inputs like the real ones, and profile again."
        )
    # A mean after centring, say, is all rounding in any format, and has no relative error.
    floats = () if task.train else [item for item in named_tensors(trace.output) if item[1].is_floating_point()]
    noise = {name for name, rounded in floats if math.inf > norm(rounded) > _NOISE * norm(outputs[name])}
    kept = [at for at, each in enumerate(judged) if each.name not in noise] or range(len(judged))
    error_norm = ErrorNorm([judged[at] for at in kept], [tensors[at] for at in kept], pooled=task.train)
    uses = Uses(trace, batch, error_norm, outputs)
    return Reference(batch, trace, error_norm, outputs, values, choices, frozenset(replay.unpromoted), uses, failure)


def _captured(task: Task, batch: Batch, *, every_float: bool) -> Trace:
    with task.watched(batch, "trace"), task.call(batch) as (model, run):
        return capture(model, run, every_float=every_float)


def _broken(outputs: Mapping[str, Tensor]) -> str | None:
    return next((name for name, x in outputs.items() if x.isnan().any() or (x.numel() and x.isinf().all())), None)


def _first_failure(trace: Trace) -> str:
    """Say which op makes the NaN or infinity that reaches the output in FP32, and why."""
    faults, replay, in_fp64 = Faults(), Replay(trace, (), torch.float32), Replay(trace, ())
    for node, value in trace.constants.items():
        faults.note(node, not_finite(value), value, value, ())

    def observe(node: fx.Node, args: Sequence[Any], result: Any) -> None:
        marks = not_finite(result)
        has_operands_by_name = any(isinstance(each, fx.Node) for each in node.kwargs.values())
        wide = result if marks is None or has_operands_by_name else in_fp64.evaluate(node, args, dict(node.kwargs))
        faults.note(node, marks, result, wide, args)

    replay.run(observe=observe)
    if fault := faults.first(trace.outputs.values()):
        site = info(fault.node).site
        return f"It starts{f' at {site}' if site.file else ''}, where {fault.why}. "
    return ""
