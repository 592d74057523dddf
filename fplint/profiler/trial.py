"""One run of the real model, through the real `apply`, on one batch."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fplint.domain.formats import FP16, Format
from fplint.domain.gpus import Gpu
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.domain.plans import Plan
from fplint.profiler.borrow import borrowed, fresh, seeded
from fplint.profiler.capture import named_tensors
from fplint.profiler.cost import Meter, Work, flops_by_site
from fplint.profiler.hardware import Corrections
from fplint.profiler.hazards.choices import Flips
from fplint.profiler.hazards.integers import Casts, Integers
from fplint.profiler.hazards.ranges import Ranges, RangeWatch
from fplint.profiler.nested import map_tensors
from fplint.profiler.reference import Reference
from fplint.profiler.sites import Locator, Site
from fplint.profiler.subject import Batch
from fplint.profiler.task import Task, dtype_for_trials
from fplint.profiler.usercode import UserCodeError, user_code
from fplint.profiler.watch import Event, Watch
from fplint.runtime.apply import apply
from fplint.runtime.emulate import emulate
from fplint.runtime.flags import saved_flags, write
from fplint.runtime.fused import no_fast_path

Metric = Callable[..., Any]  # of an output, and of the reference's if it takes two arguments
_RESCALES = 3


@dataclass(frozen=True)
class Trial:
    error: float
    work: Work
    formats: Mapping[Site, set[Format]]  # in which each line's products ran
    ranges: Ranges
    flips: Mapping[tuple[Site, str], tuple[int, int]]
    casts: Mapping[tuple[Site, Format], Integers]
    agreement: tuple[float, float] | None = None
    metric: float | None = None
    failure: str | None = None
    failure_site: Site | None = None


@dataclass(frozen=True)
class Stage:
    """Where plans are tried: on the GPU itself, or under its emulation."""

    task: Task
    gpu: Gpu
    native: bool = False
    corrections: Corrections = field(default_factory=dict)
    metric: Metric | None = None

    @contextmanager
    def under(self, plan: Plan, batch: Batch) -> Iterator[tuple[nn.Module, Batch]]:
        """The borrowed model and a copy of the batch, ready to run under the plan."""
        with ExitStack() as stack:
            model = stack.enter_context(borrowed(self.task.subject.model, train=self.task.train))
            dtype, device = dtype_for_trials(model, batch), torch.device("cuda") if self.native else None
            if dtype or device:
                model.to(device, dtype)
            if self.native:
                stack.enter_context(saved_flags())
                write({"conv": "tf32", "rnn": "tf32"})  # torch's defaults
            else:
                stack.enter_context(emulate(plan.recipe, self.gpu.name))
            stack.enter_context(seeded())
            yield apply(model, plan), fresh(batch, dtype, device)

    def try_plan(self, plan: Plan, reference: Reference, *, must_run: bool = False) -> Trial:
        """A failure in the user's code is a result, unless the plan `must_run`."""
        scale = self.task.loss_scale
        trial = self._run(plan, reference, scale, must_run)
        for _ in range(_RESCALES):
            overflow = trial.ranges.overflow
            if not (self.task.train and overflow and overflow.site.backward):
                break
            scale /= 2 ** math.ceil(math.log2(REQUIRED_HEADROOM * overflow.value / FP16.max))  # as a scaler backs off
            trial = self._run(plan, reference, scale, must_run)
        return trial

    def _run(self, plan: Plan, reference: Reference, loss_scale: float, must_run: bool) -> Trial:
        task = replace(self.task, loss_scale=loss_scale)
        name, judged = self.task.subject.name, reference.yardstick.judged
        entering = {each.entering for each in judged}
        taken: dict[Any, Tensor] = {}
        formats: dict[Site, set[Format]] = {}

        def note(event: Event) -> None:
            if event.format:
                formats.setdefault(event.call.site, set()).add(event.format)
            for place, arg in enumerate(event.args):
                if (event.call, place) in entering:
                    taken[event.call, place] = arg.detach().clone()

        before = _stored(task.subject.model)
        with self.under(plan, reference.batch) as (model, batch), no_fast_path():
            locator = Locator(model)
            meter = Meter(model, batch.tensors(), flops_by_site(reference.trace))
            stored = [(now, before[path]) for path, now in _stored(model).items() if path in before]
            ranges, flips = RangeWatch([*batch.tensors(), *model.buffers()], stored), Flips(reference.choices)
            watch = Watch(
                locator, (note, meter, ranges, flips, casts := Casts()), {} if self.native else self.corrections
            )
            try:
                with user_code(f"running {name} under {plan.recipe}"), watch:
                    output = locator.run(lambda: task.run(model, batch))
            except UserCodeError as error:
                if must_run:
                    raise
                failure = str(error.__cause__).strip().partition("\n")[0] or type(error.__cause__).__name__
                return Trial(
                    math.inf,
                    meter.work,
                    formats,
                    ranges.found,
                    flips.counts,
                    casts.found,
                    failure=failure,
                    failure_site=watch.site,
                )
            finally:
                reference.trace.restore()

        taken.update(named_tensors(output))
        tensors = [taken.get(each.entering or each.name, torch.empty(0)) for each in judged]
        if loss_scale != self.task.loss_scale:
            tensors = [tensor.float() * (self.task.loss_scale / loss_scale) for tensor in tensors]
        return Trial(
            math.inf if _has_broken_summary(taken, reference) else reference.yardstick.error(tensors),
            meter.work,
            formats,
            ranges.found,
            flips.counts,
            casts.found,
            reference.yardstick.agreement(tensors),
            self._measure(output, reference),
        )

    def reference_metric(self, reference: Reference) -> float | None:
        return self._measure(_exact_output(reference), reference)

    def _measure(self, output: Any, reference: Reference) -> float | None:
        if self.metric is None:
            return None
        device = reference.yardstick.reference[0].device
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
    """The FP64 results, in the containers that the model returns."""
    exact = {id(tensor): reference.outputs[name] for name, tensor in named_tensors(reference.trace.output)}
    return map_tensors(lambda tensor: exact.get(id(tensor), tensor).clone(), reference.trace.output)
