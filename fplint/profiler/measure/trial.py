"""One run of the real model, through the real `apply`, on one batch."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fplint.domain.formats import FP16
from fplint.domain.gpus import Gpu
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.domain.plans import Plan
from fplint.domain.schemes import (
    Scheme,
)
from fplint.ops.containers import map_tensors
from fplint.ops.decompositions import decomposition_of, no_fast_path
from fplint.ops.events import Observer, OpEvent, OpId, OpStream
from fplint.ops.flags import saved_flags, write
from fplint.ops.private import OpOverload
from fplint.ops.sites import Locator
from fplint.ops.state import seeded
from fplint.ops.table import Args, matmul_of, value_of
from fplint.profiler.capture.outputs import named_tensors
from fplint.profiler.hazards.detectors import Detectors, ObservedRun
from fplint.profiler.isolation import isolated
from fplint.profiler.measure.corrections import Corrections, Group
from fplint.profiler.measure.cost import Meter, Work, flops_by_site
from fplint.profiler.measure.reference import Reference
from fplint.profiler.options import Metric
from fplint.profiler.subject import Batch
from fplint.profiler.task import Task, dtype_for_trials
from fplint.profiler.usercode import UserCodeError, user_code
from fplint.runtime.apply import apply
from fplint.runtime.emulate import emulate
from fplint.runtime.emulate.arithmetic import is_cudnn_rnn, matmul_scheme

_RESCALES = 3


@dataclass(frozen=True)
class Trial:
    run: ObservedRun
    work: Work
    agreement: tuple[float, float] | None = None
    metric: float | None = None


class _Corrected(OpStream):
    """Streams the ops of a run under a plan, and adds the hardware's own error to each matmul.

    The captured graph cannot say which ops a recipe runs in 16 bits: in FP32 a model's `.float()` leaves no trace.
    """

    def __init__(self, observers: Sequence[Observer], locator: Locator, corrections: Corrections) -> None:
        super().__init__(observers, locator)
        self._corrections = corrections

    def scheme_of(self, op: OpOverload, args: Args) -> Scheme | None:
        multiplies = matmul_of(op, args) or decomposition_of(op, args) or is_cudnn_rnn(op)
        return matmul_scheme(op, args) if multiplies else None

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        result, matmul = op(*args, **kwargs), matmul_of(op, args)
        if matmul and (
            correction := self._corrections.get((Group(op_id.site, matmul.terms(args)), matmul_scheme(op, args)))
        ):
            value_of(result).add_(correction.excess(value_of(result)))
        return result


@dataclass(frozen=True)
class Runner:
    """Tries plans, on the GPU itself or under its emulation."""

    task: Task
    gpu: Gpu
    native: bool = False
    corrections: Corrections = field(default_factory=dict)
    metric: Metric | None = None

    @contextmanager
    def under(self, plan: Plan, batch: Batch) -> Iterator[tuple[nn.Module, Batch]]:
        """Yield the isolated model and a copy of the batch, ready to run under the plan."""
        with ExitStack() as stack:
            model = stack.enter_context(isolated(self.task.subject.model, train=self.task.train))
            dtype, device = dtype_for_trials(model, batch), torch.device("cuda") if self.native else None
            if dtype or device:
                model.to(device, dtype)
            if self.native:
                stack.enter_context(saved_flags())
                write({"conv": "tf32", "rnn": "tf32"})  # torch's defaults
            else:
                stack.enter_context(emulate(plan.recipe, self.gpu.name))
            stack.enter_context(seeded())
            yield apply(model, plan), batch.copy(dtype, device)

    def try_plan(self, plan: Plan, reference: Reference, *, must_run: bool = False) -> Trial:
        """Run the plan on one batch. A failure in the user's code is a result, unless the plan `must_run`."""
        scale = self.task.loss_scale
        trial = self._run(plan, reference, scale, must_run)
        for _ in range(_RESCALES):
            overflow = trial.run.ranges.overflow
            if not (self.task.train and overflow and overflow.site.backward):
                break
            scale /= 2 ** math.ceil(math.log2(REQUIRED_HEADROOM * overflow.value / FP16.max))  # as a scaler backs off
            trial = self._run(plan, reference, scale, must_run)
        return trial

    def _run(self, plan: Plan, reference: Reference, loss_scale: float, must_run: bool) -> Trial:
        task = replace(self.task, loss_scale=loss_scale)
        name, judged = self.task.subject.name, reference.error_norm.judged
        entering = {each.entering for each in judged}
        taken: dict[Any, Tensor] = {}

        def take(event: OpEvent) -> None:
            for place, arg in enumerate(event.args):
                if (event.id, place) in entering:
                    taken[event.id, place] = arg.detach().clone()

        before = _stored(task.subject.model)
        with self.under(plan, reference.batch) as (model, batch), no_fast_path():
            locator = Locator(model)
            meter = Meter(model, batch.tensors(), flops_by_site(reference.trace))
            stored = [(now, before[path]) for path, now in _stored(model).items() if path in before]
            detectors = Detectors(reference.choices, [*batch.tensors(), *model.buffers()], stored)
            stream = _Corrected((take, meter, detectors), locator, {} if self.native else self.corrections)
            try:
                with user_code(f"running {name} under {plan.recipe}"), stream:
                    output = locator.run(lambda: task.run(model, batch))
            except UserCodeError as error:
                if must_run:
                    raise
                return Trial(detectors.found(math.inf, error.reason, stream.site), meter.work)
            finally:
                reference.trace.restore()

        taken.update(named_tensors(output))
        tensors = [taken.get(each.entering or each.name, torch.empty(0)) for each in judged]
        if loss_scale != self.task.loss_scale:
            tensors = [tensor.float() * (self.task.loss_scale / loss_scale) for tensor in tensors]
        size = math.inf if _has_broken_summary(taken, reference) else reference.error_norm.error(tensors)
        return Trial(
            detectors.found(size), meter.work, reference.error_norm.agreement(tensors), self._measure(output, reference)
        )

    def reference_metric(self, reference: Reference) -> float | None:
        return self._measure(_exact_output(reference), reference)

    def _measure(self, output: Any, reference: Reference) -> float | None:
        if self.metric is None:
            return None
        device = reference.error_norm.reference[0].device
        output = map_tensors(lambda x: x.detach().to(device, torch.float64 if x.is_floating_point() else None), output)
        parameters = inspect.signature(self.metric).parameters.values()
        takes_one = sum(each.default is each.empty for each in parameters) == 1 and len(parameters) == 1
        with user_code("the metric, called as metric(output, reference) and due to return one number,"), seeded():
            return float(self.metric(output) if takes_one else self.metric(output, _exact_output(reference)))


def _stored(model: nn.Module) -> dict[str, Tensor]:
    return {path: tensor.detach() for path, tensor in (*model.named_parameters(), *model.named_buffers())}


def _has_broken_summary(outputs: Mapping[Any, Tensor], reference: Reference) -> bool:
    """Whether a loss is infinite, though what enters it, which is judged, may be fine."""
    scalars = [name for name, exact in reference.outputs.items() if exact.numel() == 1 and exact.isfinite().all()]
    return not all(outputs[name].isfinite().all() for name in scalars if name in outputs)


def _exact_output(reference: Reference) -> Any:
    """Return the FP64 results, in the containers that the model returns."""
    exact = {id(tensor): reference.outputs[name] for name, tensor in named_tensors(reference.trace.output)}
    return map_tensors(lambda tensor: exact.get(id(tensor), tensor).clone(), reference.trace.output)
