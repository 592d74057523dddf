"""Whether training survives a lower precision: what is settled before the gradient is profiled, and what after."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from fplint.domain.formats import BF16, FP16
from fplint.domain.schemes import IN_FP16
from fplint.domain.training import LossScaling, OptimizerUsed, TrainingResult, UpdateVerdict
from fplint.numerics.rounding import format_of
from fplint.profiler.measure.trial import Runner
from fplint.profiler.options import Options
from fplint.profiler.ranks import Ranks
from fplint.profiler.task import Task
from fplint.profiler.training import lost
from fplint.profiler.training.cautions import find_cautions
from fplint.profiler.training.curves import Trainer
from fplint.profiler.training.gradients import RefusalWatch, batch_noise, gradient, plain_copy
from fplint.profiler.training.optimizers import build_optimizer, take_step
from fplint.profiler.training.run import RecordedSteps
from fplint.profiler.training.scaling import find_scales
from fplint.profiler.training.small_steps import keeps_small_steps
from fplint.profiler.training.storage import choose_storage
from fplint.profiler.training.verdicts import TrainingJudge

__all__ = ["Prepared", "TrainingJudge", "assess", "prepare"]

_LOOSEST_BUDGET = 1e-1  # noise averages out over the steps, and an error that repeats does not
_SHARE_OF_NOISE = 1 / 3


@dataclass(frozen=True)
class Prepared:
    task: Task  # with its loss scale
    budget: float
    notes: tuple[str, ...]
    optimizer: OptimizerUsed
    noise: float | None
    scaling: LossScaling | None


def prepare(task: Task, options: Options, ranks: Ranks) -> Prepared:
    """Find the budget and the loss scale. A set-up that cannot train is refused here."""
    ranks.announce("taking the gradient")
    with plain_copy(task) as (model, batches):
        with RefusalWatch() as refusal:
            first = gradient(task, model, batches[0])
        optimizer, used = build_optimizer(task, model, options.lr)
        take_step(task, model, batches[0], optimizer)
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    del optimizer  # its state is twice the model's size
    used = replace(used, keeps_small_steps=not is_torchs and keeps_small_steps(task, used.lr))
    task = replace(task, wide_loss=refusal.seen)
    noise = batch_noise(task, first, ranks)
    scale, scaling = find_scales(task, options.gpu, first, ranks) if IN_FP16 in options.schemes else (1.0, None)
    budget = options.budget or min((noise or math.inf) * _SHARE_OF_NOISE, _LOOSEST_BUDGET)
    notes = tuple(_notes(task, options, noise))
    return Prepared(replace(task, loss_scale=scale), budget, notes, used, noise, scaling)


def _notes(task: Task, options: Options, noise: float | None) -> Iterator[str]:
    subject = task.subject
    if options.budget is None and noise:
        about = f"a third of the gradient's noise between batches of the real size ({noise:.2g})"
        yield f"The budget is {about}, and at most {_LOOSEST_BUDGET:g}."
    elif options.budget is None:
        yield "With several different batches, the budget would be a third of the gradient's noise, if that is less."
    if subject.full_batch or (subject.training and subject.training.accumulation > 1):
        yield "Lost updates and loss scales are those of one profiled batch. A real step has more samples."


def assess(prepared: Prepared, runner: Runner, options: Options, ranks: Ranks, work: float) -> TrainingJudge:
    """Take real optimizer steps, each of this `work`, on a copy of the model, and see what 16-bit storage keeps."""
    task, is_kept = replace(prepared.task, loss_scale=1.0), prepared.optimizer.keeps_small_steps
    runs = lost.record_runs(task, options.lr, ranks, is_kept=is_kept, work=work)
    losses = lost.measure(runs, is_kept=is_kept)
    run, stored = runs[BF16.name], BF16 if options.gpu.has(BF16) else FP16
    cautions = find_cautions(task.subject.model, prepared.optimizer, run)
    not_idle = losses.shares[stored.name] - losses.idle
    storage = choose_storage(runs[stored.name], stored, not_idle, cautions, prepared.optimizer)
    broken: dict[str, UpdateVerdict] = {
        fmt: "breaks" for each in cautions if each.kind == "epsilon" for fmt in each.formats
    }
    result = TrainingResult(
        optimizer=prepared.optimizer,
        gradient_noise=prepared.noise,
        loss_scaling=prepared.scaling,
        loss_scale=prepared.task.loss_scale,
        lost_updates=losses.shares,
        idle=losses.idle,
        progress=losses.progress,
        verdicts={**losses.verdicts, **broken},
        measured_at=run.measured_at,
        diverged=run.diverged,
        memorised=run.memorised,
        layers=losses.layers,
        storage=storage,
        cautions=cautions,
        curves={},
        loss_refuses_autocast=task.wide_loss,
        loss_outside_autocast=bool(task.subject.training and task.subject.training.loss_outside_autocast),
    )
    today, narrow = None, _narrow_today(prepared, run)
    if narrow:
        fmt = format_of(Counter(narrow.values()).most_common(1)[0][0]).name
        own = lost.measure({name: lost.only(each, narrow) for name, each in runs.items()}, is_kept=is_kept)
        today = fmt, broken.get(fmt, own.verdicts[fmt]), own.shares[fmt]
    trainer = Trainer(replace(runner, task=task), options, prepared.optimizer, prepared.scaling, ranks)
    return TrainingJudge(result, today, trainer)


def _narrow_today(prepared: Prepared, run: RecordedSteps) -> dict[str, torch.dtype]:
    """Return the 16-bit parameters that the program's optimizer steps."""
    today = prepared.task.subject.today
    if today is None or today.has_masters:
        return {}
    return {name: dtype for name, dtype in today.weights.items() if name in run.parameters}
