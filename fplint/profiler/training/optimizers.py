"""The user's optimizer, made anew for a copy of the model and set to its peak rate, and one step of it."""

import copy
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fplint.domain.errors import FplintError
from fplint.domain.training import OptimizerUsed, RateSource
from fplint.ops.flags import autocast_off
from fplint.profiler.subject import Batch
from fplint.profiler.task import Task
from fplint.profiler.usercode import user_code

_ASSUMED_RATE = 1e-4


def build_optimizer(task: Task, model: nn.Module, lr: float | None) -> tuple[Optimizer, OptimizerUsed]:
    """Make the user's optimizer for `model`, which must have weights of its own."""
    training = task.subject.training
    make = training.optimizer if training else None
    with user_code("making the optimizer"):
        optimizer = make(model) if make else _assumed(model)
    ours = set(model.parameters())
    if not any(weight in ours and weight.requires_grad for weight in weights_of(optimizer)):
        raise FplintError(
            f"the optimizer holds no trainable parameter of {task.subject.name}. Build it inside get_optimizer(model), "
            "from the parameters of the model that it is given."
        )
    for group in optimizer.param_groups:  # any other tensor is the user's own, and must not be stepped
        group["params"][:] = [weight if weight in ours else copy.deepcopy(weight) for weight in group["params"]]
    if callable(train := getattr(optimizer, "train", None)):  # schedule-free optimizers start in eval mode
        train()
    rate, source = _set_rate(optimizer, lr, training.peak_lr if training else None)
    source = "assumed" if source == "optimizer" and not make else source
    return optimizer, OptimizerUsed(type(optimizer).__name__, not make, _needs_closure(optimizer), rate, source)


def _assumed(model: nn.Module) -> Optimizer:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    if any(getattr(part, "sparse", None) is True for part in model.modules()):  # AdamW refuses their gradients
        return torch.optim.Adagrad(weights)
    return torch.optim.AdamW(weights, _ASSUMED_RATE)


def fuse(optimizer: Optimizer) -> None:
    """Switch a new Adam to its fused kernel. On a CPU the unfused one can take as long as both passes."""
    plain = all(weight.dtype == torch.float32 and weight.is_contiguous() for weight in weights_of(optimizer))
    if not plain or type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return
    for group in optimizer.param_groups:
        if not (optimizer.state or group["differentiable"] or isinstance(group["betas"][0], Tensor)):
            group.update(fused=True, foreach=False)


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _set_rate(optimizer: Optimizer, given: float | None, peak: float | None) -> tuple[float | None, RateSource]:
    """Set the peak learning rate, keeping the ratios between the groups' rates."""
    groups = [group for group in optimizer.param_groups if group.get("lr") is not None]
    if not groups:
        if given:
            raise FplintError(f"{type(optimizer).__name__} chooses its own learning rate here: leave out --lr")
        return None, "optimizer"
    # A scheduler leaves these keys behind, and may have set the rate itself to the start of a warm-up.
    rates = [max(float(group.get(key) or 0) for key in ("lr", "initial_lr", "max_lr")) for group in groups]
    scheduled = peak or any("initial_lr" in group for group in groups)
    rate = given or peak or max(rates)
    if not rate:
        raise FplintError("the optimizer's learning rate is 0, as at the start of a warm-up: give its peak with --lr")
    for group, own in zip(groups, rates, strict=True):
        group["lr"] = rate * (own / max(rates)) if max(rates) else rate
    return rate, "given" if given else "schedule" if scheduled else "optimizer"


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def take_step(
    task: Task,
    model: nn.Module,
    batch: Batch,
    optimizer: Optimizer,
    scaler: torch.amp.GradScaler | None = None,
    arithmetic: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> float:
    """Take one step, and return the loss before it. `arithmetic` surrounds each forward and backward pass."""
    losses = []

    def closure() -> Any:
        model.zero_grad()
        with arithmetic():
            loss = task.loss(model, batch.copy())
            (scaler.scale(loss) if scaler else loss).backward()
        losses.append(loss.item())
        return loss

    with user_code(f"a training step of {task.subject.name} with {type(optimizer).__name__}"):
        if _needs_closure(optimizer):
            optimizer.step(closure)
            return losses[0]
        closure()
        with autocast_off():
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
    return losses[0]
