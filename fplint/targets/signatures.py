"""Read which arguments the user's models and functions take."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from fplint.ops.wrappers import unwrap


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
