"""Call the function under test: as it is, op by op, and in FP64."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fplint.compare.results import named_values
from fplint.ops.containers import map_tensors
from fplint.ops.decompositions import no_fast_path
from fplint.ops.promotion import Promotion
from fplint.ops.sites import Locator
from fplint.ops.state import restored, seeded
from fplint.ops.table import is_dense
from fplint.profiler.capture.graph import Trace
from fplint.profiler.capture.recorder import capture_results


@dataclass(frozen=True)
class Returned:
    results: dict[str, Tensor]  # the floating ones
    type_name: str
    random_states: list[Tensor]  # after the call


@dataclass(frozen=True)
class CallUnderTest:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with seeded(None), restored(self.fn if isinstance(self.fn, torch.nn.Module) else None):
            yield

    def run(self, context: AbstractContextManager[Any] | None = None) -> Returned:
        """Call the function in its own dtypes. A dispatch mode turns off torch.compile, so by default there is none."""
        with self._isolated():
            args, kwargs = map_tensors(cache(_copy), (self.args, self.kwargs))
            # The fast path of torch's transformer layers zeroes padded positions, which its reference cannot.
            with no_fast_path(), context or nullcontext():
                returned = self.fn(*args, **kwargs)
            # A later call may write into the same memory, as with a captured parameter's `grad`.
            results = {name: x.clone() for name, x in _tensors(returned).items() if x.is_floating_point()}
            on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
            return Returned(results, type(returned).__name__, [torch.get_rng_state(), *on_gpus])

    def record(self, name: str) -> Trace:
        """Call the function op by op, and record each op's result. The trace's one output is the named result."""
        with self._isolated(), op_by_op(nullcontext()):
            args, kwargs = map_tensors(cache(_copy), (self.args, self.kwargs))
            return capture_results(Locator(callers=True), (), lambda: _tensors(self.fn(*args, **kwargs))[name])

    def run_in_fp64(self, mode: Promotion) -> dict[str, Tensor]:
        with self._isolated():
            args, kwargs = map_tensors(mode.stand_in, (self.args, self.kwargs))
            with op_by_op(mode.active()):
                returned = self.fn(*args, **kwargs)
        return _tensors(returned)


@contextmanager
def op_by_op(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Enter a mode with all compiled code, at any depth, run as it was written. What was compiled is kept."""
    with torch.compiler.set_stance("force_eager"), mode:
        yield


def _copy(x: Tensor) -> Tensor:
    """Return a copy with the same strides, since a compiled kernel may be wrong for those alone."""
    plain = x.detach()
    if type(plain) is Tensor and is_dense(plain) and not (plain.is_contiguous() or plain.is_conj() or plain.is_neg()):
        copy = plain.new_empty(0).set_(plain.untyped_storage().clone(), plain.storage_offset(), x.shape, x.stride())
    else:
        copy = plain.clone()
    return copy.requires_grad_(x.requires_grad)


def _tensors(tree: Any) -> dict[str, Tensor]:
    found = named_values(tree)
    return {name: torch.view_as_real(x) if x.is_complex() else x for name, x in found if isinstance(x, Tensor)}
