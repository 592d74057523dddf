"""Describe one of the two implementations, and find the modules and tensors that it holds."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from fplint.ops.containers import attributes, named_leaves
from fplint.ops.private import uncompiled, uncompiled_path
from fplint.ops.sites import code_owner
from fplint.ops.table import is_dense

Inputs = tuple[tuple[Any, ...], Mapping[str, Any]]
Address = tuple[Any, ...]


@dataclass(frozen=True)
class Side:
    label: str  # "A" or "B"
    name: str
    call: Callable[..., Any]
    inputs: Inputs
    model: nn.Module  # holds the modules that `call` is known to use
    guard: Callable[[], AbstractContextManager[None]]  # turns an exception into an error that names the side
    captured: Mapping[str, Tensor] = field(default_factory=dict)  # tensors outside the model
    loss: Callable[[Any, Inputs], Tensor] | None = None

    def tensors(self) -> dict[str, Tensor]:
        """Return what the side holds now, by name. While it runs, a model holds stand-ins."""
        found = dict((*self.model.named_parameters(), *self.model.named_buffers()))
        for path, module in self.model.named_modules():
            own = {name: value for name, value in vars(module).items() if name not in _MODULE_STATE}
            for name, value in named_leaves(own):
                if isinstance(value, Tensor):
                    found.setdefault(f"{path}.{name}".lstrip("."), value)
        return {**self.captured, **{layer_name(name): tensor for name, tensor in found.items()}}

    def line_that_sets(self, name: str) -> tuple[str, int] | None:
        """Find where a module's class sets one of its tensors. That code ran before anything watched it."""
        layer, _, attribute = name.rpartition(".")
        owners = (type(module) for path, module in self.model.named_modules() if layer_name(path) == layer)
        setting = re.compile(
            rf"""self\.{re.escape(attribute)}\b[^=(]*=[^=]|register_buffer\(\s*["']{re.escape(attribute)}["']"""
        )
        with suppress(StopIteration, OSError, AttributeError):
            code = next(owners).__init__.__code__
            lines, start = inspect.getsourcelines(code)
            return code.co_filename, start + next(place for place, line in enumerate(lines) if setting.search(line))
        return None

    def layers_like(self, layer: str) -> list[str]:
        """Return the layers of this one's class."""
        kinds = {layer_name(path): type(module) for path, module in self.model.named_modules()}
        return [name for name, kind in kinds.items() if name and kind is kinds[layer]]


_MODULE_STATE = frozenset(vars(nn.Module()))


def layer_name(path: str) -> str:
    return uncompiled_path(f".{path}")[1:]


def address(tensor: Tensor) -> Address:
    """Return what a tensor has in common with its `data`, and with no other tensor."""
    if not is_dense(tensor):
        return (id(tensor),)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def holdings(function: Any) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return the modules that a callable refers to, as one, and the other tensors, as in `lambda x: model(x) + b`."""
    if isinstance(function, nn.Module):
        return function, {}
    found = list(_referred_to("", function, set()))
    modules = {id(value): (name, value) for name, value in reversed(found) if isinstance(value, nn.Module)}
    inner = {id(part) for _, module in modules.values() for part in module.modules() if part is not module}
    outer = [named for key, named in modules.items() if key not in inner]
    model = nn.Module()
    for name, module in outer:
        key = name.replace(".", "_") or "model"
        while hasattr(model, key):
            key += "_"
        model.add_module(key, module)
    tensors = {name: value for name, value in found if isinstance(value, Tensor)}
    return outer[0][1] if len(outer) == 1 else model, tensors


def _referred_to(name: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | nn.Module):
        yield name, value
    elif id(value) not in seen:
        seen.add(id(value))
        for inner, part in named_leaves(_variables(value)):
            yield from _referred_to(inner, part, seen)


def _variables(value: Any) -> dict[str, Any]:
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__, "function": value.__func__}
    if inspect.isfunction(value):
        if uncompiled(value) is not value or hasattr(value, "__wrapped__"):
            return {"function": getattr(value, "__wrapped__", uncompiled(value))}
        if code_owner(value.__code__.co_filename) != "user":
            return {}
        try:
            closure = inspect.getclosurevars(value)
        except ValueError:  # a variable that is not bound yet
            return {}
        defaults = {name: p.default for name, p in inspect.signature(value).parameters.items()}
        return {**closure.globals, **closure.nonlocals, **defaults}
    is_users = code_owner(getattr(inspect.getmodule(type(value)), "__file__", "<frozen>")) == "user"
    return attributes(value) if is_users and not isinstance(value, type) else {}
