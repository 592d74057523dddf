"""Finding and replacing what lies inside the containers that models take, hold and return.

An ATen op's own arguments are only lists and tuples, and code that torch.compile traces must use torch's pytrees.
Everything else is walked here.
"""

import copy
import dataclasses
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import ModuleType, SimpleNamespace, UnionType
from typing import Any

from torch import Tensor

_PLAIN = (Tensor, str, int, float, type(None), type, ModuleType)


def attributes(value: object) -> dict[str, Any]:
    """Return an object's own attributes, whether they are in its `__dict__` or in slots."""
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__")
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})


def children(value: Any, *, objects: bool = False) -> Mapping[Any, Any] | None:
    """Return a container's items by index, key or field name, or None for a leaf.

    With `objects`, any other object that is not callable, such as a distribution, is a container of its attributes.
    """
    if isinstance(value, _PLAIN):
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Namespace | SimpleNamespace) or (objects and not callable(value)):
        return attributes(value) or None
    return None


def with_children(container: Any, changed: Mapping[Any, Any]) -> Any:
    """Return a copy of the container, of the same type, with these of its children replaced."""
    if isinstance(container, tuple | list):
        items = [changed.get(index, item) for index, item in enumerate(container)]
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return {**container, **changed}
    result = copy.copy(container)
    put = type(container).__setitem__ if isinstance(container, MutableMapping) else object.__setattr__
    for key, item in changed.items():
        put(result, key, item)
    return result


def map_leaves(kind: type | UnionType, change: Callable[[Any], Any], value: Any) -> Any:
    """Return the value with each leaf of this type changed. A container in which nothing changes is not copied."""
    if isinstance(value, kind):
        return change(value)
    items = children(value) or {}
    changed = {key: new for key, old in items.items() if (new := map_leaves(kind, change, old)) is not old}
    return with_children(value, changed) if changed else value


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(Tensor, change, value)


def named_leaves(
    value: Any, *, objects: bool = False, private: bool = True, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[str, Any]]:
    """Yield each leaf under a name such as `model.layers[0]`, in the order in which `map_leaves` visits them.

    Without `private`, an object's attributes whose names start with an underscore are left out.
    """
    entered: set[int] = set()  # objects may refer to each other, so each is walked once

    def walk(value: Any, name: str) -> Iterator[tuple[str, Any]]:
        items = None if is_leaf(value) else children(value, objects=objects)
        if items is None:
            yield name, value
        elif id(value) not in entered:
            if objects:
                entered.add(id(value))
            for key, item in items.items():
                if not private and items is not value and str(key).startswith("_"):
                    continue
                label = f"{name}[{key}]" if not isinstance(key, str) else f"{name}.{key}" if name else key
                yield from walk(item, label)

    return walk(value, "")


def leaves_in(kind: type, value: Any, *, objects: bool = False) -> list[Any]:
    if isinstance(value, kind):
        return [value]
    leaves = named_leaves(value, objects=objects, is_leaf=lambda leaf: isinstance(leaf, kind))
    return [leaf for _, leaf in leaves if isinstance(leaf, kind)]


def tensors_in(value: Any, *, objects: bool = False) -> list[Tensor]:
    return leaves_in(Tensor, value, objects=objects)
