"""What a storage scheme keeps of the steps of a run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fplint.domain.errors import FplintError
from fplint.domain.formats import BF16, FORMATS, FP16, FP32
from fplint.domain.training import LayerUpdates, UpdateVerdict
from fplint.numerics.updates import Master, State, StorageScheme
from fplint.profiler.ranks import Ranks
from fplint.profiler.task import Task
from fplint.profiler.training.run import ENOUGH_STEPS, RecordedSteps, record

_SURELY_STALLS, _STALLS, _KEEPS = 0.4, 0.5, 0.9  # progress
_MANY_LOST = 0.5  # a few large steps can make up the progress while most weights stand still
_UNSETTLED = 0.2  # the first part of a run, whose steps are unlike the later ones
_COSTLY_STEP, _SLOW_STEP = 1e10, 6e10  # FLOPs


class NoFiniteStep(FplintError):
    pass


@dataclass(frozen=True)
class Followed:
    unmoved: Tensor  # for each sampled element, the share of the settled steps that left it as it was
    progress: float
    error: float


@dataclass(frozen=True)
class Losses:
    shares: Mapping[str, float]
    idle: float
    progress: Mapping[str, float]
    verdicts: Mapping[str, UpdateVerdict]
    layers: tuple[LayerUpdates, ...]


def record_runs(
    task: Task, lr: float | None, ranks: Ranks, *, is_kept: bool = False, work: float = 0.0
) -> dict[str, RecordedSteps]:
    """Record a run for each format. Weights that stall keep their gradients, so runs differ.

    One run stands for both if the `work` of a step is large, or if the optimizer sees to it that each `is_kept`.
    """

    def stops(run: RecordedSteps) -> bool:
        return (work > _SLOW_STEP and run.real_steps >= ENOUGH_STEPS) or (not is_kept and _has_stalled(run))

    run = record(task, FP32 if is_kept else BF16, lr, ranks, stops if work > _COSTLY_STEP else None)
    if not run.updates:
        raise NoFiniteStep("the optimizer's first step is not finite: try a lower learning rate, with --lr")
    second = run if work > _COSTLY_STEP or is_kept else record(task, FP16, lr, ranks)
    return {BF16.name: run, FP16.name: run if second.diverged else second}


def _has_stalled(run: RecordedSteps) -> bool:
    """Whether the weights hardly move. Their gradients then stay as they are, and so do the later steps."""
    scheme = StorageScheme(BF16)
    return not run.memorised and 0 < follow(run, scheme, scheme.start(run.start)).progress < _SURELY_STALLS


def follow(run: RecordedSteps, scheme: StorageScheme, state: State) -> Followed:
    """Add the run's steps to the weights as the scheme would."""
    generator, skipped = torch.Generator().manual_seed(0), int(len(run.updates) * _UNSETTLED)
    unmoved, asked, made = (torch.zeros_like(run.start, dtype=torch.float64) for _ in range(3))
    achieved = intended = 0.0
    for step, update in enumerate(run.updates):
        before, state = state, scheme.step(state, update, generator)
        if step < skipped:
            continue
        moved = (scheme.value(state) - scheme.value(before)).double().nan_to_num_(0, 0, 0)
        achieved += run.mean(moved * update)
        intended += run.mean(update.double().square())
        asked += update
        made += moved
        if step in run.settled:
            unmoved += moved == 0
    way = run.mean(asked.square())
    error = (run.mean((made - asked).square()) / way) ** 0.5 if way else 0.0
    return Followed(unmoved / len(run.settled), achieved / intended if intended else 0.0, error)


def measure(runs: Mapping[str, RecordedSteps], *, is_kept: bool = False) -> Losses:
    schemes = {name: (Master if is_kept else StorageScheme)(FORMATS[name]) for name in runs}
    followed = {name: follow(run, schemes[name], schemes[name].start(run.start)) for name, run in runs.items()}
    run = runs[BF16.name]
    idle = torch.stack([run.updates[step] == 0 for step in run.settled]).double().mean(0)
    shares = {name: run.mean(each.unmoved) for name, each in followed.items()}
    return Losses(
        shares=shares,
        idle=run.mean(idle),
        progress={name: each.progress for name, each in followed.items()},
        verdicts={name: _verdict(run, each, idle) for name, each in followed.items()},
        layers=_layers(run, followed, idle),
    )


def only(run: RecordedSteps, names: Collection[str]) -> RecordedSteps:
    """Return the run with only these parameters counted."""
    parameters = {name: where for name, where in run.parameters.items() if name in names}
    counts = torch.zeros_like(run.counts)
    for where in parameters.values():
        counts[where] = run.counts[where]
    return replace(run, counts=counts, parameters=parameters)


def _verdict(run: RecordedSteps, followed: Followed, idle: Tensor) -> UpdateVerdict:
    if followed.progress < _STALLS and not run.memorised:
        return "stalls"
    most_move = run.mean(followed.unmoved - idle) <= _MANY_LOST * run.mean(1 - idle)
    return "keeps" if followed.progress >= _KEEPS and most_move else "slows"


def _layers(run: RecordedSteps, followed: Mapping[str, Followed], idle: Tensor) -> tuple[LayerUpdates, ...]:
    places: dict[str, list[Tensor]] = {}
    for name, where in run.parameters.items():
        places.setdefault(name.rpartition(".")[0], []).append(torch.arange(where.start, where.stop))

    def layer(name: str, at: Tensor) -> LayerUpdates:
        lost = {fmt: run.mean(each.unmoved, at) for fmt, each in followed.items()}
        return LayerUpdates(name, round(float(run.counts[at].sum())), lost, run.mean(idle, at))

    return tuple(layer(name, torch.cat(parts)) for name, parts in places.items())
