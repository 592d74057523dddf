"""Run a side in FP64, and record its values."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fplint.compare.distance import has_floats
from fplint.compare.implementations.bridging import NarrowCall, Widen
from fplint.compare.implementations.constants import NO_UNCERTAINTY, Uncertainty, exact_scalar, literal_error
from fplint.compare.implementations.eager import EagerRun
from fplint.compare.implementations.graph import (
    FLOAT_INPUT,
    INTEGER_INPUT,
    KERNEL,
    QUANTISED,
    WEIGHT,
    CallLocator,
    FileLine,
    StorageState,
    Value,
    ValueGraph,
    is_constant,
)
from fplint.compare.implementations.operations import (
    Step,
    holds_quantised,
    is_kernel,
    operands_of,
    quantises,
    scalars_of,
    step_of,
)
from fplint.compare.implementations.patterns import as_fp64
from fplint.compare.implementations.runs import RunResult, SideRun, modes_off, ordinary_call
from fplint.compare.implementations.sides import layer_name
from fplint.compare.implementations.weights import StoredValues, is_integral, is_weight
from fplint.ops import attention
from fplint.ops.calls import function_name
from fplint.ops.containers import map_tensors, tensors_in
from fplint.ops.decompositions import SPLIT_DRAWS, Decomposition, decomposition_of
from fplint.ops.events import OpId
from fplint.ops.flags import default_dtype
from fplint.ops.private import OpOverload, tree_map_only
from fplint.ops.promotion import Promotion, promoted_call, widened
from fplint.ops.sites import Site
from fplint.ops.table import Args, is_dense, name_of, only_moves, written_tensors

_NOWHERE = Site("")
_NO_FP64 = {"_grouped_mm"}
_SINES = {"sin", "cos", "polar"}
_LEAVES_TORCH = {"numpy", "__array__", "data_ptr", "__dlpack__"}
_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.device.__get__}  # type: ignore[attr-defined]
_KEPT = 1 << 12  # elements: the FP64 copy of a larger weight is dropped after each use


class NotPromotable(Exception):
    """The code hands a tensor to something other than torch, which may not expect FP64."""


class _StopRun(BaseException):
    """Ends a run once it has made the values that are wanted."""


class Fp64Run(SideRun):
    """Runs a side in FP64. The `unpromoted` layers and the ops that have no FP64 form run in their own dtypes.

    `stored_values` says which stored tensors to round as the other side's are. With `perturbation_seed`, each one that
    the other side lacks is moved by as much as its rounding could have moved it.
    """

    casts_inputs = False  # or one side's would be rounded

    def __init__(
        self,
        eager: EagerRun,
        stored_values: StoredValues,
        unpromoted: Collection[str] = (),
        *,
        perturbation_seed: int | None = None,
    ) -> None:
        super().__init__(eager.setup)
        self.eager, self.stored_values, self.unpromoted = eager, stored_values, unpromoted
        self.graph = ValueGraph()
        self.ends: dict[str, int] = {}  # the value of each output and gradient
        self.steps: set[Step] = set()
        self.unshared: set[int] = set()  # the values of stored tensors that the other side lacks
        self.inexact: set[int] = set()  # the values that code without an FP64 form made
        self.literal_error = 0.0
        self.takes_fingerprints = True
        self._wanted: Collection[int] = ()
        self._captured: dict[int, Tensor] = {}
        self._perturbation = None if perturbation_seed is None else torch.Generator().manual_seed(perturbation_seed)
        self._mode: _Mode | None = None
        self._kept: dict[str, Tensor] = {}
        self._in_use: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def substitute(self, op: OpOverload, operands: list[tuple[Tensor, StorageState]]) -> dict[int, Tensor]:
        """Return other tensors for the op to use, by the `id` of those that it was given."""
        return {}

    def on_value(self, tensor: Tensor, value: Value) -> None:
        """A subclass may act on each new value."""

    def on_layer_end(self, layer: str, outputs: Any) -> None:
        """A subclass may act on what a layer returns."""

    def on_kernel_input(self, operands: list[Tensor]) -> None:
        """A subclass may check the operands of code that is about to run in its own dtypes."""

    def decomposition(self, op: OpOverload, args: Args) -> Decomposition | None:
        # Written out, attention shows the scores and weights that a hand-written one has.
        return decomposition_of(op, args) if op in attention.KERNELS or name_of(op) in _NO_FP64 else SPLIT_DRAWS.get(op)

    def quantised_layers(self) -> dict[str, str]:
        values = self.graph.values
        made = (values[index] for index in sorted(self.inexact) if index < len(values))
        reading = (v for v in values if any(values[p].stored and values[p].origin & QUANTISED for p in v.parents))
        layers = (layer_name(value.site.layer) for value in (*reading, *made) if value.origin & QUANTISED)
        return dict.fromkeys(layers, "it is quantised") if self.eager.is_quantised else {}

    def capture(self, wanted: Collection[int]) -> dict[int, Tensor]:
        """Run as far as these values of an earlier run, and return them."""
        self._wanted, self.takes_fingerprints = wanted, False
        with suppress(_StopRun):
            self.run()
        return self._captured

    def enter(self, function: Callable[[], RunResult]) -> RunResult:
        self._locator = CallLocator(self.side.model)
        self.wrap(self._layer)
        try:
            self.result = self._locator.run(function)
        finally:
            self._kept.clear()
        return self.result

    @contextmanager
    def active(self) -> Iterator[None]:
        self._default_dtype = torch.get_default_dtype()
        self._mode = _Mode(self, self._locator)
        with torch.compiler.set_stance("force_eager"), self._mode.active():
            yield

    def given(self, tensor: Tensor) -> Tensor:
        return self._input(tensor.detach().to(widened(tensor.dtype), copy=True))

    def _writable(self, leaf: Tensor) -> Tensor:
        return self._input(leaf.clone())

    def _input(self, tensor: Tensor) -> Tensor:
        if is_dense(tensor):
            origin = FLOAT_INPUT if has_floats(tensor) else INTEGER_INPUT
            self.record(tensor, Value("input", _NOWHERE, origin=origin))
        return tensor

    def leaf(self, stored: Tensor) -> Tensor:
        return self.stand_in(stored)

    def returned(self, name: str, tensor: Tensor) -> Tensor:
        if is_dense(tensor) and (storage := self.graph.storage(tensor)):
            self.ends[name] = self.graph.sources(tensor, storage)[0]
        return super().returned(name, tensor)

    def is_outside(self, tensor: Tensor) -> bool:
        """Whether the run should use an FP64 copy in place of this floating tensor."""
        if tensor.dtype != widened(tensor.dtype):
            return True
        is_new = has_floats(tensor) and is_dense(tensor) and not self.graph.storage(tensor)
        return is_new and self.key_of(tensor) in self.setup.stored

    def stand_in(self, tensor: Tensor) -> Tensor:
        with modes_off():
            if not is_dense(tensor):
                return widened(tensor)  # type: ignore[no-any-return]
            key = self.key_of(tensor)
            if key not in self.setup.stored:
                return self._copy(key, tensor)
            copy = self._in_use.get(key)
            if copy is None:
                copy = self._in_use[key] = self._copy(key, tensor).requires_grad_(tensor.requires_grad)
                if tensor.numel() <= _KEPT or self.setup.train or key in self.setup.overwritten:
                    self._kept[key] = copy
            return copy

    def _copy(self, key: str, tensor: Tensor) -> Tensor:
        stored_values = self.stored_values
        copy = stored_values.values(key, tensor.detach()).to(widened(tensor.dtype), copy=True)
        origin, uncertainty = WEIGHT | self._quantised(tensor), NO_UNCERTAINTY
        if (
            copy.numel()
            and (key in stored_values.unshared or key not in stored_values.stored)
            and key not in stored_values.changed
        ):
            origin = origin if is_weight(tensor) else origin & ~WEIGHT
            if not is_integral(tensor):
                uncertainty = Uncertainty.of_stored(tensor)
                self.unshared.add(len(self.graph.values))
                self._perturb(copy, uncertainty)
        self.record(copy, Value("stored", _NOWHERE, origin=origin, stored=key), uncertainty=uncertainty)
        return copy

    def _quantised(self, tensor: Tensor) -> int:
        return QUANTISED if self.eager.is_quantised and holds_quantised(tensor) else 0

    def _perturb(self, copy: Tensor, uncertainty: Uncertainty) -> None:
        if self._perturbation is not None:
            values = as_fp64(copy)
            signs = torch.randint(2, values.shape, generator=self._perturbation, device="cpu").to(values) * 2 - 1
            values += signs * (uncertainty.relative * values.abs() + uncertainty.absolute / 4)

    def storage_of(self, tensor: Tensor) -> StorageState:
        if not (storage := self.graph.storage(tensor)):  # stored integers, or a literal
            value = Value("stored", _NOWHERE, origin=self._quantised(tensor), stored=self.key_of(tensor))
            self.record(tensor, value)
        return storage or self.storage_of(tensor)

    def record(
        self, tensor: Tensor, value: Value, *, is_view: bool = False, uncertainty: Uncertainty = NO_UNCERTAINTY
    ) -> None:
        fingerprint = None
        if self.takes_fingerprints:
            fingerprint = self.graph.fingerprint(tensor, value.origin, value.parents if value.moves else ())
        value = replace(value, shape=tensor.shape, is_float=has_floats(tensor), fingerprint=fingerprint)
        self.graph.add(tensor, value, is_view=is_view, uncertainty=uncertainty)
        self.on_value(tensor, value)
        if (index := len(self.graph.values) - 1) in self._wanted:
            self._captured[index] = as_fp64(tensor).to("cpu", copy=True)
            if len(self._captured) == len(self._wanted):
                raise _StopRun

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any], run: Any) -> Any:
        name, site = op_id.name, op_id.site
        # These take only a shape from their operand.
        has_operands = not (name.endswith("_like") or name.startswith("new_"))
        operands = [(x, self.storage_of(x)) for x in operands_of(args, kwargs)] if has_operands else []
        if not op.is_view and (others := self.substitute(op, operands)):
            args, kwargs = tree_map_only(Tensor, lambda x: others.get(id(x), x), (args, kwargs))
            operands = [(x, self.storage_of(x)) for x in operands_of(args, kwargs)]
        origin, uncertainty, parents = 0, NO_UNCERTAINTY, tuple[int, ...]()
        for tensor, storage in operands:
            origin |= storage.origin
            parents += self.graph.sources(tensor, storage)
            uncertainty = (
                uncertainty if storage.uncertainty is NO_UNCERTAINTY else uncertainty.joined(storage.uncertainty)
            )
        tensors = [tensor for tensor, _ in operands]
        if not is_constant(origin):
            uncertainty = NO_UNCERTAINTY
        elif uncertainty is not NO_UNCERTAINTY and (name in _SINES or (name == "exp" and tensors[-1].is_complex())):
            uncertainty = uncertainty.through_sine(tensors[-1])
        self.steps.add(step_of(op, site, args))
        scalars = scalars_of(op, args)
        self.literal_error = max([self.literal_error, *(literal_error(x) for x in scalars if type(x) is float)])
        if is_kernel(op):
            self.on_kernel_input(tensors)
            result, origin = self._kernel(op, site, args, kwargs), origin | KERNEL
        else:
            result = run(op, op_id, [exact_scalar(arg) if type(arg) is float else arg for arg in args], kwargs)
        results = operands_of((result,), {})
        if "empty" in name:  # or it may hold values from the other side's run
            for tensor in results:
                tensor.zero_()
        if is_kernel(op):
            self.inexact.add(len(self.graph.values))
            results += filter(is_dense, written_tensors(op, args, kwargs))
        if self.eager.is_quantised and quantises(op, name, tensors, results):
            self.on_kernel_input(tensors)
            self.inexact.add(len(self.graph.values))
            origin |= QUANTISED
        lines = self._locator.lines(site) if self.takes_fingerprints else ()
        value = Value(name, site, lines, parents, origin=origin, moves=only_moves(op), scalars=scalars)
        for tensor in results:
            self.record(tensor, value, is_view=op.is_view or name == "_unsafe_view", uncertainty=uncertainty)
        return result

    def _kernel(self, op: OpOverload, site: Site, args: Args, kwargs: dict[str, Any]) -> Any:
        known = self.eager.kernels
        dtypes = iter(known.get((op, site)) or next(each for (other, _), each in known.items() if other is op))
        narrow = tree_map_only(Tensor, lambda x: x.to(next(dtypes)) if is_dense(x) else x, (args, kwargs))
        with default_dtype(self._default_dtype):
            result = op(*narrow[0], **narrow[1])
        for target, written in zip(written_tensors(op, args, kwargs), written_tensors(op, *narrow), strict=True):
            if is_dense(target):
                target.copy_(written)
        return tree_map_only(Tensor, widened, result)

    def _layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._mode is None:  # inside an unpromoted layer
            return forward(*args, **kwargs)
        result = (partial(self._call_unpromoted, name, forward) if name in self.unpromoted else forward)(
            *args, **kwargs
        )
        self.on_layer_end(name, result)
        return result

    def _call_unpromoted(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer in its own dtypes, and record the whole call as one value."""
        mode, self._mode = self._mode, None
        site = replace(self._locator.site(), layer=name)
        value = Value("forward", site, tuple(self.eager.lines[name])[:2] or _first_line(forward), origin=KERNEL)
        with ordinary_call(), default_dtype(self._default_dtype):
            given = [*tensors_in((args, kwargs))]
            self.on_kernel_input([*filter(is_dense, given)])
            dtypes = chain(self.eager.layer_dtypes[name], repeat(None))
            narrow = [x.detach().to(dtype=next(dtypes)).requires_grad_(x.requires_grad) for x in given]
            passed = [x.clone() for x in narrow]
            args, kwargs = _filled((args, kwargs), passed)
            result = forward(*args, **kwargs)
            weights = [x for key, x in self._held.items() if key.startswith(f"{name}.") and x.requires_grad]
            pairs = [*zip(narrow, given, strict=True), *((x, self.stand_in(x)) for x in weights)]
            on_gradients = partial(
                self._record_unpromoted, replace(value, op="backward", site=replace(site, backward=True))
            )
            call = NarrowCall([x for x, _ in pairs if x.requires_grad], [*tensors_in(result)], on_gradients)
            outputs = Widen.apply(call, *(wide for x, wide in pairs if x.requires_grad))  # type: ignore[no-untyped-call]
            written = [
                x.data.copy_(new) for x, old, new in zip(given, narrow, passed, strict=True) if not old.equal(new)
            ]
            self._record_unpromoted(value, given, [*outputs, *written])
        self._mode = mode
        return _filled(result, outputs)

    def _record_unpromoted(self, value: Value, operands: list[Tensor], results: list[Tensor]) -> None:
        parents = (index for x in filter(is_dense, operands) for index in self.graph.sources(x, self.storage_of(x)))
        value = replace(value, parents=tuple(parents))
        self.inexact.add(len(self.graph.values))
        for tensor in filter(is_dense, results):
            self.record(tensor.detach(), value)


def _filled(container: Any, tensors: Iterable[Tensor]) -> Any:
    """Return the container with these in place of its own tensors."""
    remaining = iter(tensors)
    return map_tensors(lambda _: next(remaining), container)


def _first_line(function: Any) -> tuple[FileLine, ...]:
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return ((code.co_filename, code.co_firstlineno),) if code else ()


class _Mode(Promotion):
    def __init__(self, trace: Fp64Run, locator: CallLocator) -> None:
        super().__init__((), locator, trace.eager.draws)
        self._trace = trace

    def _promoted(self, function: Any, args: Args, kwargs: dict[str, Any]) -> tuple[Args, dict[str, Any]]:
        name = function_name(function)
        if name in _LEAVES_TORCH and args[0].is_floating_point():
            raise NotPromotable(f"it calls {name}()")
        if function in _METADATA and args[0].numel() > _KEPT:  # spare a large weight its copy
            with modes_off():
                like = torch.empty((), dtype=widened(args[0].dtype), device=args[0].device).expand(args[0].shape)
            return (like, *args[1:]), kwargs
        if not ("softmax" in name or "rms_norm" in name) and self._is_wide((*args, *kwargs.values())):
            return args, kwargs
        return promoted_call(function, args, kwargs, self._widen, self._written_for)

    def _is_wide(self, value: Any) -> bool:
        """Whether there is plainly nothing to widen, as for most ops. A pytree walk would cost more than they do."""
        if isinstance(value, Tensor):
            return not self._trace.is_outside(value)
        if isinstance(value, list | tuple):
            return all(map(self._is_wide, value))
        return isinstance(value, int | float | None)

    def _widen(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return widened(value)
        return self._trace.stand_in(value) if self._trace.is_outside(value) else value

    def decompose(self, op: OpOverload, args: Args) -> Decomposition | None:
        return self._trace.decomposition(op, args)

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        if any(map(self._trace.is_outside, operands_of(args, kwargs))):
            args, kwargs = tree_map_only(Tensor, self._widen, (args, kwargs))
        return self._trace.execute(op, op_id, args, kwargs, super().execute)
