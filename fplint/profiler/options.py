"""What a profile is asked for, checked before any work starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fplint.domain.errors import FplintError
from fplint.domain.gpus import DEFAULT_GPU, Gpu, gpu_named, gpu_of_device
from fplint.domain.plans import Plan
from fplint.domain.recipes import RECIPES
from fplint.domain.schemes import (
    IN_BF16,
    IN_FP16,
    IN_FP32,
    IN_TF32,
    SCHEMES,
    Scheme,
    scheme_named,
)

Metric = Callable[..., Any]  # of an output, and of the reference's if it takes two arguments

DEFAULT_BUDGET = 1e-2
TODAY = "today"  # stands beside the recipes' names for the program as it runs


@dataclass(frozen=True)
class Options:
    budget: float | None  # None: the default, which for training depends on the gradient's noise
    gpu: Gpu
    schemes: tuple[Scheme, ...]  # FP32 first
    exact: bool = False
    logits: bool = False
    metric: Metric | None = None
    train: bool = False
    lr: float | None = None
    steps: int | None = None
    max_batches: int | None = None  # None: as many as are quick
    explain: str | None = None  # a recipe or "today"
    check: Plan | None = None  # verify this plan instead of searching for one
    lacking: tuple[Scheme, ...] = ()  # asked for, but the GPU has none
    local_gpu: str = ""  # the name of this machine's CUDA device, if it has one

    @classmethod
    def of(
        cls, *, budget: float | None, gpu: str | None, formats: str | Sequence[str] | None, method: str, **others: Any
    ) -> "Options":
        """Build the options from the names that a user gives."""
        if budget is not None and not (isinstance(budget, int | float) and 0 < budget < math.inf):
            raise FplintError(f"the budget is a relative error above 0, such as 1e-2, and not {budget!r}")
        if method not in ("adjoint", "exact"):
            raise FplintError(f"unknown method {method!r}: choose from adjoint, exact")
        _check_training(**others)
        if (most := others.get("max_batches")) is not None and (type(most) is not int or most < 1):
            raise FplintError(f"--max-batches is a count from 1, and not {most!r}")
        local = local_gpu()
        card = gpu_named(gpu) if gpu is not None else local_card(local)
        asked = _candidates(formats)
        usable = tuple(
            each for each in SCHEMES.values() if each is IN_FP32 or (each in asked and card.has(each.multiplier))
        )
        known = [*(name for name, recipe in RECIPES.items() if recipe.scheme in usable), TODAY]
        if others.get("explain") not in (None, *known):
            raise FplintError(f"cannot explain {others['explain']!r}: choose from {', '.join(known)}")
        lacking = tuple(each for each in asked if each not in usable)
        return cls(budget, card, usable, exact=method == "exact", lacking=lacking, local_gpu=local, **others)


def _check_training(
    train: bool = False, lr: float | None = None, steps: int | None = None, metric: Any = None, **_: Any
) -> None:
    if not train and (lr is not None or steps):
        raise FplintError("--lr and --steps are about training: add --train")
    if train and metric:
        raise FplintError("--metric is about a model's output, and --train measures its gradient: give one of them")
    if lr is not None and not 0 < lr < math.inf:
        raise FplintError(f"the learning rate is a number above 0, and not {lr!r}")
    if steps is not None and steps < 0:
        raise FplintError(f"--steps is a count, and not {steps!r}")


def _candidates(names: str | Sequence[str] | None) -> list[Scheme]:
    if names is None:
        return [IN_TF32, IN_BF16, IN_FP16]
    return [scheme_named(name) for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]


def local_gpu() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else ""


def local_card(name: str) -> Gpu:
    """Return the entry for this machine's CUDA device, which has this name, or the default if there is none."""
    if not name:
        return DEFAULT_GPU
    return gpu_of_device(name, torch.cuda.get_device_capability(), is_amd=bool(torch.version.hip))
