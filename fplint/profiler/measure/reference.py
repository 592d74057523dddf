"""One batch, captured and replayed in FP64."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.errors import FplintError
from fplint.numerics.magnitudes import norm
from fplint.ops.state import seeded
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.capture.outputs import named_tensors
from fplint.profiler.capture.recorder import capture
from fplint.profiler.capture.replay import Observe, Replay
from fplint.profiler.hazards.choices import ReferenceChoices
from fplint.profiler.hazards.values import ReferenceValues
from fplint.profiler.isolation import isolated
from fplint.profiler.measure.error import ErrorNorm
from fplint.profiler.measure.judged import JudgedOutput, judged_outputs
from fplint.profiler.subject import Batch
from fplint.profiler.task import Task
from fplint.profiler.usercode import user_code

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


def reference_of(task: Task, batch: Batch, observers: Sequence[Observe] = ()) -> Reference:
    subject = task.subject
    with isolated(subject.model, train=task.train) as model, seeded():
        inputs = batch.copy()
        with user_code(f"calling {subject.name}", replace(subject, batches=(batch,)).input_advice):
            trace = capture(model, lambda: task.run(model, inputs))
    _require_matmul(trace, subject.name)
    _require_numbers(trace, task)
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
    tensors = replay.run(observe=observe)
    outputs = dict(zip(trace.outputs, tensors[len(judged) :], strict=True))
    # A mean after centring, say, is all rounding in any format, and has no relative error.
    floats = () if task.train else [item for item in named_tensors(trace.output) if item[1].is_floating_point()]
    noise = {name for name, rounded in floats if norm(rounded) > _NOISE * norm(outputs[name])}
    kept = [at for at, each in enumerate(judged) if each.name not in noise] or range(len(judged))
    error_norm = ErrorNorm([judged[at] for at in kept], [tensors[at] for at in kept], pooled=task.train)
    return Reference(batch, trace, error_norm, outputs, values, choices, frozenset(replay.unpromoted))


def _require_matmul(trace: Trace, name: str) -> None:
    if trace.matmuls:
        return
    if trace.uncovered:
        ops = ", ".join(dict.fromkeys(each.op for each in trace.uncovered))
        raise FplintError(
            f"{name} ran no matmul or convolution that fplint can see into, only {ops}. "
            "Profile a version that uses dense floating-point torch ops."
        )
    raise FplintError(
        f"{name} ran no floating-point matmul or convolution, so there is no precision to choose. Check the target "
        "and its inputs. To test the accuracy of other code, use fplint.testing.assert_accurate."
    )


def _require_numbers(trace: Trace, task: Task) -> None:
    broken = [
        name
        for name, tensor in named_tensors(trace.output)
        if tensor.isnan().any() or (tensor.numel() and tensor.isinf().all())
    ]
    if not broken:
        return
    what = f"the gradient of {broken[0]}" if task.train else f"{task.subject.name}'s {broken[0]}"
    raise FplintError(
        f"{what} is already NaN or infinite at full precision, so there is nothing to compare with. "
        f"{_first_nan(trace)}Fix that, or give inputs like the real ones, and profile again."
    )


def _first_nan(trace: Trace) -> str:
    for node, value in trace.constants.items():
        if value.is_floating_point() and value.to_dense().isnan().any():
            return f"{'A weight' if node in trace.weights else 'An input or buffer'} holds NaN. "
    found: list[fx.Node] = []

    def observe(node: fx.Node, _: Sequence[Any], result: Any) -> None:
        uninitialised = "empty" in info(node).name or info(node).moves
        if not found and not uninitialised and isinstance(result, Tensor) and result.to_dense().isnan().any():
            found.append(node)

    Replay(trace, (), torch.float32).run(observe=observe)
    if not found:
        return ""
    site = info(found[0]).site
    return f"The first NaN comes from `{info(found[0]).name}`{f' at {site.file}:{site.line}' if site.file else ''}. "
