"""What the profiler is given: a model, how to call it, and its batches."""

import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fplint.numerics.rounding import format_of
from fplint.ops.containers import map_tensors, tensors_in
from fplint.runtime.emulate.halves import HALVES


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    targets: tuple[Any, ...] = ()  # labels, and all else that a loss needs besides the inputs and output

    def tensors(self) -> list[torch.Tensor]:
        """Return the tensors that the model is given, however deeply they are nested."""
        return tensors_in((self.args, self.kwargs))

    def map(self, change: Callable[[torch.Tensor], Any]) -> "Batch":
        """Return the batch with each tensor changed, targets included."""
        return Batch(*map_tensors(change, (self.args, dict(self.kwargs), self.targets)))

    def copy(self, dtype: torch.dtype | None = None, device: torch.device | None = None) -> "Batch":
        """Return a copy that the model may write into, with its floating tensors in `dtype`."""

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            twin = tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)
            return twin.requires_grad_(tensor.requires_grad)

        return self.map(copied)

    def __str__(self) -> str:
        """Spell the batch as `--input` does."""
        parts = [*map(_spelled, self.args), *(f"{name}={_spelled(value)}" for name, value in self.kwargs.items())]
        return ", ".join(parts) or "no arguments"


def _spelled(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        shape = "nested" if value.is_nested else "x".join(map(str, value.shape)) or "scalar"
        return shape if value.dtype == torch.float32 else f"{shape}:{str(value.dtype).removeprefix('torch.')}"
    if tensors := tensors_in(value):
        return f"({', '.join(map(_spelled, tensors))})"
    return reprlib.repr(value)


def call_forward(model: nn.Module, batch: Batch) -> Any:
    return model(*batch.args, **batch.kwargs)


@dataclass(frozen=True)
class Training:
    loss: Callable[[Any, Batch], torch.Tensor] | None  # from the model's output
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] | None  # a fresh one, for a copy of the model
    peak_lr: float | None = None  # of the script's schedule, if it has one
    accumulation: int = 1  # batches per optimizer step in the script
    loss_outside_autocast: bool = False


@dataclass(frozen=True)
class Today:
    """Says how the program runs the model today. The profiler works on FP32 copies, which this casts back."""

    flag: str = "highest"
    autocast: str | None = None  # the format
    scaler: bool | None = None  # None unless a script showed it
    has_masters: bool = False  # its optimizer steps other tensors than the model's
    failure: str | None = None  # of its scaler
    weights: Mapping[str, torch.dtype] = field(default_factory=dict)  # the parameters and buffers that are 16-bit
    inputs: tuple[torch.dtype, ...] = ()  # of a batch's tensors

    @property
    def stored(self) -> str | None:
        """The format of most of the 16-bit weights."""
        return format_of(Counter(self.weights.values()).most_common(1)[0][0]).name if self.weights else None

    @property
    def is_narrow(self) -> bool:
        return bool(self.weights) or any(dtype in HALVES for dtype in self.inputs)

    def cast_model(self, model: nn.Module) -> None:
        for name, tensor in stored_tensors(model).items():
            tensor.data = tensor.data.to(self.weights.get(name, tensor.dtype))

    def cast_batch(self, batch: Batch) -> Batch:
        dtypes = {id(tensor): dtype for tensor, dtype in zip(batch.tensors(), self.inputs, strict=False)}

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            dtype = dtypes.get(id(tensor))
            is_narrowed = dtype in HALVES and tensor.is_floating_point()
            return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad) if is_narrowed else tensor

        return batch.map(cast)


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    return dict((*model.named_parameters(), *model.named_buffers()))


def widen_weights(model: nn.Module) -> dict[str, torch.dtype]:
    """Cast the 16-bit parameters and buffers to FP32, and return the dtypes that they had."""
    narrow = {name: tensor for name, tensor in stored_tensors(model).items() if tensor.dtype in HALVES}
    dtypes = {name: tensor.dtype for name, tensor in narrow.items()}
    for tensor in narrow.values():
        tensor.data = tensor.data.float()
    return dtypes


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    batches: tuple[Batch, ...]
    call: Callable[[nn.Module, Batch], Any] = call_forward  # is given the model or a copy of it
    training: Training | None = None
    function: Callable[..., Any] | None = None  # what `call` calls, if that is not `forward`
    full_batch: int | None = None  # the real batch size, where the batches were cut to fit
    batch: int | None = None  # the size that they were cut to
    samples: int = 1  # in the first batch
    expected_seconds: float | None = None  # that its profile will take
    keeps_batches: bool = False  # their number was asked for, so none is dropped to save time
    warnings: tuple[str, ...] = ()  # shown above the answer: random weights or inputs
    assumptions: tuple[str, ...] = ()  # what was guessed, cut or widened
    current_recipe: str | None = None  # what a script runs today
    current_detail: str = ""  # the same in words: its autocast, scaler and precision flag
    today: Today | None = None  # None where it is not known
    input_help: str = "Pass arguments of the shapes and dtypes that it expects."  # if the first call fails

    @property
    def input_advice(self) -> str:
        """The advice for `user_code` to add when a call of the model fails."""
        return f"It was given {self.batches[0]}. {self.input_help}"
