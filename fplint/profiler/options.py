"""What a profile is asked for, checked before any work starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fplint.domain.errors import FplintError
from fplint.domain.formats import BF16, FP16, FP32, LAYER_FORMATS, TF32, Format, format_named
from fplint.domain.gpus import DEFAULT_GPU, Gpu, gpu_named
from fplint.domain.plans import Plan
from fplint.profiler.native import present_gpu
from fplint.profiler.trial import Metric

DEFAULT_BUDGET = 1e-2


@dataclass(frozen=True)
class Options:
    budget: float | None  # None: the default, which for training depends on the gradient's noise
    gpu: Gpu
    formats: tuple[Format, ...]  # FP32 first
    exact: bool = False
    logits: bool = False
    metric: Metric | None = None
    train: bool = False
    lr: float | None = None
    steps: int = 0
    check: Plan | None = None  # verify this plan instead of searching for one
    lacking: tuple[Format, ...] = ()  # asked for, but the GPU has none

    @classmethod
    def of(
        cls, *, budget: float | None, gpu: str | None, formats: str | Sequence[str] | None, method: str, **others: Any
    ) -> "Options":
        """From the names that a user gives."""
        if budget is not None and not (isinstance(budget, int | float) and 0 < budget < math.inf):
            raise FplintError(f"the budget is a relative error above 0, such as 1e-2, and not {budget!r}")
        if method not in ("adjoint", "exact"):
            raise FplintError(f"unknown method {method!r}: choose from adjoint, exact")
        _check_training(**others)
        card = gpu_named(gpu) if gpu is not None else present_gpu() or DEFAULT_GPU
        asked = _candidates(formats)
        usable = tuple(fmt for fmt in LAYER_FORMATS if fmt is FP32 or (fmt in asked and card.has(fmt)))
        lacking = tuple(fmt for fmt in asked if fmt not in usable)
        return cls(budget, card, usable, exact=method == "exact", lacking=lacking, **others)


def _check_training(train: bool = False, lr: float | None = None, steps: int = 0, metric: Any = None, **_: Any) -> None:
    if not train and (lr is not None or steps):
        raise FplintError("--lr and --steps are about training: add --train")
    if train and metric:
        raise FplintError("--metric is about a model's output, and --train measures its gradient: give one of them")
    if lr is not None and not 0 < lr < math.inf:
        raise FplintError(f"the learning rate is a number above 0, and not {lr!r}")
    if steps < 0:
        raise FplintError(f"--steps is a count, and not {steps!r}")


def _candidates(names: str | Sequence[str] | None) -> list[Format]:
    if names is None:
        return [TF32, BF16, FP16]
    asked = [format_named(name) for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]
    for fmt in asked:
        if fmt not in LAYER_FORMATS:
            raise FplintError(f"{fmt.name} is no candidate: choose from {', '.join(f.name for f in LAYER_FORMATS[1:])}")
    return asked
