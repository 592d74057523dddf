"""Tensors inside the containers that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """The value with each tensor changed, in containers of the same types. The original is left as it was."""
    return map_leaves(torch.Tensor, change, value)


def map_leaves(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple | list):
        items = [map_leaves(kind, change, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        return _updated(value, dict(value), kind, change, type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        return _updated(value, fields, kind, change, object.__setattr__)
    return value


def _updated(
    container: Any, items: dict[Any, Any], kind: type, change: Callable[[Any], Any], put: Callable[..., None]
) -> Any:
    changed = {key: new for key, old in items.items() if (new := map_leaves(kind, change, old)) is not old}
    result = copy.copy(container) if changed else container
    for key, new in changed.items():
        put(result, key, new)
    return result


def tensors_in(value: Any) -> list[torch.Tensor]:
    """In the order in which `map_tensors` visits them."""
    return leaves_in(torch.Tensor, value)


def leaves_in(kind: type, value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(kind, note, value)
    return found
