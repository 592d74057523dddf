"""A copy of the model that may be trained, its gradient, and that gradient's noise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fplint.numerics.magnitudes import norm
from fplint.ops.state import seeded
from fplint.profiler.isolation import isolated
from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Batch
from fplint.profiler.task import Task, dtype_for_trials
from fplint.profiler.usercode import user_code

Gradient = Mapping[str, Tensor]  # by parameter name

_SAME_BATCH = 1e-4  # less noise than this is rounding


def own_weights(model: nn.Module) -> None:
    """Give an isolated model's weights storage of their own. Until then they share the caller's."""
    for weight in model.parameters():
        weight.data = weight.data.clone()


@contextmanager
def plain_copy(task: Task, dtype: torch.dtype | None = None) -> Iterator[tuple[nn.Module, Sequence[Batch]]]:
    """Yield the model with weights of its own, and its batches, in the host's own arithmetic."""
    with isolated(task.subject.model, train=True) as model, seeded():
        own_weights(model)
        if dtype := dtype or dtype_for_trials(model, task.subject.batches[0]):
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.to(dtype) if tensor.is_floating_point() else tensor.data
        yield model, [batch.copy(dtype) for batch in task.subject.batches]


def gradient(task: Task, model: nn.Module, batch: Batch) -> Gradient:
    """Return the gradient as dense real tensors, with the loss scale taken out again."""
    with user_code(f"calling {task.subject.name}", task.subject.input_advice):
        found = task.run(model, batch.copy())
    dense = {name: part.detach().to_dense() / task.loss_scale for name, part in found.items()}
    return {name: torch.view_as_real(part) if part.is_complex() else part for name, part in dense.items()}


def length(parts: Gradient) -> float:
    return math.hypot(*map(norm, parts.values()))


def distance(ours: Gradient, theirs: Gradient) -> float:
    """Return the L2 distance. A parameter that one of them did not reach has a gradient of zero there."""
    return math.hypot(*(norm(ours.get(name, 0.0) - theirs.get(name, 0.0)) for name in {**ours, **theirs}))  # type: ignore[arg-type]


def batch_noise(task: Task, first: Gradient, ranks: Ranks) -> float | None:
    """Return the relative distance between the gradients of two batches of the real size."""
    subject, previous = task.subject, first
    squares, variances = [length(first) ** 2], []
    for place in range(1, len(subject.batches)):
        ranks.progress("measuring the gradient's noise", place, len(subject.batches))
        with plain_copy(task) as (model, batches):
            current = gradient(task, model, batches[place])
        squares.append(length(current) ** 2)
        variances.append(distance(current, previous) ** 2 / 2)
        previous = current
    if not sum(variances) > _SAME_BATCH**2 * sum(squares):
        return None
    variance = sum(variances) / len(variances)
    signal = max(sum(squares) / len(squares) - variance, 0.0)
    # A mean over more samples keeps the signal and divides the variance.
    variance /= subject.full_batch / subject.batch if subject.full_batch and subject.batch else 1
    variance /= subject.training.accumulation if subject.training else 1
    return math.sqrt(2 * variance / (signal + variance))


class RefusalWatch(TorchFunctionMode):
    """Notices the one loss that CUDA's autocast refuses."""

    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(function, "__name__", "") == "binary_cross_entropy"
        return function(*args, **kwargs or {})
