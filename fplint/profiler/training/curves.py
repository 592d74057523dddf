"""`--steps`: the same short run from one start, in FP64 and under the leading recipes."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fplint.domain.formats import FP16, FP64
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.training import Curve, LossScaling, OptimizerUsed
from fplint.ops.containers import map_tensors
from fplint.ops.promotion import Promotion
from fplint.ops.state import seeded
from fplint.profiler.measure.trial import Runner
from fplint.profiler.options import Options
from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Batch
from fplint.profiler.task import Task, dtype_for_trials
from fplint.profiler.training.gradients import own_weights, plain_copy
from fplint.profiler.training.optimizers import build_optimizer, take_step
from fplint.profiler.training.scaling import SCALER_START
from fplint.profiler.usercode import UserCodeError
from fplint.runtime.emulate.halves import HALVES

_LEADING = ("autocast-bf16", "autocast-fp16", "bf16")


@dataclass(frozen=True)
class Trainer:
    """Trains for a few steps under each plan. A plan of None means FP64."""

    runner: Runner
    options: Options
    optimizer: OptimizerUsed
    scaling: LossScaling | None
    ranks: Ranks

    def curves(self, plan: Plan, recipes: Collection[str]) -> dict[str, Curve]:
        if not self.options.steps:
            return {}
        plans: dict[str, Plan | None] = {FP64.name: None, HIGHEST.name: Plan(HIGHEST.name)}
        plans["the plan" if plan.overrides else plan.recipe] = plan
        plans |= {name: Plan(name) for name in _LEADING if name in recipes}
        curves = self.ranks.map("training", lambda name: self._train(name, plans[name]), list(plans))
        return dict(zip(plans, curves, strict=True))

    def _train(self, name: str, plan: Plan | None) -> Curve:
        task, steps = _with_wide_loss(self.runner.task), self.options.steps
        scaled = plan is not None and FP16.name in (RECIPES[plan.recipe].format.name, *plan.overrides.values())
        if scaled and self.optimizer.needs_closure:
            return Curve((), failure=f"GradScaler cannot be used with {self.optimizer.name}, which needs a closure")
        arithmetic = nullcontext if plan else lambda: Promotion().active()
        losses: list[float] = []
        skipped = 0
        with self._copy_under(plan) as (model, batches):
            optimizer = build_optimizer(task, model, self.options.lr)[0]
            first_scale = (self.scaling and self.scaling.init_scale) or SCALER_START
            scaler = torch.amp.GradScaler(next(model.parameters()).device.type, first_scale, enabled=scaled)
            for step in range(steps):
                self.ranks.progress(f"training under {name}", step, steps)
                batch, scale = batches[step % len(batches)], scaler.get_scale()
                try:
                    with seeded(step):
                        losses.append(take_step(task, model, batch, optimizer, scaler, arithmetic))
                except UserCodeError as error:
                    return Curve(tuple(losses), skipped, error.reason)
                if not math.isfinite(losses[-1]):
                    return Curve(tuple(losses), skipped, f"the loss is not finite at step {step + 1}")
                skipped += scaler.get_scale() < scale
        return Curve(tuple(losses), skipped)

    @contextmanager
    def _copy_under(self, plan: Plan | None) -> Iterator[tuple[nn.Module, Sequence[Batch]]]:
        runner, subject = self.runner, self.runner.task.subject
        if plan is None:
            with plain_copy(runner.task, torch.float64) as copied:
                yield copied
            return
        dtype = dtype_for_trials(subject.model, subject.batches[0])
        device = torch.device("cuda") if runner.native else None
        with runner.under(plan, subject.batches[0]) as (model, _):
            own_weights(model)
            yield model, [batch.copy(dtype, device) for batch in subject.batches]


def _with_wide_loss(task: Task) -> Task:
    """Widen the outputs before the loss, since one computed from 16-bit outputs is too coarse to compare."""

    def call(model: nn.Module, batch: Batch) -> Any:
        output = task.subject.call(model, batch)
        return map_tensors(lambda x: x.float() if x.dtype in HALVES else x, output)

    return replace(task, subject=replace(task.subject, call=call))
