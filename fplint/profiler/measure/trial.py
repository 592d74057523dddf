"""One run of the real model, through the real `apply`, on one batch."""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from fplint.domain.errors import FplintError
from fplint.domain.formats import FP16, TF32
from fplint.domain.gpus import Gpu
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.schemes import Scheme
from fplint.numerics.rounding import dtype_of
from fplint.ops.containers import map_tensors
from fplint.ops.decompositions import decomposition_of, may_multiply, no_fast_path
from fplint.ops.events import Observer, OpEvent, OpId, OpStream
from fplint.ops.flags import saved_flags, write
from fplint.ops.private import OpOverload
from fplint.ops.sites import Locator, Site
from fplint.ops.state import seeded
from fplint.ops.table import Args, is_quantised_call, matmul_of, value_of
from fplint.profiler.capture.graph import Trace
from fplint.profiler.capture.outputs import named_tensors
from fplint.profiler.capture.recorder import capture_results
from fplint.profiler.hazards.detectors import Detectors, ObservedRun
from fplint.profiler.hazards.ranges import HIGH, STORED, Extreme
from fplint.profiler.isolation import isolated
from fplint.profiler.measure.corrections import Corrections, Group
from fplint.profiler.measure.cost import Meter, Work
from fplint.profiler.measure.damage import damage_in_the_loss, damage_on_the_way
from fplint.profiler.measure.reference import Reference
from fplint.profiler.measure.region import Region, Shadows
from fplint.profiler.options import Metric
from fplint.profiler.subject import Batch, Today, stored_tensors
from fplint.profiler.task import Task, dtype_for_trials
from fplint.profiler.usercode import UserCodeError, user_code
from fplint.runtime.apply import put_under_plan
from fplint.runtime.emulate import emulate
from fplint.runtime.emulate.arithmetic import is_cudnn_rnn, matmul_scheme

INPUT = "."  # starts the name of an input, as no path of a weight does
_RESCALES = 3
_MOST_EXCUSED = 4
_NO_CPU_KERNEL = re.compile("(not implemented for '|Unsupported dtype )(Half|BFloat16)")

_Highs = Mapping[tuple[Site, str], float]  # the size that these ops' large fp16 results are given instead


@dataclass(frozen=True)
class Trial:
    run: ObservedRun
    work: Work
    agreement: tuple[float, float] | None = None
    metric: float | None = None
    loss_scale: float = 1.0


@dataclass(frozen=True)
class Recording:
    """Holds a run with each op's result."""

    trace: Trace
    outside: Mapping[str, tuple[Tensor, Tensor]]  # its weights, buffers and inputs, and those before any cast


class _Corrected(OpStream):
    """Streams the ops of a run under a plan, and adds the hardware's own error to each matmul.

    The captured graph cannot say which ops a recipe runs in 16 bits: in FP32 a model's `.float()` leaves no trace.
    """

    def __init__(
        self,
        observers: Sequence[Observer],
        locator: Locator,
        corrections: Corrections,
        highs: _Highs,
        shadows: Shadows | None = None,
    ) -> None:
        super().__init__(observers, locator)
        self._corrections, self._highs, self._shadows, self._find_site = corrections, highs, shadows, locator.site

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if is_quantised_call(types):
            return NotImplemented
        if self._shadows is None or (op.is_view and op is not torch.ops.aten.lift_fresh.default):
            return super().__torch_dispatch__(op, types, args, kwargs)
        observed = partial(super().__torch_dispatch__, op, types)
        return self._shadows.run(op, self._find_site(), args, kwargs or {}, observed)

    def scheme_of(self, op: OpOverload, args: Args) -> Scheme | None:
        if not may_multiply(op):
            return None
        multiplies = matmul_of(op, args) or decomposition_of(op, args) or is_cudnn_rnn(op)
        has_tensors = any(isinstance(each, Tensor | list) for each in args)  # `promote_types` decomposes too
        return matmul_scheme(op, args) if multiplies and has_tensors else None

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        result, matmul = op(*args, **kwargs), matmul_of(op, args)
        if matmul and (
            correction := self._corrections.get((Group(op_id.site, matmul.terms(args)), matmul_scheme(op, args)))
        ):
            value_of(result).add_(correction.excess(value_of(result)))
        size = self._highs and self._highs.get(_line(op_id.site, op_id.name))
        if size and isinstance(result, Tensor) and result.dtype == torch.float16:
            result.copy_(torch.where(result.abs() > HIGH, result.sign() * size, result))
        return result


def _line(site: Site, op: str) -> tuple[Site, str]:
    """Name an op of one source line, in whichever layer it runs."""
    return replace(site, layer="") if site.file else site, op


@dataclass(frozen=True)
class Runner:
    """Tries plans, on the GPU itself or under its emulation."""

    task: Task
    gpu: Gpu
    native: bool = False
    corrections: Corrections = field(default_factory=dict)
    metric: Metric | None = None
    budget: float | None = None  # without one, only the error is wanted
    # How the model is stored before a plan is applied: in FP32, as the program has it today, or in FP64.
    start: Today | torch.dtype = torch.float32
    observers: Sequence[Observer] = ()
    region: Region | None = None  # the lines to compute wide
    batch_size: int | None = None  # that costs are for; None for a large one

    @contextmanager
    def under(self, plan: Plan, batch: Batch, around: str | None = None) -> Iterator[tuple[nn.Module, Batch]]:
        """Yield the isolated model and a copy of the batch, ready to run under the plan.

        `around` is the recipe for what runs outside the model, if that is not the plan's.
        """
        with ExitStack() as stack:
            model = stack.enter_context(isolated(self.task.subject.model, train=self.task.train))
            if isinstance(self.start, Today):
                self.start.cast_model(model)
            if self._dtype or self.native:
                model.to(self._device, self._dtype)
            if self.native:
                stack.enter_context(saved_flags())
                write({"conv": "tf32", "rnn": "tf32"})  # torch's defaults
            else:
                stack.enter_context(emulate(around or plan.recipe, self.gpu.name))
            if isinstance(self.start, Today) and self.start.flag != HIGHEST.name and self.gpu.has(TF32):
                write({"matmul": "tf32"})
            stack.enter_context(seeded())
            yield put_under_plan(model, Plan.of(plan), is_trial=True), self.copy_of(batch, plan)

    def copy_of(self, batch: Batch, plan: Plan) -> Batch:
        """Return the batch to run. Its 16-bit inputs stay so today, and under a recipe that would cast them anyway."""
        copy, today = batch.copy(self._dtype, self._device), self.task.subject.today
        is_as_given = isinstance(self.start, Today) or RECIPES[plan.recipe].kind == "cast"
        return today.cast_batch(copy) if today and is_as_given else copy

    @cached_property
    def _dtype(self) -> torch.dtype | None:
        """The dtype that the whole model and its inputs must first be cast to, if any."""
        if self.start is torch.float32:
            return dtype_for_trials(self.task.subject.model, self.task.subject.batches[0])
        return None if isinstance(self.start, Today) else self.start

    @property
    def _device(self) -> torch.device | None:
        return torch.device("cuda") if self.native else None

    def task_under(self, plan: Plan) -> Task:
        """Return the task with its loss as the report tells the user to write it, or as the program has it today."""
        recipe, is_today = RECIPES[plan.recipe], self.start is self.task.subject.today
        steps = self.task.subject.training.accumulation if self.task.subject.training else 1
        return replace(
            self.task,
            loss_scale=self.task.loss_scale if self.scales_loss else 1 / steps,  # as the script divides it
            wide_loss=not is_today and (self.task.wide_loss or bool(plan.overrides)),
            loss_autocast=dtype_of(recipe.format) if self.native and recipe.kind == "autocast" else None,
        )

    @property
    def scales_loss(self) -> bool:
        return not isinstance(self.start, Today) or self.start.scaler is not False

    def try_plan(self, plan: Plan, reference: Reference, *, must_run: bool = False) -> Trial:
        """Run the plan on one batch. A failure in the user's code is a result, unless the plan `must_run`."""
        scale = self.task_under(plan).loss_scale
        with self.task.watched(reference.batch, "emulate") if must_run else nullcontext():
            trial = self._run(plan, reference, scale, {}, must_run)
        for _ in range(_RESCALES):
            overflow = trial.run.ranges.overflow
            if not (self.task.train and self.scales_loss and overflow and overflow.site.backward):
                break
            scale /= 2 ** math.ceil(math.log2(REQUIRED_HEADROOM * overflow.value / FP16.max))  # as a scaler backs off
            trial = self._run(plan, reference, scale, {}, must_run)
        return self._excused(trial, reference, partial(self._run, plan, reference, scale)) if self.budget else trial

    def _excused(self, trial: Trial, reference: Reference, run: Callable[[_Highs], Trial]) -> Trial:
        """Return the trial without the large fp16 values that change nothing, such as a cube that only feeds a tanh.

        Those give the same result whether they are made far smaller or infinite, and so does any size in between.
        """
        harmless: list[Extreme] = []
        while (extremes := trial.run.ranges.extremes) and trial.run.error < math.inf and len(harmless) < _MOST_EXCUSED:
            matmuls = reference.values.ranges
            if any(each.op == STORED or (each.site in matmuls and matmuls[each.site].peak > HIGH) for each in extremes):
                break
            lines = [_line(each.site, each.op) for each in (*harmless, *extremes)]
            smaller = run(dict.fromkeys(lines, HIGH / 4))
            if smaller.run.error != trial.run.error or smaller.run.ranges.extremes == extremes:
                break
            if trial.run.ranges.high and run(dict.fromkeys(lines, math.inf)).run.error != trial.run.error:
                break
            harmless += {_line(each.site, each.op): each for each in reversed(extremes)}.values()
            trial = replace(smaller, run=replace(smaller.run, harmless=tuple(harmless)))
        return trial

    def _run(self, plan: Plan, reference: Reference, loss_scale: float, highs: _Highs, must_run: bool = False) -> Trial:
        task = replace(self.task_under(plan), loss_scale=loss_scale)
        name, judged = self.task.subject.name, reference.error_norm.judged
        entering = {each.entering for each in judged}
        taken: dict[Any, Tensor] = {}

        def take(event: OpEvent) -> None:
            for place, arg in enumerate(event.args):
                if (event.id, place) in entering:
                    taken[event.id, place] = arg.detach().clone()

        before = _outside(task.subject.model, reference.batch)
        with self.under(plan, reference.batch) as (model, batch), no_fast_path():
            locator = Locator(model)
            share = task.subject.samples / self.batch_size if self.batch_size else 0.0
            meter = Meter(model, batch.tensors(), reference.trace, share)
            outside = _paired(_outside(model, batch), before)
            stored = [pair for path, pair in outside.items() if not path.startswith(INPUT)]
            detectors = Detectors(reference.choices, [*batch.tensors(), *model.buffers()], stored)
            observers: list[Observer] = [take, meter, detectors, *self.observers]
            shadows = Shadows(self.region, outside) if self.region else None
            stream = _Corrected(observers, locator, {} if self.native else self.corrections, highs, shadows)
            try:
                with user_code(f"running {name} under {plan.recipe}"), stream:
                    output = locator.run(lambda: task.run(model, batch))
            except UserCodeError as error:
                if must_run or error.is_shortage:
                    raise
                is_ours = not self.native and _NO_CPU_KERNEL.search(error.reason)
                reason = f"{error.reason} on a CPU, so fplint cannot emulate it" if is_ours else error.reason
                return Trial(detectors.found(math.inf, reason, stream.site), meter.work)
            finally:
                reference.trace.restore()

        taken.update(named_tensors(output))
        if shadows and self.region:  # a gradient has its weight's dtype
            taken |= {
                name: shadows.wide(each)
                for name, each in named_tensors(output)
                if not task.train or name in self.region.tensors
            }
        tensors = [taken.get(each.entering or each.name, torch.empty(0)) for each in judged]
        if loss_scale != self.task.loss_scale:
            tensors = [tensor.float() * (self.task.loss_scale / loss_scale) for tensor in tensors]
        size = math.inf if _has_broken_summary(taken, reference) else reference.error_norm.error(tensors)
        run = detectors.found(size)
        if any(
            ours.shape != theirs.shape for ours, theirs in zip(tensors, reference.error_norm.reference, strict=True)
        ):
            run = replace(run, has_other_shape=True)
        if self.budget:
            damage = [*damage_on_the_way(reference, run, RECIPES[plan.recipe].format)]
            if task.train:
                damage += damage_in_the_loss(reference, run)
            elif size < math.inf:
                damage += reference.uses.damage(tensors, taken, self.budget)
            run = replace(run, damage=tuple(damage))
        agreement = reference.error_norm.agreement(tensors)
        return Trial(run, meter.work, agreement, self._measure(output, reference), loss_scale)

    def record(self, plan: Plan, reference: Reference, loss_scale: float) -> Recording:
        task = replace(self.task_under(plan), loss_scale=loss_scale)
        before = _outside(task.subject.model, reference.batch)
        with self.under(plan, reference.batch) as (model, batch):
            locator, outside = Locator(model, callers=True), _paired(_outside(model, batch), before)
            with user_code(f"running {task.subject.name}"), _Corrected((), locator, self.corrections, {}):
                return Recording(capture_results(locator, model.parameters(), partial(task.run, model, batch)), outside)

    def reference_metric(self, reference: Reference) -> float | None:
        return self._measure(_exact_output(reference), reference)

    def _measure(self, output: Any, reference: Reference) -> float | None:
        if self.metric is None:
            return None
        device = reference.error_norm.reference[0].device
        output = map_tensors(lambda x: x.detach().to(device, torch.float64 if x.is_floating_point() else None), output)
        parameters = inspect.signature(self.metric).parameters.values()
        takes_one = sum(each.default is each.empty for each in parameters) == 1 and len(parameters) == 1
        takes_labels = sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters) > 2
        if takes_labels and not reference.batch.targets:
            raise FplintError("the metric takes labels, and the batches have none: give each as (inputs, labels)")
        others = () if takes_one else (_exact_output(reference), *(reference.batch.targets if takes_labels else ()))
        with user_code("the metric, called as metric(output, reference) and due to return one number,"), seeded():
            return float(self.metric(output, *others))


def _outside(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    inputs = {f"{INPUT}{place}": tensor for place, tensor in enumerate(batch.tensors())}
    tensors = (stored_tensors(model) | inputs).items()
    return {path: tensor.detach() for path, tensor in tensors if not is_quantised_call([type(tensor)])}


def _paired(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    return {path: (tensor, before[path]) for path, tensor in now.items() if path in before}


def _has_broken_summary(outputs: Mapping[Any, Tensor], reference: Reference) -> bool:
    """Whether a loss is infinite, though what enters it, which is judged, may be fine."""
    scalars = [name for name, exact in reference.outputs.items() if exact.numel() == 1 and exact.isfinite().all()]
    return not all(outputs[name].isfinite().all() for name in scalars if name in outputs)


def _exact_output(reference: Reference) -> Any:
    """Return the FP64 results, in the containers that the model returns."""
    exact = {id(tensor): reference.outputs[name] for name, tensor in named_tensors(reference.trace.output)}
    return map_tensors(lambda tensor: exact.get(id(tensor), tensor).clone(), reference.trace.output)
