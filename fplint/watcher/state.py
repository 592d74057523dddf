"""Keep what a model's forward pass changes besides its outputs, so that a replay can start from the old values.

The inspected steps show what that is, so the other steps copy only a counter or a small buffer, and mostly nothing.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fplint.ops.state import RandomState
from fplint.watcher.models import is_plain

_SMALL = 2**18  # elements

Attributes = dict[tuple[nn.Module, str], Any]


@dataclass(frozen=True)
class Start:
    random_state: RandomState
    attributes: Attributes

    def restore(self) -> None:
        self.random_state.restore()
        for (module, name), value in self.attributes.items():
            setattr(module, name, _copy(value))


class Changes:
    def __init__(self) -> None:
        self._draws_in_python = False  # those generators' states are slow to copy
        self._names: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()

    def start(self) -> Start:
        kept = {(module, name): getattr(module, name, None) for module, names in self._names.items() for name in names}
        attributes = {key: _copy(value) for key, value in kept.items() if _is_small(value)}
        return Start(RandomState(torch_only=not self._draws_in_python), attributes)

    def learn(self, model: nn.Module, start: Start) -> Iterator[None]:
        """Yield once, for the model to be called, and note what that changed."""
        before, draws = {key: _copy(value) for key, value in _attributes(model)}, RandomState()
        yield
        self._draws_in_python |= draws.others_have_drawn()
        for (module, name), value in before.items():
            if not _are_equal(value, getattr(module, name, None)):
                self._names.setdefault(module, set()).add(name)
                start.attributes.setdefault((module, name), value)


def _attributes(model: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], Any]]:
    for module in model.modules():
        # While it trains, a BatchNorm does not read its statistics.
        if not hasattr(module, "track_running_stats") and not isinstance(module, torch.jit.ScriptModule):
            values = (*vars(module).items(), *module.named_buffers(recurse=False))
            yield from (((module, name), value) for name, value in values if _is_small(value))


def _is_small(value: Any) -> bool:
    if isinstance(value, Tensor):
        return is_plain(value) and value.numel() <= _SMALL and not value.requires_grad
    return isinstance(value, int | float | torch.Generator)


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.clone_state()
    return value.clone() if isinstance(value, Tensor) else value


def _are_equal(before: Any, after: Any) -> bool:
    if type(before) is not type(after):
        return False
    if isinstance(before, torch.Generator):
        return before.get_state().equal(after.get_state())
    if isinstance(before, Tensor):
        return (before.dtype, before.device) == (after.dtype, after.device) and before.equal(after)
    return bool(before == after)
