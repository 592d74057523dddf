"""Running the caller's model without leaving a mark on it, or on the random generators."""

import copy
import pickle
import random
import sys
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fplint.ops.containers import attributes, children, with_children
from fplint.ops.sites import code_owner

_HOOK_TABLES = (dict, OrderedDict, set)


@contextmanager
def restored(model: object) -> Iterator[None]:
    """Give the model, and the helper objects that it holds, stand-ins for their state that may be changed freely.

    A deep copy would double the memory, fail on some models, and leave closures calling the original. The stand-in
    parameters share their storage with the real ones, so whoever writes into them must put the values back.
    """
    with ExitStack() as stack:
        _StandIns(stack).of(model, "user")
        yield


class _StandIns:
    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._made: dict[int, Any] = {}

    def of(self, value: Any, holder: str) -> Any:
        """Return the value's stand-in. `holder` says whose class holds it."""
        if isinstance(value, str | int | float | None):
            return value
        if type(value) in _HOOK_TABLES and not value:  # a module has a dozen of these, and copying takes far longer
            return self._made.setdefault(id(value), type(value)())
        if id(value) not in self._made:
            self._made[id(value)] = value  # for what refers back to it
            self._made[id(value)] = self._make(value, holder)
        return self._made[id(value)]

    def _make(self, value: Any, holder: str) -> Any:
        if isinstance(value, Tensor):
            is_weight = isinstance(value, nn.Parameter)
            twin = nn.Parameter(value.data, value.requires_grad) if is_weight else value.detach().clone()
            vars(twin).update(vars(value))
            return twin
        if isinstance(value, dict) or type(value) in (list, tuple):
            items = (children(value) or {}).items()
            return with_children(value, {key: new for key, old in items if (new := self.of(old, holder)) is not old})
        if isinstance(value, set | deque) or type(value) is np.ndarray:
            return copy.copy(value)
        owner = _owner(value)
        # One library object leads to the next, as far as a trainer's whole world.
        if owner == "user" or (owner == "library" and holder == "user"):
            self._swap_state(value, owner)
        return value

    def _swap_state(self, value: Any, owner: str) -> None:
        state = attributes(value)
        self._undo.callback(_put_back, value, type(value), state)
        _put_back(value, type(value), {name: self.of(item, owner) for name, item in state.items()})
        if isinstance(value, torch.jit.ScriptModule):  # its buffers are held in C++
            for buffer in value.buffers():
                self._undo.callback(buffer.detach().copy_, buffer.clone())


def _owner(value: Any) -> str:
    if isinstance(value, nn.Module | Namespace | SimpleNamespace):
        return "user"
    package = (type(value).__module__ or "").partition(".")[0]
    if isinstance(value, type | ModuleType | Enum | Dataset) or package in sys.stdlib_module_names:
        return "machinery"
    return code_owner(getattr(sys.modules.get(package), "__file__", None) or "")


def _put_back(value: Any, cls: type, state: dict[str, Any]) -> None:
    if type(value) is not cls:
        object.__setattr__(value, "__class__", cls)
    own = getattr(value, "__dict__", {})
    slots = {
        name: item
        for name, item in state.items()
        if name not in own and isinstance(getattr(cls, name, None), MemberDescriptorType)
    }
    for name in own.keys() - state.keys():
        del own[name]
    own.update({name: item for name, item in state.items() if name not in slots})
    for name, item in slots.items():
        object.__setattr__(value, name, item)


def _generators() -> tuple[torch.Generator, ...]:
    return torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())


class RandomState:
    """Holds the states of Python's, NumPy's and torch's generators, as they are when it is made."""

    def __init__(self, *, torch_only: bool = False) -> None:
        self._others = None if torch_only else (random.getstate(), np.random.get_state(legacy=False))
        self._torch = [generator.get_state() for generator in _generators()]

    def others_have_drawn(self) -> bool:
        """Whether Python's or NumPy's generator has been used since."""
        return self._others is not None and pickle.dumps(self._others) != pickle.dumps(RandomState()._others)

    def restore(self) -> None:
        if self._others:
            random.setstate(self._others[0])
            np.random.set_state(self._others[1])
        for generator, state in zip(_generators(), self._torch, strict=False):
            generator.set_state(state)


@contextmanager
def seeded(seed: int | None = 0) -> Iterator[None]:
    """Seed torch, NumPy and Python, or with None go on from their present states. Put those back afterwards."""
    with ExitStack() as stack:
        stack.callback(RandomState().restore)
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            for generator in _generators():
                generator.manual_seed(seed)
        yield
