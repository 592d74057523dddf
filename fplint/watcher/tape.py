"""Record one forward pass and its loss cheaply, so that they can be run again.

A module's call is one entry, and so is each torch call between modules. Only what comes from outside is kept alive.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fplint.ops.calls import call_from, function_name
from fplint.ops.containers import map_leaves, map_tensors, tensors_in
from fplint.ops.private import any_autocast
from fplint.ops.sites import calling_line
from fplint.ops.wrappers import unwrap
from fplint.watcher.state import Start

_DEVICES = ("cpu", "cuda", "xpu")
_PLAIN = (int, float, str, type(None), torch.dtype)
_MOST_ENTRIES, MOST_BYTES = 5000, 2**28
_DETACHES = frozenset({"detach", "__get__", "cpu", "float"})  # calls that may lie between a loss and a test of it
_TESTS = frozenset({"isnan", "isinf", "isfinite", "item", "__float__"})


class Slot:
    """Stands for one tensor of a tape."""

    __slots__ = ()


class Entry(NamedTuple):
    function: Any
    arguments: Any  # positional and named, with a slot for each tensor
    results: list[Slot]
    line: tuple[str | None, int | None]
    autocast: dict[str, torch.dtype]  # by device
    has_gradients: bool


@dataclass
class Recording:
    start: Start
    entries: list[Entry] = field(default_factory=list)
    given: dict[Slot, Tensor] = field(default_factory=dict)  # the batch, and all else from outside
    missed: set[Slot] = field(default_factory=set)  # of those, what was computed from weights off the tape
    depends_on_scale: bool = False  # as a gradient penalty does, which then overflows when the scale is too high
    bytes: int = 0  # of the models' inputs, which it may be alone in keeping alive

    @property
    def modules(self) -> list[nn.Module]:
        called = (entry.function for entry in self.entries if isinstance(entry.function, nn.Module))
        return list(dict.fromkeys(map(unwrap, called)))

    @property
    def last_output(self) -> Slot | None:
        """The first result of the last module that was called."""
        calls = (each for each in reversed(self.entries) if isinstance(each.function, nn.Module) and each.results)
        return next((each.results[0] for each in calls), None)

    def gives(self, slot: Slot) -> bool:
        return any(slot in each.results for each in self.entries)

    def stand_ins(self) -> dict[Slot, Tensor]:
        """Return what was given, with gradients of its own."""
        return {slot: tensor.detach().requires_grad_(tensor.requires_grad) for slot, tensor in self.given.items()}

    def run(self, wanted: Slot, values: dict[Slot, Tensor]) -> Tensor:
        """Make the calls again, up to the one that gives the wanted tensor."""
        self.start.restore()
        errors = []
        for entry in self.entries:
            if wanted in values:
                break
            try:
                args, kwargs = map_leaves(Slot, values.__getitem__, entry.arguments)
                function = unwrap(entry.function) if isinstance(entry.function, nn.Module) else entry.function
                with _as_recorded(entry):
                    result = call_from(*entry.line)(function, args, kwargs)
                values.update(zip(entry.results, tensors_in(result, objects=True), strict=False))
            except Exception as error:  # the loss may not need this call, which may only log
                errors.append(error)
        if wanted not in values:
            raise errors[0] if errors else LookupError("it gave other results")
        return values[wanted]


@contextmanager
def _as_recorded(entry: Entry) -> Iterator[None]:
    with ExitStack() as stack:
        for device in {*entry.autocast, *filter(torch.is_autocast_enabled, _DEVICES)}:
            dtype = entry.autocast.get(device)
            stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False))
        stack.enter_context(torch.set_grad_enabled(entry.has_gradients))
        yield


class TapeResult(NamedTuple):
    """Holds a tensor that must be finite. It has no slot if code that the tape missed computed it."""

    slot: Slot | None
    value: Tensor


class Tape:
    """Writes a `Recording`, and knows which slot each live tensor stands in."""

    def __init__(self, start: Start) -> None:
        self.recording = Recording(start)
        self.has_gradients = self.has_raised = self._is_scaled = False
        self._detached: set[Slot] = set()  # from a tensor with a gradient
        self.tested: TapeResult | None = None  # what the script last read, or tested for NaN
        self._latest: list[weakref.ref[Tensor]] = []
        self._slots: dict[int, tuple[weakref.ref[Tensor], Slot]] = {}
        self._modules: set[int] = set()
        self._is_repeating = False

    @property
    def is_full(self) -> bool:
        return len(self.recording.entries) > _MOST_ENTRIES or (self._is_repeating and self.recording.bytes > MOST_BYTES)

    @property
    def is_training(self) -> bool:
        return (
            any(each.training and next(each.parameters(), None) is not None for each in self.recording.modules)
            or not self._modules
        )

    @property
    def latest(self) -> list[TapeResult]:
        """The last scalar or else the last module's outputs, if they have gradients and are still alive."""
        return [self.result(tensor) for alive in self._latest if (tensor := alive()) is not None]

    def has_called(self, module: nn.Module) -> bool:
        return id(module) in self._modules

    def result(self, tensor: Tensor) -> TapeResult:
        slot = self._find(tensor)
        return TapeResult(None if slot in self.recording.given else slot, tensor.detach())

    def alias(self, tensor: Tensor, same_as: Tensor) -> None:
        self._is_scaled = True
        if slot := self._find(same_as):
            self._slots[id(tensor)] = weakref.ref(tensor), slot

    def entry(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Entry:
        """Add a call, whose results are then given to `gave`."""
        if isinstance(function, nn.Module):
            self._is_repeating |= self.has_called(function)
            self._modules.add(id(function))
            inputs = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and not self._find(each))
            self.recording.bytes += sum(each.numel() * each.itemsize for each in inputs)
        devices = filter(torch.is_autocast_enabled, _DEVICES) if any_autocast() else ()
        autocast = {device: torch.get_autocast_dtype(device) for device in devices}
        arguments = tuple(map(self._slotted, args)), {name: self._slotted(each) for name, each in kwargs.items()}
        self.recording.entries.append(Entry(function, arguments, [], calling_line(), autocast, torch.is_grad_enabled()))
        return self.recording.entries[-1]

    def gave(self, entry: Entry, result: Any) -> None:
        tensors = tensors_in(result, objects=True)
        for tensor in tensors:
            entry.results.append(Slot())
            self._slots[id(tensor)] = weakref.ref(tensor), entry.results[-1]
        trained = [each for each in tensors if each.requires_grad] if entry.has_gradients else []
        scalars = [each for each in trained if not each.dim()]
        self.has_gradients |= bool(trained)
        if scalars or (trained and isinstance(entry.function, nn.Module)):
            self._latest = list(map(weakref.ref, scalars or trained))

    def note(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Add a torch call that has returned, if it made or changed a tensor."""
        name = function_name(function)
        source = self._find(args[0]) if args and isinstance(args[0], Tensor) else None
        is_trained = source is not None and (args[0].requires_grad or source in self._detached)
        if name in _TESTS and is_trained:
            self.tested = self.result(args[0])
        self.recording.depends_on_scale |= self._is_scaled and function is torch.autograd.grad
        gives_tensors = isinstance(result, Tensor) or (isinstance(result, tuple | list) and _has_tensor(result))
        if gives_tensors or name == "__setitem__":
            self.gave(entry := self.entry(function, args, kwargs), result)
            if is_trained and name in _DETACHES:
                self._detached.update(entry.results)

    def _find(self, tensor: Tensor) -> Slot | None:
        alive, slot = self._slots.get(id(tensor), (None, None))
        return slot if alive and alive() is tensor else None

    def _slotted(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._read(value)
        return value if isinstance(value, _PLAIN) else map_tensors(self._read, value)

    def _read(self, tensor: Tensor) -> Slot:
        if (slot := self._find(tensor)) is None:
            slot = Slot()
            self.recording.given[slot] = tensor if tensor.is_leaf else tensor.detach()
            if not tensor.is_leaf:
                self.recording.missed.add(slot)
            self._slots[id(tensor)] = weakref.ref(tensor), slot
        return slot


def _has_tensor(items: Any) -> bool:
    return bool(items) and (isinstance(items[0], Tensor) or isinstance(items[-1], Tensor))
