"""Test whether a step's losses and gradients are finite, with one wait for the device."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from fplint.ops.private import each_norm
from fplint.watcher.tape import Recording, TapeResult


@dataclass(frozen=True)
class Pass:
    """Holds one forward pass of a step, and its loss or else its output."""

    recording: Recording | None
    result: TapeResult
    line: tuple[str | None, int | None]
    went_backward: bool


@dataclass(frozen=True)
class FiniteCheck:
    broken: Pass | None  # the first whose result is not finite
    what: str  # a clause, such as "the loss is NaN"
    has_finite_gradients: bool
    loss_scale: float | None


def check_finite(passes: Sequence[Pass], weights: Iterable[Tensor], scale: Tensor | None) -> FiniteCheck:
    gradients = [grad for weight in weights if (grad := weight.grad) is not None]
    if any(type(each) is not Tensor or each.is_sparse for each in gradients):
        gradients = list(map(_plain, gradients))
    groups = {
        dtype: [each for each in gradients if each.dtype is dtype] for dtype in {each.dtype for each in gradients}
    }
    results = [_summary(_plain(each.result.value)) for each in passes]
    norms = (each_norm(group, torch.float32 if dtype == torch.float16 else None) for dtype, group in groups.items())
    numbers = _fetched([*results, *chain.from_iterable(norms), *([] if scale is None else [scale])])
    loss_scale = None if scale is None else numbers.pop()
    # A norm can overflow where no element does.
    are_finite = all(map(math.isfinite, numbers[len(passes) :])) or all(each.isfinite().all() for each in gradients)
    for each, number in zip(passes, numbers, strict=False):
        if not math.isfinite(number):
            name = "loss" if each.result.value.numel() == 1 else "output"
            what = f"the {name} is {'NaN' if math.isnan(number) else 'infinite'}"
            return FiniteCheck(each, what, are_finite, loss_scale)
    return FiniteCheck(None, "", are_finite, loss_scale)


def _plain(tensor: Tensor) -> Tensor:
    """Return this rank's own elements, dense."""
    if type(tensor) is not Tensor and hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _summary(result: Tensor) -> Tensor:
    """Return a scalar that is finite if the result is. An output may hold -inf on purpose."""
    if result.numel() == 1:
        return result.reshape(()).real if result.dim() or result.is_complex() else result
    return result.real.max().clamp(min=0) if result.numel() else result.new_zeros(())


def _fetched(scalars: Sequence[Tensor]) -> list[float]:
    if not scalars:
        return []
    if len({each.get_device() for each in scalars}) > 1:
        device = max(scalars, key=Tensor.get_device).device
        scalars = [each.to(device, non_blocking=True) for each in scalars]
    found: list[float] = torch.stack(list(scalars)).tolist()
    return found
