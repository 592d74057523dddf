"""A short real run with weights stored in 16 bits, and the steps that the optimizer asked for on the way."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from fplint.domain.formats import Format
from fplint.domain.training import STEPS
from fplint.numerics.rounding import dtype_of
from fplint.profiler.ranks import Ranks
from fplint.profiler.task import Task
from fplint.profiler.training.gradients import plain_copy
from fplint.profiler.training.optimizers import build_optimizer, fuse, take_step, weights_of
from fplint.profiler.usercode import UserCodeError

_FIRST_STEPS, ENOUGH_STEPS = 12, 18  # after which a costly run may stop
_SETTLED = 9  # the last steps, around the 50th
_MEMORISED = 0.1  # of the first loss
_SAMPLE, _SAMPLE_EACH = 2**17, 512  # elements followed: shared out by size, and besides that of every parameter


@dataclass(frozen=True)
class RecordedSteps:
    """Holds a run's steps for a random sample of the trainable elements, as flat FP32 tensors on the CPU."""

    start: Tensor
    updates: Sequence[Tensor]  # one for each step
    first_gradient: Tensor
    memorised: bool  # the loss fell tenfold
    counts: Tensor  # how many elements each stands for
    parameters: Mapping[str, slice]  # where each lies in the sample
    groups: Sequence[Mapping[str, Any]]  # the optimizer's settings
    real_steps: int  # any later ones repeat these

    @property
    def measured_at(self) -> tuple[int, int]:
        return max(self.real_steps - _SETTLED, 0) + 1, self.real_steps

    @property
    def settled(self) -> range:
        return range(len(self.updates))[-_SETTLED:]

    @property
    def diverged(self) -> bool:
        return len(self.updates) < STEPS

    def mean(self, values: Tensor, at: Tensor | slice = slice(None)) -> float:
        """Estimate the mean over all trainable elements, or over those that a part of the sample stands for."""
        return float((values[at] * self.counts[at]).sum() / self.counts[at].sum())


def record(
    task: Task, fmt: Format, lr: float | None, ranks: Ranks, stops: Callable[[RecordedSteps], bool] | None = None
) -> RecordedSteps:
    """Train with weights stored in `fmt`. All else is FP32, so that only their storage can be to blame.

    If the run `stops` after its first steps, the last of those are repeated in place of the rest.
    """
    with plain_copy(task) as (model, batches):
        optimizer = build_optimizer(task, model, lr)[0]
        were_fused = [group.get("fused") for group in optimizer.param_groups]
        fuse(optimizer)
        stepped = set(weights_of(optimizer))
        weights = {
            name: weight
            for name, weight in model.named_parameters()
            if weight in stepped and weight.requires_grad and weight.numel()
        }
        picks = _pick({name: _real(weight) for name, weight in weights.items()})

        def sample(tensors: Sequence[Tensor]) -> Tensor:
            return torch.cat([_real(x).take(at).float().cpu() for x, at in zip(tensors, picks.values(), strict=True)])

        trained = list(weights.values())
        start, first_gradient = sample(trained), torch.empty(0)
        updates: list[Tensor] = []
        losses: list[float] = []

        def so_far() -> RecordedSteps:
            memorised = 0 < sum(losses[-len(batches) :]) < _MEMORISED * sum(losses[: len(batches)])
            groups = [
                {key: value for key, value in group.items() if key != "params"} | {"fused": fused}
                for group, fused in zip(optimizer.param_groups, were_fused, strict=False)
            ]
            return RecordedSteps(
                start, updates, first_gradient, memorised, *_layout(weights, picks), groups, len(updates)
            )

        for step in range(STEPS):
            ranks.progress(f"training with {fmt.name} weights", step, STEPS)
            for values in map(_real, trained):
                values.copy_(values.to(dtype_of(fmt)))
            before = sample(trained)
            try:
                loss = take_step(task, model, batches[step % len(batches)], optimizer)
            except UserCodeError as error:
                if not step or error.is_shortage:
                    raise
                break  # the model has noticed that it diverged
            update = sample(trained) - before
            if not (math.isfinite(loss) and update.isfinite().all()):
                break
            updates.append(update)
            losses.append(loss)
            if not step:
                first_gradient = sample([torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for x in trained])
            if stops and len(updates) in (_FIRST_STEPS, ENOUGH_STEPS) and stops(run := so_far()):
                repeated = cycle(updates[-(_SETTLED - _SETTLED % min(len(batches), _SETTLED)) :])
                return replace(run, updates=[*updates, *islice(repeated, STEPS - len(updates))])
        return so_far()


def _layout(weights: Mapping[str, Tensor], picks: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, slice]]:
    """Return how many elements each of the sample stands for, and where each parameter lies in it."""
    counts, parameters, taken = [], {}, 0
    for name, at in picks.items():
        counts.append(torch.full(at.shape, _real(weights[name]).numel() / len(at), dtype=torch.float64))
        parameters[name] = slice(taken, taken := taken + len(at))
    return torch.cat(counts), parameters


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _pick(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    total, generator = sum(weight.numel() for weight in weights.values()), torch.Generator().manual_seed(0)

    def positions(size: int) -> Tensor:
        wanted = _SAMPLE_EACH + _SAMPLE * size // total
        return torch.arange(size) if size <= wanted else torch.randint(size, (wanted,), generator=generator)

    return {name: positions(weight.numel()).to(weight.device) for name, weight in weights.items()}
