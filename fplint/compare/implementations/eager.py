"""Run a side op by op in its own dtypes, to learn what it reads and which parts cannot run in FP64."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from fplint.compare.implementations.operations import Step, holds_quantised, is_kernel, operands_of, quantises, step_of
from fplint.compare.implementations.runs import RunResult, Setup, SideRun, Stored, ordinary_call
from fplint.compare.implementations.sides import layer_name
from fplint.domain.errors import FplintError
from fplint.domain.formats import FP64, TF32, Format
from fplint.numerics.rounding import format_of
from fplint.ops.containers import tensors_in
from fplint.ops.decompositions import SPLIT_DRAWS, Decomposition
from fplint.ops.events import OpId, OpStream
from fplint.ops.flags import default_dtype
from fplint.ops.private import OpOverload, is_compile_wrapper, tree_map, written_arguments
from fplint.ops.promotion import is_plain_draw
from fplint.ops.sites import Locator, Site
from fplint.ops.table import Args, is_dense, only_moves, written_tensors

UNFOLLOWED = "it cannot be followed op by op"


class EagerRun(SideRun):
    """Makes a side's first run, uncompiled, and keeps what the later runs need to know."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.draws: list[Tensor] = []
        self.format: Format = FP64  # the coarsest that it computes in
        self.is_quantised = False
        self.is_opaque = False  # it raises whenever its ops are observed, so only its results are known
        self.lines: dict[str, dict[tuple[str, int], None]] = defaultdict(dict)  # those that compute, in each layer
        self.kernels: dict[tuple[OpOverload, Site], list[torch.dtype]] = {}  # custom ops, and the dtypes they get
        self.layer_dtypes: dict[str, list[torch.dtype]] = {}  # of each layer's inputs
        self.steps: dict[Step, Site] = {}
        self.table_sizes: set[int] = set()  # of the tables that integers look up
        self._made: WeakSet[Any] = WeakSet()  # the storages that this run created
        self._views: dict[int, tuple[Tensor, str]] = {}  # of stored tensors, with their keys
        self._compiled_frame: FrameType | None = None
        self._compiled: list[list[str]] = []  # for each call of compiled code, the path of the layer that holds it all

    @property
    def compiled(self) -> list[str]:
        """The layers in which compiled code starts."""
        return list(dict.fromkeys(".".join(path) for path in self._compiled))

    def enter(self, function: Callable[[], RunResult]) -> RunResult:
        self._locator = Locator(self.side.model)
        self.wrap(self._layer)
        self.result = self._locator.run(function)
        self._compiled_frame = None
        return self.result

    def _layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.layer_dtypes.setdefault(name, [x.dtype for x in tensors_in((args, kwargs))])
        if name not in self.setup.unfollowed:
            return forward(*args, **kwargs)
        with ordinary_call():
            self._note_stored([x for key, x in self._held.items() if key.startswith(f"{name}.") and is_dense(x)], [])
            result = forward(*args, **kwargs)
            for tensor in tensors_in(result):
                self._own(tensor)
        return result

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.compiler.set_stance("force_eager"), _Stream(self._execute, self._locator):
            yield

    def given(self, tensor: Tensor) -> Tensor:
        return self._own(super().given(tensor))

    def _writable(self, leaf: Tensor) -> Tensor:
        return self._own(leaf.clone())

    def _own(self, tensor: Tensor) -> Tensor:
        if is_dense(tensor):
            self._made.add(tensor.untyped_storage())
        return tensor

    def _execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        operands = operands_of(args, kwargs)
        if op_id.name != "lift_fresh":  # torch.tensor
            self._note_stored(operands, written_tensors(op, args, kwargs) if written_arguments(op) else [])
        result = self._drawn(op, args, kwargs) if is_plain_draw(op) else op(*args, **kwargs)
        results = operands_of((result,), {})
        if op.is_view and op_id.name != "lift_fresh":
            self._note_view(operands, results)
            return result
        for tensor in results:
            if not written_arguments(op):
                self._own(tensor)
            if tensor.is_floating_point() and tensor.itemsize > 1:
                fmt = TF32 if tensor.is_cuda and tensor.dtype == torch.float32 else format_of(tensor.dtype)
                self.format = max(self.format, fmt, key=lambda each: each.roundoff)
        self._note_op(op, op_id, args, operands, results)
        return result

    def _note_view(self, operands: list[Tensor], results: list[Tensor]) -> None:
        for view in results:
            if operands and operands[0].untyped_storage() not in self._made:
                self._views.setdefault(id(view), (view, self._stored_key(operands[0])))

    def _stored_key(self, tensor: Tensor) -> str:
        return self._views[id(tensor)][1] if id(tensor) in self._views else self.key_of(tensor)

    def _note_stored(self, operands: list[Tensor], written: list[Tensor]) -> None:
        stored = self.setup.stored
        for tensor in operands:
            if tensor.untyped_storage() in self._made:
                continue
            key = self._stored_key(tensor)
            if key not in stored:
                name = key if key in self._held else f"a tensor of shape {tuple(tensor.shape)}"
                stored[key] = Stored(self._held.get(key, tensor), name)
                self.is_quantised |= holds_quantised(tensor)
            if key not in self.setup.overwritten and any(tensor is each for each in written):
                self.setup.overwritten[key] = stored[key].tensor.detach().clone()

    def _note_op(self, op: OpOverload, op_id: OpId, args: Args, operands: list[Tensor], results: list[Tensor]) -> None:
        site = op_id.site
        if is_kernel(op):
            self.kernels.setdefault((op, site), [tensor.dtype for tensor in operands])
        elif not only_moves(op) and not site.backward:
            self.steps.setdefault(step_of(op, site, args), site)
            if site.file and site.line:
                self.lines[layer_name(site.layer)][site.file, site.line] = None
        self.is_quantised |= quantises(op, op_id.name, operands, results)
        if op_id.name in ("embedding", "index", "index_select") and operands and operands[0].dim() == 2:
            self.table_sizes.add(len(operands[0]))
        self._note_compiled(site)

    def _note_compiled(self, site: Site) -> None:
        before, self._compiled_frame = self._compiled_frame, _compiled_frame()
        if self._compiled_frame:
            path = layer_name(site.layer).split(".")
            if self._compiled_frame is before:
                pairs = zip(self._compiled.pop(), path, strict=False)
                path = [name for name, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            self._compiled.append(path)

    def _drawn(self, op: OpOverload, args: Args, kwargs: dict[str, Any]) -> Any:
        """Draw on the CPU, in FP32 and in row order, since torch draws other numbers for another device or dtype."""
        plain_args, plain_kwargs = tree_map(_plain, (args, kwargs))
        with default_dtype(torch.float32):
            drawn = op(*plain_args, **plain_kwargs)
        self.draws.append(drawn.clone())
        with torch.random.fork_rng(devices=[]):
            return op(*args, **{**kwargs, **({"generator": None} if "generator" in kwargs else {})}).copy_(drawn)


def first_run(setup: Setup) -> EagerRun:
    """Run the side on the inputs as they are or, if it raises, on its own device and in its own dtype."""
    failures = []
    for attempt in _attempts(setup):
        eager = EagerRun(attempt)
        try:
            eager.run()
        except FplintError as error:
            if error.__cause__ is None:  # fplint raised it, and not the side
                raise
            failures.append((eager, error))
        else:
            return eager
    for eager, _ in failures:  # some code runs only when no mode observes it
        with suppress(FplintError):
            eager.result = SideRun(eager.setup).run()
            return _followed_in_part(eager)
    raise failures[-1][1]


def _attempts(setup: Setup) -> Iterator[Setup]:
    yield setup
    weights = [x for x in setup.side.tensors().values() if x.is_floating_point() and x.itemsize > 1]
    if not weights:
        return
    weight, inputs = max(weights, key=torch.numel), tensors_in(setup.side.inputs)
    if any(x.device != weight.device for x in inputs):
        yield replace(setup, device=weight.device, stored={}, overwritten={})
    if any(x.is_floating_point() and x.dtype != weight.dtype for x in inputs):
        yield replace(setup, device=weight.device, dtype=weight.dtype, stored={}, overwritten={})


def _followed_in_part(failed: EagerRun) -> EagerRun:
    """Run the side again, without observing the layers that raised."""
    eager = failed
    while eager.failed_in and eager.failed_in not in eager.setup.unfollowed:
        layers = dict.fromkeys([*eager.setup.unfollowed, *eager.side.layers_like(eager.failed_in)], UNFOLLOWED)
        eager = EagerRun(replace(eager.setup, unfollowed=layers, stored={}, overwritten={}))
        with suppress(FplintError):
            eager.run()
            return eager
    failed.is_opaque = True
    return failed


class _Stream(OpStream):
    def __init__(self, execute: Callable[..., Any], locator: Locator) -> None:
        super().__init__((), locator, views=True)
        self._execute = execute

    def decompose(self, op: OpOverload, args: Args) -> Decomposition | None:
        return SPLIT_DRAWS.get(op)

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        return self._execute(op, op_id, args, kwargs)


def _plain(value: Any) -> Any:
    """Return a random op's argument as it would be for a contiguous FP32 tensor on the CPU."""
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        return value.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, torch.Generator):  # its state would carry over from one run to the next
        return None
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return torch.float32 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _compiled_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not EagerRun.enter.__code__ and not is_compile_wrapper(frame.f_code):
        frame = frame.f_back
    return frame if frame and is_compile_wrapper(frame.f_code) else None
