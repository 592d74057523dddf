"""Record the values of an FP64 run: where each was made, from what, and a fingerprint that ignores its layout."""

import inspect
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fplint.compare.implementations.constants import LARGEST_CONSTANT, NO_UNCERTAINTY, Uncertainty
from fplint.compare.implementations.fingerprints import Fingerprints
from fplint.ops.private import RUN_BACKWARD
from fplint.ops.sites import Locator, Site, code_owner

FileLine = tuple[str, int]
_SCALAR = torch.Size()
_REARRANGING = {"cat", "stack", "repeat", "flip", "roll", "index", "index_select", "gather", "im2col", "pixel_shuffle"}
_PASSES_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS  # as a decorator's wrapper does

# A value's `origin` has a bit for each thing that it was computed from. KERNEL is code that did not run in FP64.
FLOAT_INPUT, INTEGER_INPUT, WEIGHT, KERNEL, QUANTISED = 1, 2, 4, 8, 16
INEXACT = KERNEL | QUANTISED
_LOOKED_UP = INTEGER_INPUT | WEIGHT


def is_activation(origin: int) -> bool:
    """Whether it depends on a floating input or a kernel, or on weights that integer inputs look up."""
    return bool(origin & (FLOAT_INPUT | KERNEL)) or origin & _LOOKED_UP == _LOOKED_UP


def is_constant(origin: int) -> bool:
    """Whether it is made of positions and tables alone."""
    return not origin & ~INTEGER_INPUT


@dataclass(frozen=True, slots=True)
class Value:
    op: str
    site: Site
    lines: tuple[FileLine, ...] = ()  # the op's own, and then the line that called its function
    parents: tuple[int, ...] = ()
    shape: torch.Size = _SCALAR
    origin: int = 0
    is_float: bool = True
    moves: bool = False  # it is a view or a copy
    fingerprint: int | None = None
    scalars: tuple[float, ...] = ()
    stored: str | None = None  # its key, if it is a stored tensor

    @property
    def rearranges(self) -> bool:
        """Whether it only selects, repeats or reorders the elements of its operands."""
        return self.moves or self.op in _REARRANGING


@dataclass(slots=True)
class StorageState:
    """Holds what is known about a storage and the tensors that view it."""

    origin: int
    writer: int  # the latest value to be written into it
    uncertainty: Uncertainty = NO_UNCERTAINTY
    views: dict[Any, int] = field(default_factory=dict)  # the value of each, by `view_key`
    substitutes: dict[Any, Tensor] = field(default_factory=dict)  # what replaces each view; empty if nothing does


def view_key(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


class ValueGraph:
    """Records values without keeping their tensors alive."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.fingerprints = Fingerprints()
        self._storages: WeakKeyDictionary[Any, StorageState] = WeakKeyDictionary()

    def storage(self, tensor: Tensor) -> StorageState | None:
        return self._storages.get(tensor.untyped_storage())

    def sources(self, tensor: Tensor, storage: StorageState) -> tuple[int, ...]:
        """Return the value that the tensor holds, and any that was written into its storage since."""
        own = storage.views.get(view_key(tensor), storage.writer)
        return (own,) if own >= storage.writer else (storage.writer, own)

    def add(
        self, tensor: Tensor, value: Value, *, is_view: bool = False, uncertainty: Uncertainty = NO_UNCERTAINTY
    ) -> None:
        index, storage = len(self.values), self.storage(tensor)
        if storage is None:
            storage = self._storages[tensor.untyped_storage()] = StorageState(value.origin, index, uncertainty)
        elif not is_view:
            overwrites_all = tensor.nbytes >= tensor.untyped_storage().nbytes()
            storage.origin = value.origin if overwrites_all else storage.origin | value.origin
            storage.writer, storage.uncertainty = index, storage.uncertainty.joined(uncertainty)
            storage.substitutes.clear()
        storage.views[view_key(tensor)] = index
        self.values.append(value)

    def fingerprint(self, tensor: Tensor, origin: int, moved_from: tuple[int, ...]) -> int | None:
        """Return a result's fingerprint. Weights and large constants get none, to save time."""
        size = tensor.numel()
        if not size or not (is_activation(origin) or (is_constant(origin) and size <= LARGEST_CONSTANT)):
            return None
        if len(moved_from) == 1:
            parent = self.values[moved_from[0]]
            is_same_row = parent.shape[-1:] == tensor.shape[-1:] or (tensor.dim() and tensor.stride(-1) != 1)
            if parent.fingerprint is not None and is_same_row and parent.shape.numel() == size:
                return parent.fingerprint
        return self.fingerprints.add(tensor)


class CallLocator(Locator):
    """Also finds the line that called the op's function, and the lines of a custom backward."""

    def lines(self, site: Site) -> tuple[FileLine, ...]:
        found: list[FileLine] = []
        frame: FrameType | None = sys._getframe(1)
        while frame and frame is not self._boundary and frame.f_code.co_name != RUN_BACKWARD[1] and len(found) < 2:
            code = frame.f_code
            if code_owner(code.co_filename) != "machinery" and not (found and code.co_flags & _PASSES_ON == _PASSES_ON):
                found.append((code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return tuple(found) or (((site.file, site.line),) if site.file and site.line else ())
