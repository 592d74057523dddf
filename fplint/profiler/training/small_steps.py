"""Whether an optimizer keeps the steps that a 16-bit weight cannot hold, by master weights or by its rounding."""

from contextlib import suppress

import torch

from fplint.domain.formats import BF16
from fplint.ops.state import seeded
from fplint.profiler.isolation import isolated
from fplint.profiler.task import Task
from fplint.profiler.training.optimizers import build_optimizer, weights_of

_STEPS = 64
_SIZE = 8  # of each axis of a stand-in weight
_START = 1.5
_STEP = BF16.epsilon / 8  # of the spacing there, so that plain rounding loses every step
_KEPT = 0.75


def keeps_small_steps(task: Task, rate: float | None) -> bool:
    """Step tiny stand-ins for the weights, in FP32 and in bf16, at a rate that rounding alone cannot follow."""
    with suppress(Exception):  # an optimizer may depend on its model in any way
        if rate and (largest := _movement(task, torch.float32, rate)[1]):
            rate *= _STEP / largest
            exact, largest = _movement(task, torch.float32, rate)
            return largest < 4 * _STEP and _movement(task, torch.bfloat16, rate)[0] / exact > _KEPT
    return False


def _movement(task: Task, dtype: torch.dtype, rate: float) -> tuple[float, float]:
    """Return how far the weights move on average under a steady gradient, and their largest step."""
    with isolated(task.subject.model, train=True) as model, seeded():
        for weight in model.parameters():
            if weight.is_floating_point():
                weight.data = weight.new_full([min(size, _SIZE) for size in weight.shape], _START, dtype=dtype)
        optimizer = build_optimizer(task, model, rate)[0]
        weights = [weight for weight in weights_of(optimizer) if weight.requires_grad]
        now, largest = torch.nn.utils.parameters_to_vector(weights).detach().double(), 0.0
        for _ in range(_STEPS):
            for each in weights:
                each.grad = torch.ones_like(each)
            optimizer.step()
            before, now = now, torch.nn.utils.parameters_to_vector(weights).detach().double()
            largest = max(largest, float((now - before).abs().max()))
    return float((now - _START).mean()), largest
