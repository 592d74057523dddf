"""The stream of op events: every ATen op that a piece of code runs, with where it came from and what it gave."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fplint.domain.schemes import Scheme
from fplint.ops.decompositions import Decomposition
from fplint.ops.private import OpOverload, TorchDispatchMode, tree_leaves, written_arguments
from fplint.ops.sites import Locator, Site
from fplint.ops.table import Args, name_of


class OpId(NamedTuple):
    """Names one op alike in every run of a model, at any precision, though casts come and go."""

    site: Site
    name: str
    occurrence: int


class OpEvent(NamedTuple):
    op: OpOverload
    id: OpId
    args: Args  # as they were before the op wrote into any
    kwargs: dict[str, Any]
    result: Any
    scheme: Scheme | None  # of its matmuls, if it has any and the stream knows
    operands: Sequence[Tensor]  # the dense tensors that it was given
    results: Sequence[Tensor]  # and those that it gave
    site: Site
    name: str


def _dense(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


Observer = Callable[[OpEvent], None]


class OpStream(TorchDispatchMode):
    """Runs each op and tells the observers. Ops that they call are not in the stream.

    A subclass changes what runs by overriding `decompose` or `execute`. Enter a stream inside `emulate`, so that it
    sees each op first, with the dtypes that autocast gave it.
    """

    def __init__(
        self, observers: Sequence[Observer] = (), locator: Locator | None = None, *, views: bool = False
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.site = Site("")  # of the latest op, which is the one to blame for an exception
        self._observers, self._locator, self._views = observers, locator, views
        self._seen: dict[tuple[Site, str], int] = {}
        self._depth = 0

    @property
    def is_decomposing(self) -> bool:
        """Whether the running op is a part of another."""
        return self._depth > 0

    def decompose(self, op: OpOverload, args: Args) -> Decomposition | None:
        """Return a function whose ops stand in the stream for this one, or None to run it whole."""
        return None

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)

    def scheme_of(self, op: OpOverload, args: Args) -> Scheme | None:
        return None

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view and not self._views:
            return op(*args, **kwargs)
        if self._locator and not self.is_decomposing:
            self.site = self._locator.site()
        name = name_of(op)
        op_id = OpId(self.site, name, self._seen.get((self.site, name), 0))
        self._seen[self.site, name] = op_id.occurrence + (not self.is_decomposing)
        if parts := self.decompose(op, args):
            self._depth += 1
            try:
                with self:
                    return parts(*args, **kwargs)
            finally:
                self._depth -= 1
        if not self._observers:
            return self.execute(op, op_id, args, kwargs)
        overwrites = written_arguments(op) and args and isinstance(args[0], Tensor)
        before = (args[0].clone(), *args[1:]) if overwrites else args
        scheme = self.scheme_of(op, args)
        result = self.execute(op, op_id, args, kwargs)
        event = OpEvent(op, op_id, before, kwargs, result, scheme, _dense((args, kwargs)), _dense(result), *op_id[:2])
        for observer in self._observers:
            observer(event)
        return event.result
