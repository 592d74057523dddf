"""Record a script's loss, the torch calls between a model's output and `backward()`, so that it can be run again."""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fplint.ops import flags
from fplint.ops.calls import Call, call_from, function_name, is_in_place
from fplint.ops.containers import leaves_in, map_leaves, map_tensors, tensors_in
from fplint.ops.sites import calling_line
from fplint.ops.state import seeded
from fplint.profiler.subject import Batch
from fplint.runtime.emulate.halves import HALVES
from fplint.targets.script.precision import autocast_dtype

_MOST_STEPS = 20_000
_REFUSES_AUTOCAST = "binary_cross_entropy"
_DIVISIONS = ("div", "div_", "true_divide", "__truediv__", "__itruediv__")
_MULTIPLICATIONS = ("mul", "mul_", "__mul__", "__rmul__", "__imul__")


class _Slot:
    """Stands for one tensor of a recording."""

    def __init__(self, tensor: Tensor, *, differentiable: bool) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.differentiable = differentiable  # with respect to the model's output


@dataclass(frozen=True)
class _TapeStep:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[_Slot, ...]
    under_autocast: bool
    outside_autocast: bool  # although the model ran under it
    call: Call  # makes the call from the script's line

    @property
    def name(self) -> str:
        return function_name(self.function)


class OtherModel:
    """Calls a model on the way to the loss, such as a generator's discriminator, without ever changing it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        state = {name: weight.detach() for name, weight in self.model.named_parameters()}
        state |= {name: buffer.clone() for name, buffer in self.model.named_buffers()}
        dtype = _working_dtype(inputs)
        state = {name: _as(tensor, dtype).to(inputs[0].device) for name, tensor in state.items()}
        return functional_call(self.model, state, *map_tensors(lambda tensor: _as(tensor, dtype), (args, kwargs)))


def _working_dtype(tensors: Iterable[Tensor]) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


class RecordedLoss:
    """Replays one batch's recorded loss. It is the last of that batch's targets, after its labels."""

    def __init__(
        self, outputs: list[_Slot], labels: list[_Slot], steps: list[_TapeStep], result: _Slot, *, partial: bool
    ) -> None:
        self._outputs, self._labels, self._steps, self._result = outputs, labels, steps, result
        self._partial = partial  # some of the script's gradient does not pass through this output

    def __call__(self, output: Any, labels: Iterable[Tensor]) -> Tensor:
        """Compute the loss as the script would from an output of this dtype."""
        needed = {self._result, *leaves_in(_Slot, [(step.args, step.kwargs) for step in self._steps])}
        outputs = dict(zip(self._outputs, tensors_in(output), strict=True))
        constants = dict(zip(self._labels, labels, strict=True))
        given = outputs | constants
        device = given[self._outputs[0]].device
        # A recorded `.to(logits.dtype)` names the dtype that the output had then.
        renamed = {slot.dtype: tensor.dtype for slot, tensor in outputs.items() if slot.dtype in HALVES}
        writes = any(is_in_place(step.name) for step in self._steps)
        values = {key: t.clone() if writes else t for key, t in given.items() if key in needed}
        cut_sizes = {
            old for key, t in given.items() for old, new in zip(key.shape, t.shape, strict=False) if old != new
        }
        for step in self._steps:
            with flags.autocast_off() if step.outside_autocast else nullcontext():
                args, kwargs = _arguments(step, values, constants.keys())
                args, kwargs = map_leaves(torch.dtype, lambda dtype: renamed.get(dtype, dtype), (args, kwargs))
                if step.name in ("view", "reshape") and args[0].shape != step.args[0].shape:
                    result = args[0].reshape(_cut_shape(step.results[0].shape, args[0].numel(), cut_sizes))
                else:
                    result = step.call(step.function, args, map_tensors(lambda t: t.to(device), kwargs))
            made = [args[0]] if is_in_place(step.name) else tensors_in(result)
            values.update(zip(step.results, made, strict=False))
        return values[self._result]

    @property
    def is_outside_autocast(self) -> bool:
        return bool(self._steps) and all(step.outside_autocast for step in self._steps)

    @property
    def assumptions(self) -> tuple[str, ...]:
        notes = []
        if self._partial:
            notes.append(
                "Only the gradient through one call's output is followed, "
                "not penalties on weights, other calls or hooks."
            )
        if any(step.name == _REFUSES_AUTOCAST for step in self._steps):
            notes.append(
                f"CUDA's autocast refuses {_REFUSES_AUTOCAST}, so it is taken to run outside, on `output.float()`."
            )
        return tuple(notes)

    def without_accumulation(self) -> tuple["RecordedLoss", int]:
        """Return the loss before a last division by a whole number, and that number."""
        last = self._steps[-1] if self._steps else None
        if last is None or len(last.args) != 2 or type(last.args[1]) not in (int, float) or not last.args[1]:
            return self, 1
        count = last.args[1] if last.name in _DIVISIONS else 1 / last.args[1] if last.name in _MULTIPLICATIONS else 0
        if count < 2 or abs(count - round(count)) > 1e-6:
            return self, 1
        undivided = RecordedLoss(self._outputs, self._labels, self._steps[:-1], last.args[0], partial=self._partial)
        return undivided, round(count)


def _arguments(step: _TapeStep, values: Mapping[_Slot, Tensor], constants: Container[_Slot]) -> Any:
    """Return a step's arguments, with labels in the dtypes that the script would give them.

    A label that had its operand's dtype keeps to it, unless autocast is there to reconcile the two.
    """
    slots = [slot for slot in leaves_in(_Slot, (step.args, step.kwargs)) if slot.dtype.is_floating_point]
    operand = next((slot for slot in slots if slot not in constants), None)

    def fitted(tensor: Tensor, recorded: torch.dtype) -> Tensor:
        if operand is None or not tensor.is_floating_point():
            return tensor
        now = values[operand].dtype
        follows = recorded == operand.dtype or step.under_autocast
        if now == torch.float64 or (follows and (autocast_dtype() is None or recorded in HALVES)):
            return tensor.to(now)
        return tensor.to(recorded) if recorded in HALVES else tensor

    def read(leaf: _Slot | Tensor) -> Tensor:
        if isinstance(leaf, Tensor):
            return fitted(leaf, leaf.dtype)
        return fitted(values[leaf], leaf.dtype) if leaf in constants else values[leaf]

    return map_leaves(_Slot | Tensor, read, (step.args, step.kwargs))


def replay_loss(output: Any, batch: Batch) -> Tensor:
    *labels, loss = batch.targets
    return loss(output, labels)  # type: ignore[no-any-return]


def _cut_shape(shape: torch.Size, elements: int, cut_sizes: set[int]) -> list[int]:
    """Adapt a shape that the script wrote for its whole batch to fewer samples."""
    dims = [dim for dim, size in enumerate(shape) if size * elements % shape.numel() == 0]
    chosen = min(dims, key=lambda dim: shape[dim] not in cut_sizes, default=None)
    return [size * elements // shape.numel() if dim == chosen else size for dim, size in enumerate(shape)]


class LossTape:
    """Follows one output of a model through the torch calls that use it."""

    def __init__(self, model: nn.Module, output: Any, autocast: torch.dtype | None) -> None:
        self._model, self._output = model, output
        self._autocast = autocast
        self._values: dict[int, tuple[Tensor, _Slot]] = {}  # Holding the tensor keeps its id its own.
        self._outputs = [self._bind(tensor, tensor.requires_grad) for tensor in tensors_in(output)]
        self._constants: dict[_Slot, Tensor] = {}
        self._trained_constants: set[_Slot] = set()
        self._steps: list[_TapeStep] = []
        self._aliases: list[Tensor] = []

    def _bind(self, tensor: Tensor, differentiable: bool) -> _Slot:
        value = _Slot(tensor, differentiable=differentiable)
        self._values[id(tensor)] = (tensor, value)
        return value

    def reaches(self, tensor: Tensor) -> bool:
        return id(tensor) in self._values and self._values[id(tensor)][1].differentiable

    def alias(self, tensor: Tensor, same_as: Tensor) -> None:
        if id(same_as) in self._values:
            self._values[id(tensor)] = self._values[id(same_as)]
            self._aliases.append(tensor)

    def before(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _TapeStep | None:
        """Return the step, if the call uses the output. Copy its other tensors now, as the script may refill them."""
        tensors = tensors_in((args, kwargs))
        uses = self.reaches if isinstance(function, OtherModel) else lambda tensor: id(tensor) in self._values
        if not any(map(uses, tensors)) or len(self._steps) > _MOST_STEPS:
            return None
        # These have a value for each class. As labels they would be cut with the batch.
        per_class = (
            ("pos_weight", "weight") if function_name(function) in ("cross_entropy", "nll_loss") else ("pos_weight",)
        )
        named = {key: item if key in per_class else map_tensors(self._read, item) for key, item in kwargs.items()}
        under = autocast_dtype() is not None
        outside = self._autocast is not None and not under
        return _TapeStep(function, map_tensors(self._read, args), named, (), under, outside, call_from(*calling_line()))

    def _read(self, tensor: Tensor) -> _Slot:
        if id(tensor) in self._values:
            return self._values[id(tensor)][1]
        value = _Slot(tensor, differentiable=False)
        self._constants[value] = tensor.detach().clone()
        if tensor.requires_grad:
            self._trained_constants.add(value)
        return value

    def after(self, step: _TapeStep, args: tuple[Any, ...], result: Any) -> None:
        made = tensors_in(args[:1] if is_in_place(step.name) else result)
        differentiable = any(value.differentiable for value in leaves_in(_Slot, (step.args, step.kwargs)))
        if made:
            results = tuple(self._bind(tensor, differentiable and tensor.requires_grad) for tensor in made)
            self._steps.append(replace(step, results=results))

    def non_finite_loss(self) -> Tensor | None:
        """Return the last scalar that depends on the output, if it is not finite."""
        scalars = [tensor for tensor, slot in self._values.values() if slot.differentiable and not tensor.dim()]
        return scalars[-1] if scalars and not scalars[-1].isfinite() else None

    def targets(self, loss: Tensor) -> tuple[Any, ...] | None:
        """Return the labels and the `RecordedLoss`, or None if replaying it does not give the script's loss."""
        loss, result = self._values[id(loss)]
        needed, steps = {result}, []
        for step in reversed(self._steps):
            # A write to a view changes its base, which no result shows.
            writes_view = (
                is_in_place(step.name) and step.results[0].differentiable and step.args[0] not in self._constants
            )
            if writes_view or needed.intersection(step.results):
                steps.append(step)
                needed.update(leaves_in(_Slot, (step.args, step.kwargs)))
        labels = [value for value in self._constants if value in needed]
        others = [step.function.model for step in steps if isinstance(step.function, OtherModel)]
        partial = bool(needed & self._trained_constants) or any(other is self._model for other in others)
        recorded = RecordedLoss(self._outputs, labels, steps[::-1], result, partial=partial)
        tensors = [self._constants[label] for label in labels]
        return (*tensors, recorded) if others or self._reproduces(recorded, tensors, loss, steps) else None

    def _reproduces(self, recorded: RecordedLoss, labels: list[Tensor], loss: Tensor, steps: list[_TapeStep]) -> bool:
        if any(is_in_place(step.name) for step in steps):
            return True  # The output that was kept may have been overwritten.
        try:
            autocast = torch.autocast(loss.device.type, self._autocast, enabled=self._autocast is not None)
            with seeded(), torch.no_grad(), autocast:
                first, second = recorded(self._output, labels), recorded(self._output, labels)
        except Exception:
            return False
        is_random = not torch.allclose(first, second, 0, 0, equal_nan=True)
        return is_random or torch.allclose(first.double(), loss.double(), rtol=0.05, atol=1e-4, equal_nan=True)
