"""What a profile is asked for, checked before any work starts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, get_args

import torch

from fplint.domain.errors import FplintError
from fplint.domain.gpus import DEFAULT_GPU, Gpu, gpu_named, gpu_of_device
from fplint.domain.plans import Plan
from fplint.domain.recipes import RECIPES
from fplint.domain.results import Objective
from fplint.domain.schemes import (
    IN_BF16,
    IN_FP16,
    IN_FP32,
    IN_TF32,
    SCHEMES,
    Scheme,
    scheme_named,
    scheme_of,
)

Metric = Callable[..., Any]  # of an output, and of the reference's and the labels if it takes as many

DEFAULT_BUDGET = 1e-2
DEFAULT_MAX_DROP = 0.01
TODAY = "today"  # stands beside the recipes' names for the program as it runs
_BY_FORMAT = {"fp32": "highest", "tf32": "high"}  # as reports call them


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
    evaluate: str | None = None  # the name of the function that scores a model
    scorer: Callable[..., Any] | None = None  # that function
    max_drop: float | None = None
    optimize: Objective = "speed"
    batch_size: int | None = None  # that will be served
    check: Plan | None = None  # verify this plan instead of searching for one
    named: tuple[Scheme, ...] = ()  # by the user, who gave `formats`
    lacking: tuple[Scheme, ...] = ()  # asked for, but the GPU has none
    local_gpu: str = ""  # the name of this machine's CUDA device, if it has one

    @property
    def low_bit(self) -> list[Scheme]:
        """Return the low-bit schemes among the candidates, or in the plan that is checked."""
        checked = self.check.low_bit.values() if self.check else ()
        return [scheme for scheme in dict.fromkeys((*self.schemes, *checked)) if scheme.is_low_bit]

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
        others |= _about_quality(**others)
        for name in ("max_batches", "batch_size"):
            if (count := others.get(name)) is not None and (type(count) is not int or count < 1):
                raise FplintError(f"--{name.replace('_', '-')} is a count from 1, and not {count!r}")
        local = local_gpu()
        card = gpu_named(gpu) if gpu is not None else local_card(local)
        asked = _candidates(formats)
        if others.get("train") and (named := [each.name for each in asked if each.is_low_bit]):
            raise FplintError(f"{named[0]} is for inference, and its weights cannot be trained: leave out --train")
        # Some schemes start from a model in bf16, which is then a candidate too.
        wanted = [*asked, *(scheme_of(each.result) for each in asked if each.is_low_bit and each.runs_on(card))]
        usable = tuple(each for each in SCHEMES.values() if each is IN_FP32 or (each in wanted and each.runs_on(card)))
        known = [*(name for name, recipe in RECIPES.items() if recipe.scheme in usable), TODAY]
        others["explain"] = _BY_FORMAT.get(str(others.get("explain")).lower(), others.get("explain"))
        if others["explain"] not in (None, *known):
            raise FplintError(f"cannot explain {others['explain']!r}: choose from {', '.join(known)}")
        lacking = tuple(each for each in asked if each not in usable)
        others["named"] = () if formats is None else tuple(dict.fromkeys(asked))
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


def _about_quality(
    evaluate: str | None = None, max_drop: Any = None, optimize: Any = None, train: bool = False, **_: Any
) -> dict[str, Any]:
    """Return these options with their defaults filled in."""
    if max_drop is not None and evaluate is None:
        raise FplintError("--max-drop is about a score: add --evaluate")
    if max_drop is not None and not (isinstance(max_drop, Real) and 0 <= float(max_drop) < math.inf):
        raise FplintError(f"--max-drop is how far the score may fall, such as 0.01, and not {max_drop!r}")
    if optimize not in (None, *get_args(Objective)):
        raise FplintError(f"cannot optimize {optimize!r}: choose from {', '.join(get_args(Objective))}")
    if train and (evaluate is not None or optimize == "memory"):
        option = "--optimize memory" if evaluate is None else "--evaluate"
        raise FplintError(f"{option} is about inference: leave out --train")
    allowed = None if evaluate is None else DEFAULT_MAX_DROP if max_drop is None else float(max_drop)
    return {"max_drop": allowed, "optimize": optimize or "speed"}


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
