"""Turning tensors that alias and overwrite each other into a graph of immutable values.

A tensor is known by its storage and its layout there, so every kind of alias is seen alike. A write makes a new
value for the whole storage, and the other views are read again from that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from fplint.domain.errors import FplintError


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    conjugate: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.is_conj())


def _put(flat: Tensor, value: Tensor, layout: Layout) -> Tensor:
    # Not as_strided_scatter, whose derivative drops gradients where a tensor is filled slice by slice.
    flat.as_strided(layout.shape, layout.stride, layout.offset).copy_(value)
    return flat


def _flat(root: Tensor, layout: Layout, size: int, wanted: torch.dtype) -> Tensor:
    flat = _put(root.new_zeros(size), root, layout)
    if wanted.is_complex == flat.is_complex():
        return flat
    return torch.view_as_complex(flat.view(-1, 2)) if wanted.is_complex else torch.view_as_real(flat).flatten()


def reread(root: Tensor, root_layout: Layout, size: int, layout: Layout) -> Tensor:
    """Return a view of the storage of `size` elements that holds `root`."""
    view = _flat(root, root_layout, size, layout.dtype).as_strided(layout.shape, layout.stride, layout.offset)
    return view.conj() if layout.conjugate else view


def overwrite(root: Tensor, root_layout: Layout, size: int, value: Tensor, layout: Layout) -> Tensor:
    """Return that storage, flat, once `value` has been written to a view of it."""
    return _put(_flat(root, root_layout, size, layout.dtype), value, layout)


@dataclass
class _Storage:
    views: dict[Layout, fx.Node] = field(default_factory=dict)
    root: tuple[fx.Node, Layout] | None = None  # a value that fills it; None while it only holds constants


class Memory:
    """Tracks which node holds each live tensor's present value."""

    def __init__(self, constant: Callable[[Tensor], fx.Node], call: Callable[..., fx.Node]) -> None:
        self._constant = constant
        self._call = call
        self._storages: WeakKeyDictionary[torch.UntypedStorage, _Storage] = WeakKeyDictionary()
        self._sparse: Any = WeakIdKeyDictionary()
        self.overwritten: list[tuple[Tensor, Tensor]] = []  # storages from outside the run, with their first values

    def read(self, tensor: Tensor) -> fx.Node:
        storage, layout = self._find(tensor)
        if layout not in storage.views:
            if storage.root is None:
                storage.views[layout] = self._constant(tensor)
            else:
                storage.views[layout] = self._call(reread, tensor, *self._root(storage, tensor), layout)
        return storage.views[layout]

    def knows(self, tensor: Tensor) -> bool:
        storage, layout = self._find(tensor)
        return layout in storage.views

    def bind(self, tensor: Tensor, node: fx.Node) -> None:
        """Note an op's result, which is new or a view of an argument."""
        storage, layout = self._find(tensor)
        if not storage.views:
            storage.root = (node, layout)
        storage.views[layout] = node

    def before_write(self, tensor: Tensor) -> None:
        storage, _ = self._find(tensor)
        if storage.root is None and tensor.layout == torch.strided:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            first = whole.clone()
            self.overwritten.append((whole, first))
            storage.root = (self._constant(first), Layout.of(first))

    def write(self, tensor: Tensor, node: fx.Node) -> None:
        storage, layout = self._find(tensor)
        if tensor.layout != torch.strided or tensor.nbytes == tensor.untyped_storage().nbytes():
            storage.root = (node, layout)
        else:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            storage.root = (self._call(overwrite, whole, *self._root(storage, tensor), node, layout), Layout.of(whole))
        storage.views = {layout: node}

    def _find(self, tensor: Tensor) -> tuple[_Storage, Layout]:
        if tensor.layout != torch.strided:
            return self._sparse.setdefault(tensor, _Storage()), Layout(tuple(tensor.shape), (), 0, tensor.dtype)
        return self._storages.setdefault(tensor.untyped_storage(), _Storage()), Layout.of(tensor)

    @staticmethod
    def _root(storage: _Storage, tensor: Tensor) -> tuple[fx.Node, Layout, int]:
        assert storage.root is not None
        node, layout = storage.root
        if layout.dtype.to_real() != tensor.dtype.to_real():
            raise FplintError(
                f"the model writes to one block of memory as both {layout.dtype} and {tensor.dtype}, which has no "
                "FP64 equivalent. Put `.clone()` after the `.view(dtype)`."
            )
        return node, layout, tensor.untyped_storage().nbytes() // layout.dtype.itemsize
