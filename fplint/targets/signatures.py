"""Find which arguments the user's models and functions take."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from fplint.ops.wrappers import unwrap
from fplint.profiler.subject import Batch
from fplint.targets.sizing.dry_run import CHEAP, Cost, Forward, NeedsValues, dry_run


def function_of(model: Any) -> Any:
    """Return what gets the arguments of a call: a module's `forward`, or else the function itself."""
    inner = unwrap(model)
    return inner.forward if isinstance(inner, nn.Module) else inner


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, or an empty one where Python cannot read it, as for many built-ins."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.Signature()


def required(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = signature_of(function).parameters.values()
    return [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in signature_of(function).parameters.values())


def takes_any_positional(function: Callable[..., Any]) -> bool:
    return any(p.kind is p.VAR_POSITIONAL for p in signature_of(function).parameters.values())


def accepts(model: nn.Module, call: Forward, batch: Batch, *, train: bool, real_up_to: Cost = CHEAP) -> bool:
    """Return whether the model runs on the batch. A dry run that fails only for want of values counts as running."""
    try:
        dry_run(model, call, batch, train=train, real_up_to=real_up_to)
    except Exception as error:
        return isinstance(error, NeedsValues) and not error.is_about_shapes
    return True
