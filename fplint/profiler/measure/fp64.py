"""Trying `model.double()`, before it is advised for a model that nothing else brings within budget."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST
from fplint.domain.results import UNSTABLE, Outcome
from fplint.ops.events import OpEvent
from fplint.ops.sites import Site
from fplint.profiler.measure.verify import Verifier

_NUDGE = 1 + 2.0**-50  # a few spacings of FP64


@dataclass
class _Narrowest:
    """Observes a run, and keeps the first op that makes a tensor of the narrowest floating dtype."""

    dtype: torch.dtype = torch.float64
    site: Site | None = None

    def __call__(self, event: OpEvent) -> None:
        for result in event.results:
            if result.is_floating_point() and result.dim() and result.itemsize < self.dtype.itemsize:
                self.dtype, self.site = result.dtype, event.site


def try_fp64(verifier: Verifier, budget: float) -> Outcome:
    """Return the outcome. Its reason says why FP64 does not help, where it does not and that is known."""
    plan, narrowest = Plan(HIGHEST.name), _Narrowest()
    runner = replace(verifier.runner, start=torch.float64)
    verifier = replace(verifier, runner=runner, timer=None)
    result = verifier.verify([plan], "trying FP64")[0]
    outcome = replace(result.outcome(budget, result), speedup=None)
    if result.failure:
        return replace(outcome, reason=f"the model raises ({result.failure})")
    if not result.holds(budget):
        replace(runner, observers=[narrowest]).try_plan(plan, verifier.references[0])
        dtype = str(narrowest.dtype).removeprefix("torch.")
        reason = f"the model's own code rounds to {dtype} at {narrowest.site}" if narrowest.site else outcome.reason
        return replace(outcome, reason=reason)
    # FP64 agrees with itself even where its result is nothing but rounding.
    nudged = [replace(each, batch=each.batch.map(_nudged)) for each in verifier.references]
    if replace(verifier, references=nudged).verify([plan], "trying FP64")[0].error > budget:
        return replace(outcome, verdict="unsafe", reason=UNSTABLE)
    return outcome


def _nudged(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.eq(tensor.round()).all():
        return tensor
    return (tensor.detach().double() * _NUDGE).requires_grad_(tensor.requires_grad)
