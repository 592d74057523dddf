"""Make a subject of a module, a method or a function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.ops.wrappers import unwrap
from fplint.profiler.subject import Batch, Subject


class Function(nn.Module):
    """Wraps a plain function of tensors as a model without weights."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def method_call(name: str) -> Callable[[nn.Module, Batch], Any]:
    """Return a function that calls a model by a method other than `forward`."""

    def call(model: nn.Module, batch: Batch) -> Any:
        return getattr(model, name)(*batch.args, **batch.kwargs)

    return call


def subject_of(
    model: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, *, as_written: bool = False
) -> Subject:
    """Make a subject of a module, one of its methods or a plain function, with one batch."""
    batches = (Batch(tuple(args), dict(kwargs or {})),)
    if not as_written:
        model = unwrap(model)
        _refuse_torchscript(model)
    if isinstance(model, nn.Module):
        return Subject(type(model).__name__, model, batches)
    if isinstance(model, type) or not callable(model):
        what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise FplintError(f"expected a torch.nn.Module or a function of tensors, and got {what}")
    name = getattr(model, "__name__", type(model).__name__)
    if isinstance(owner := getattr(model, "__self__", None), nn.Module):
        return Subject(f"{type(owner).__name__}.{name}", owner, batches, method_call(name), function=model)
    return Subject(name, Function(model), batches, function=model)


def _refuse_torchscript(model: Any) -> None:
    parts = dict(model.named_modules()) if isinstance(model, nn.Module) else {"": model}
    for name, part in parts.items():
        if isinstance(part, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise FplintError(
                f"{name or 'the model'} is TorchScript, whose layers cannot be given a precision of their own. "
                "Profile it as it is before torch.jit.script or torch.jit.trace"
            )
