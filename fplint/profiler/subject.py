"""What the profiler is given: a model, how to call it, and its batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    targets: tuple[Any, ...] = ()  # what the loss needs besides the model's inputs and output


def call_forward(model: nn.Module, batch: Batch) -> Any:
    return model(*batch.args, **batch.kwargs)


@dataclass(frozen=True)
class Training:
    loss: Callable[[Any, Batch], torch.Tensor] | None  # from the model's output
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] | None  # a fresh one, for a copy of the model
    peak_lr: float | None = None  # of the script's schedule, if it has one


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    batches: tuple[Batch, ...]
    call: Callable[[nn.Module, Batch], Any] = call_forward  # is given the model or a copy of it
    training: Training | None = None
    full_batch: int | None = None  # the real batch size, where the batches were cut to fit
    batch: int | None = None  # the size that they were cut to
    warnings: tuple[str, ...] = ()  # shown above the answer: random weights or inputs
    assumptions: tuple[str, ...] = ()  # what was guessed, cut or widened
    current_recipe: str | None = None  # what a script runs today
    current_detail: str = ""  # the same in words: its autocast, scaler and precision flag
