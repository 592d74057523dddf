"""`--steps`: the same short run from one start, in FP64 and under the leading recipes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from fplint.domain.formats import FP16
from fplint.domain.plans import Plan
from fplint.domain.recipes import RECIPES
from fplint.domain.training import Curve, LossScaling, OptimizerUsed
from fplint.ops.promotion import Promotion
from fplint.ops.state import seeded
from fplint.profiler.measure.trial import Runner
from fplint.profiler.options import Options
from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Batch
from fplint.profiler.training.gradients import own_weights, plain_copy
from fplint.profiler.training.optimizers import build_optimizer, take_step
from fplint.profiler.training.scaling import SCALER_START
from fplint.profiler.usercode import UserCodeError


@dataclass(frozen=True)
class Trainer:
    """Trains for a few steps under each plan. A plan of None means FP64."""

    runner: Runner
    options: Options
    optimizer: OptimizerUsed
    scaling: LossScaling | None
    ranks: Ranks
    has_own_fp16: bool = False  # under every recipe

    def curves(self, plans: Mapping[str, Plan | None]) -> dict[str, Curve]:
        if not self.options.steps:
            return {}
        curves = self.ranks.map("training", lambda name: self._train(name, plans[name]), list(plans))
        return dict(zip(plans, curves, strict=True))

    def _train(self, name: str, plan: Plan | None) -> Curve:
        task, steps = self.runner.task_under(plan) if plan else self.runner.task, self.options.steps or 0
        formats = () if plan is None else (RECIPES[plan.recipe].format.name, *plan.overrides.values())
        scaled = bool(formats) and (FP16.name in formats or self.has_own_fp16) and self.runner.scales_loss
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
                    if error.is_shortage:
                        raise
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
        with runner.under(plan, subject.batches[0]) as (model, _):
            own_weights(model)
            yield model, [runner.copy_of(batch, plan) for batch in subject.batches]
