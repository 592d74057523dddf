"""Run a recorded pass again: as it ran, to find its first fault, and with some lines in a wider dtype."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from fplint.ops.decompositions import SPLIT_DRAWS, Decomposition
from fplint.ops.events import OpId, OpStream
from fplint.ops.private import OpOverload, dispatch_modes_off, tree_leaves
from fplint.ops.promotion import promoted_call, widened
from fplint.ops.sites import Locator
from fplint.ops.table import Args, is_draw, written_tensors
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.capture.recorder import Recorder, recorded
from fplint.profiler.hazards.faults import Fault, Faults, not_finite
from fplint.profiler.measure.region import Region, Shadows
from fplint.watcher.isolation import isolated
from fplint.watcher.tape import Recording, Slot


@dataclass(frozen=True)
class Replayed:
    trace: Trace
    fault: Fault | None
    with_exact: Callable[[Sequence[Any]], Fault | None]  # describes the fault again, given its operands in FP64


@dataclass(frozen=True)
class Replayer:
    recording: Recording
    wanted: Slot
    models: Sequence[nn.Module]
    backward: bool

    def traced(self) -> Replayed:
        with self._ready() as (locator, run):
            recorder = _FaultRecorder(locator, [weight for model in self.models for weight in model.parameters()])

            def until_it_raises() -> list[Tensor]:
                try:
                    return run()
                except (ValueError, RuntimeError, AssertionError):
                    if recorder.last_nan is None or self.recording.gives(self.wanted):
                        raise
                    return [recorder.last_nan]

            trace = recorded(recorder, until_it_raises)
        outputs = [node for node in trace.outputs.values() if recorder.faults.is_broken(node)]
        fault = recorder.faults.first(outputs)
        seen = recorder.seen.get(fault.node) if fault else None
        return Replayed(
            trace, fault, lambda exact: Faults().note(fault.node, *seen, exact) if fault and seen else fault
        )

    def with_wide(self, region: Region, trace: Trace) -> list[Tensor]:
        """Return the result, and the gradients if the pass goes backward, with the region computed wide."""
        shadows = Shadows(region, {})
        try:
            with self._ready() as (locator, run), _Widened(locator, shadows):
                found = locator.run(run)
            return [shadows.wide(found[0].detach()), *found[1:]]
        finally:
            trace.restore()

    @contextmanager
    def _ready(self) -> Iterator[tuple[Locator, Callable[[], list[Tensor]]]]:
        with isolated(self.models):
            locator, values = Locator(), self.recording.stand_ins()
            for model in self.models:
                locator.follow(model)
            # A weight that the script names must be the one that its model uses.
            twins = {(each.data_ptr(), each.shape): each for model in self.models for each in model.parameters()}
            for slot, given in self.recording.given.items():
                if isinstance(given, nn.Parameter):
                    values[slot] = twins.get((given.data_ptr(), given.shape), values[slot])
            leaves = [*(weight for model in self.models for weight in model.parameters()), *values.values()]
            weights = [each for each in dict.fromkeys(leaves) if each.requires_grad]

            def run() -> list[Tensor]:
                if not self.backward:
                    return [self.recording.run(self.wanted, values)]
                loss = self.recording.run(self.wanted, values)
                gradients = torch.autograd.grad(loss, weights, torch.ones_like(loss), allow_unused=True)
                return [loss, *(each for each in gradients if each is not None)]

            yield locator, run


class _Widened(OpStream):
    def __init__(self, locator: Locator, shadows: Shadows) -> None:
        super().__init__(locator=locator)
        self._shadows = shadows

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        return self._shadows.run(op, op_id.site, args, kwargs, lambda given, named: op(*given, **named))


class _FaultRecorder(Recorder):
    """Looks at each result as it is made and keeps none, so that it needs little more memory than the step did."""

    def __init__(self, locator: Locator, weights: Sequence[Tensor]) -> None:
        super().__init__(locator, weights, every_float=True)
        self.faults = Faults()
        self.last_nan: Tensor | None = None
        self.seen: dict[fx.Node, tuple[Tensor, Tensor, Any, Args]] = {}  # what `Faults.note` got for the first faults
        self._running: tuple[OpOverload, Args, dict[str, Any]] | None = None

    def decompose(self, op: OpOverload, args: Args) -> Decomposition | None:
        return SPLIT_DRAWS.get(op)

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        written = written_tensors(op, args, kwargs)
        self._running = op, [each.clone() if any(each is one for one in written) else each for each in args], kwargs
        return super().execute(op, op_id, args, kwargs)

    def _constant(self, tensor: Tensor) -> fx.Node:
        node = super()._constant(tensor)
        with dispatch_modes_off(), torch.no_grad():
            self.faults.note(node, not_finite(tensor), tensor, tensor, ())
        return node

    def _node(self, target: Any, op_id: OpId, inputs: Any, result: Tensor | None) -> fx.Node:
        node = super()._node(target, op_id, inputs, result)
        is_inherited = any(map(self.faults.is_broken, node.all_input_nodes))
        if is_inherited or not info(node).moves or info(node).name in ("_to_copy", "copy", "getitem"):
            with dispatch_modes_off(), torch.no_grad():
                self._note(node, result, is_late=is_inherited and bool(self.seen))
        return node

    def _note(self, node: fx.Node, result: Tensor | None, *, is_late: bool) -> None:
        marks, args = not_finite(result), self._running[1] if self._running else ()
        wide = result if marks is None or result is None or is_late else self._wide(node, result)
        if marks is not None and result is not None and not info(node).moves and not result.real.isneginf().any():
            self.last_nan = result
        fault = self.faults.note(node, marks, result, wide, args if node.target is self._op else ())
        if fault and marks is not None and result is not None and not fault.may_be_mask and len(self.seen) < 4:
            self.seen[node] = marks, result.clone(), wide, args

    @property
    def _op(self) -> OpOverload | None:
        return self._running[0] if self._running else None

    def _wide(self, node: fx.Node, result: Tensor) -> Tensor:
        """Return what the running op gives in FP64, from the same operands."""
        is_part = info(node).name == "getitem"
        if not self._running or is_draw(self._running[0]) or not (is_part or node.target is self._op):
            return result
        op, args, kwargs = self._running

        def copied(value: Any) -> Any:  # the op may write into it
            return widened(value.clone() if isinstance(value, Tensor) else value)

        args, kwargs = promoted_call(op, args, kwargs, copied, torch.float32)
        try:
            found = tree_leaves(op(*args, **kwargs))
            wide = found[node.args[1]] if is_part else next(each for each in found if each is not None)  # type: ignore[index]
        except (RuntimeError, IndexError):  # it has no FP64 kernel
            return result
        return wide if isinstance(wide, Tensor) and wide.shape == result.shape else result
