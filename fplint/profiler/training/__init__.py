"""Whether training survives a lower precision: what is settled before the gradient is profiled, and what after."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from fplint.domain.formats import BF16, FP16
from fplint.domain.plans import Plan
from fplint.domain.schemes import IN_FP16
from fplint.domain.training import LossScaling, OptimizerUsed, TrainingResult
from fplint.profiler.measure.trial import Runner
from fplint.profiler.options import Options
from fplint.profiler.ranks import Ranks
from fplint.profiler.task import Task
from fplint.profiler.training import lost
from fplint.profiler.training.cautions import find_cautions
from fplint.profiler.training.curves import Trainer
from fplint.profiler.training.gradients import RefusalWatch, batch_noise, gradient, plain_copy
from fplint.profiler.training.optimizers import build_optimizer, take_step
from fplint.profiler.training.scaling import find_scales
from fplint.profiler.training.storage import choose_storage

__all__ = ["Prepared", "assess", "prepare"]

_ONE_BATCH_BUDGET = 1e-1
_SHARE_OF_NOISE = 1 / 3


@dataclass(frozen=True)
class Prepared:
    task: Task  # with its loss scale
    budget: float
    notes: tuple[str, ...]
    optimizer: OptimizerUsed
    noise: float | None
    scaling: LossScaling | None
    loss_refuses_autocast: bool


def prepare(task: Task, options: Options, ranks: Ranks) -> Prepared:
    """Find the budget and the loss scale. A set-up that cannot train is refused here."""
    ranks.announce("taking the gradient")
    with plain_copy(task) as (model, batches):
        with RefusalWatch() as refusal:
            first = gradient(task, model, batches[0])
        optimizer, used = build_optimizer(task, model, options.lr)
        take_step(task, model, batches[0], optimizer)
    del optimizer  # its state is twice the model's size
    noise = batch_noise(task, first, ranks)
    scale, scaling = find_scales(task, options.gpu, first, ranks) if IN_FP16 in options.schemes else (1.0, None)
    budget = options.budget or (noise * _SHARE_OF_NOISE if noise else _ONE_BATCH_BUDGET)
    notes = tuple(_notes(task, options, noise))
    return Prepared(replace(task, loss_scale=scale), budget, notes, used, noise, scaling, refusal.seen)


def _notes(task: Task, options: Options, noise: float | None) -> Iterator[str]:
    subject = task.subject
    if options.budget is None and noise:
        yield f"The budget is a third of the gradient's noise between batches of the real size ({noise:.2g})."
    elif options.budget is None:
        yield "With several different batches, the budget would be a third of the gradient's noise between them."
    if subject.full_batch or (subject.training and subject.training.accumulation > 1):
        yield "Lost updates and loss scales are those of one profiled batch. A real step has more samples."


def assess(
    prepared: Prepared, runner: Runner, plan: Plan, recipes: Collection[str], options: Options, ranks: Ranks
) -> TrainingResult:
    """Take real optimizer steps on a copy of the model, and see what 16-bit storage keeps of them."""
    task = replace(prepared.task, loss_scale=1.0)
    runs = lost.record_runs(task, options.lr, ranks)
    losses = lost.measure(runs)
    run, stored = runs[BF16.name], BF16 if options.gpu.has(BF16) else FP16
    cautions = find_cautions(task.subject.model, prepared.optimizer, run)
    not_idle = losses.shares[stored.name] - losses.idle
    storage = choose_storage(runs[stored.name], stored, not_idle, cautions, prepared.optimizer)
    trainer = Trainer(replace(runner, task=task), options, prepared.optimizer, prepared.scaling, ranks)
    return TrainingResult(
        optimizer=prepared.optimizer,
        gradient_noise=prepared.noise,
        loss_scaling=prepared.scaling,
        loss_scale=prepared.task.loss_scale,
        lost_updates=losses.shares,
        idle=losses.idle,
        progress=losses.progress,
        verdicts=losses.verdicts,
        measured_at=(run.settled.start + 1, run.settled.stop),
        diverged=run.diverged,
        memorised=run.memorised,
        layers=losses.layers,
        storage=storage,
        cautions=cautions,
        curves=trainer.curves(plan, recipes),
        loss_refuses_autocast=prepared.loss_refuses_autocast,
    )
