"""`--steps`: the same short run from one start, in FP64 and under the leading recipes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fplint.domain.formats import BF16, FP16
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.results import Outcome
from fplint.domain.training import Curve, OptimizerUsed
from fplint.profiler.borrow import fresh, seeded
from fplint.profiler.options import Options
from fplint.profiler.subject import Batch
from fplint.profiler.task import dtype_for_trials
from fplint.profiler.team import Team
from fplint.profiler.training.gradients import own_weights, plain_copy
from fplint.profiler.training.optimizers import build_optimizer, take_step
from fplint.profiler.trial import Stage
from fplint.profiler.usercode import UserCodeError
from fplint.runtime.private import OpOverload, TorchDispatchMode, changes_arguments, tree_map, tree_map_only

_LEADING = ("autocast-bf16", "autocast-fp16")


def run_curves(
    stage: Stage, plan: Plan, recipes: Mapping[str, Outcome], optimizer: OptimizerUsed, options: Options, team: Team
) -> dict[str, Curve]:
    if not options.steps:
        return {}
    plans: dict[str, Plan | None] = {"fp64": None, HIGHEST.name: Plan(HIGHEST.name)}
    plans["the plan" if plan.overrides else plan.recipe] = plan
    plans |= {name: Plan(name) for name in _LEADING if name in recipes}
    plans |= {BF16.name: Plan(BF16.name)} if BF16 in options.formats else {}

    def curve(name: str) -> Curve:
        if optimizer.needs_closure and _uses_fp16(plans[name]):
            return Curve((), failure=f"GradScaler cannot be used with {optimizer.name}, which needs a closure")
        return _train(stage, plans[name], options, lambda step: team.progress(f"training: {name}", step, options.steps))

    return dict(zip(plans, team.map("training", curve, list(plans)), strict=True))


def _uses_fp16(plan: Plan | None) -> bool:
    return plan is not None and FP16.name in (RECIPES[plan.recipe].format.name, *plan.overrides.values())


@contextmanager
def _copy_under(stage: Stage, plan: Plan | None) -> Iterator[tuple[nn.Module, Sequence[Batch]]]:
    subject = stage.task.subject
    if plan is None:
        with plain_copy(stage.task, torch.float64) as copied:
            yield copied
        return
    dtype = dtype_for_trials(subject.model, subject.batches[0])
    with stage.under(plan, subject.batches[0]) as (model, _):
        own_weights(model)
        yield model, [fresh(batch, dtype, torch.device("cuda") if stage.native else None) for batch in subject.batches]


def _train(stage: Stage, plan: Plan | None, options: Options, progress: Callable[[int], None]) -> Curve:
    """No plan means FP64."""
    losses: list[float] = []
    skipped = 0
    with _copy_under(stage, plan) as (model, batches):
        optimizer = build_optimizer(stage.task, model, options.lr)[0]
        scaler = torch.amp.GradScaler(next(model.parameters()).device.type) if _uses_fp16(plan) else None
        run = _in_fp64 if plan is None else lambda backward: backward()
        for step in range(options.steps):
            progress(step)
            scale = scaler.get_scale() if scaler else 0.0
            try:
                with seeded(step):
                    losses.append(take_step(stage.task, model, batches[step % len(batches)], optimizer, scaler, run))
            except UserCodeError as error:
                return Curve(tuple(losses), skipped, str(error.__cause__).strip().partition("\n")[0])
            if not math.isfinite(losses[-1]):
                return Curve(tuple(losses), skipped, f"the loss is not finite at step {step + 1}")
            skipped += scaler is not None and scaler.get_scale() < scale
    return Curve(tuple(losses), skipped)


def _in_fp64(backward: Callable[[], Tensor]) -> Tensor:
    with _Promoted():
        return backward()


class _Promoted(TorchDispatchMode):
    """Every op runs in FP64, whatever casts the model has written into it, and draws what FP32 would draw."""

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name():
            narrow = tree_map(lambda value: _as(torch.float32, value), (args, kwargs))
            drawn = op(*narrow[0], **narrow[1])
            return args[0].copy_(drawn) if changes_arguments(op) else _widened(drawn)
        if changes_arguments(op):
            return op(*args, **kwargs)
        return _widened(op(*_widened(args), **_widened(kwargs)))


def _widened(values: Any) -> Any:
    return tree_map_only((Tensor, torch.dtype), lambda value: _as(torch.float64, value), values)


def _as(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    return dtype if isinstance(value, torch.dtype) and value.is_floating_point else value
