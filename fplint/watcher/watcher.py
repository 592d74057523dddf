"""Follow a run through its phases: loading, forward passes, backward passes and optimizer steps."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.optim import Optimizer

from fplint.domain.watching import Sample, WatchedRun
from fplint.ops import private
from fplint.ops.calls import function_name
from fplint.ops.containers import tensors_in
from fplint.ops.sites import calling_line
from fplint.watcher.boundaries import StepBoundaries, weights_of
from fplint.watcher.findings import Findings
from fplint.watcher.finiteness import Pass
from fplint.watcher.hooks import Around, Hooks
from fplint.watcher.inspection import Inspector
from fplint.watcher.models import Models
from fplint.watcher.observers.base import TorchCall
from fplint.watcher.observers.writes import Writes
from fplint.watcher.state import Changes
from fplint.watcher.steps import Steps
from fplint.watcher.tape import Tape, TapeResult

# Out of training these take a fused path, unless a function mode is on.
_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Watcher:
    """Handles the calls that `Hooks` intercepts. Each `_on_` method is a handler, as that module describes."""

    def __init__(
        self, on_finding: Callable[[WatchedRun], None], on_sample: Callable[[Sample], None], save_in: Path | None
    ) -> None:
        self.is_paused = False
        self.models, self._findings, self._on_sample = Models(), Findings(on_finding), on_sample
        self._steps, self._inspector, self._writes = (
            Steps(self.models, self._findings, save_in),
            Inspector(self.models),
            Writes(),
        )
        self._hooks = Hooks(self)
        self._tape: Tape | None = None
        self._layers: list[str] = []  # of the running modules
        self._boundaries, self._changes = StepBoundaries(), Changes()
        self._stepping: Optimizer | None = None
        self._scaled: Optimizer | None = None
        self._is_inspecting = self._has_trained = False
        self._has_no_modules = False  # so that a tape starts at the first call with a gradient

    def start(self) -> None:
        intercept = self._hooks.intercept
        intercept(nn.Module, "__call__", self._on_module)
        intercept(torch.autograd.Function, "apply", self._on_custom_function)
        intercept(Tensor, "backward", self._on_backward)
        intercept(torch.autograd, "backward", self._on_backward)
        intercept(torch.amp.GradScaler, "scale", self._on_scale)
        intercept(torch.amp.GradScaler, "step", self._on_scaled_step)
        intercept(Optimizer, "add_param_group", self._on_new_group)
        for owner in (nn.Module, Optimizer):
            intercept(owner, "zero_grad", self._ignore)
            intercept(owner, "load_state_dict", self._on_load)
        intercept(nn.Module, "state_dict", self._on_save)
        self._hooks.intercept_steps(self._before_step, self._after_step)
        self._hooks.call(self._ignore)

    def add(self, models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> None:
        """Note what was made before the watch began."""

        def handler() -> Around:
            for model in models:
                self.models.add(model)
            for optimizer in optimizers:
                self._boundaries.add(optimizer)
            yield

        self._hooks.call(handler)

    def finish(self) -> None:
        self.is_paused = False
        try:
            self._hooks.call(self._at_end)
        finally:
            self._hooks.close()

    @property
    def so_far(self) -> WatchedRun:
        run = self._findings.run
        return replace(run, steps=max(run.steps, self._steps.count), skipped=self._steps.scaling.skipped)

    @property
    def wants_torch_calls(self) -> bool:
        if self.is_paused or self._findings.run.failure or (self._stepping and not self.models.has_16_bit_weights):
            return False
        return (
            self._tape is not None
            or self._has_no_modules
            or (self._is_inspecting and self._inspector.has_room)
            or self._watches_writes
        )

    @property
    def _watches_writes(self) -> bool:
        is_between_steps = not (self._layers or self._boundaries.went_backward or self._stepping)
        is_wanted = self.models.has_16_bit_weights or not self._has_trained
        return self._writes.is_loading or (
            is_between_steps and is_wanted and not (self._tape and self._tape.has_gradients)
        )

    def on_fault(self, error: Exception) -> None:
        self._tape, self._steps.passes = None, []
        note = f"The watcher switched itself off at step {self._steps.count:,}, after a fault of its own: {error!r}"
        with suppress(Exception):
            self._findings.change(notes=(*self._findings.run.notes, note))

    def on_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Around:
        if private.inside_transform():
            yield
            return
        observers: list[Iterator[None]] = []
        call = None
        if (self._is_inspecting or self._watches_writes) and (name := function_name(function)) != "__get__":
            call = TorchCall(function, name, args, kwargs, self._layers[-1] if self._layers else None)
            if self._watches_writes:
                observers.append(self._writes.around(call))
            if self._is_inspecting and self._inspector.has_room and not self._writes.is_loading:
                observers.append(self._inspector.around(call, is_forward=self._tape is not None))
            for each in observers:
                next(each)
        result = yield
        if call:
            call.result = result
            for each in observers:
                next(each, None)
        if self._has_no_modules and self._tape is None and getattr(result, "grad_fn", None):
            self._tape = Tape(self._changes.start())
        if self._tape and not self._layers:
            self._tape.note(function, args, kwargs, result)
            if self._tape.is_full:
                self._tape = None

    def _ignore(self, *_: Any, **__: Any) -> Generator[None, Any, Any]:
        """Let a call run with the hooks paused, and return its result."""
        self.is_paused = True
        result = yield
        self.is_paused = False
        return result

    def _on_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Around:
        is_compiled = self._hooks.is_inside_compiled or (isinstance(module, GraphModule) and private.compile_is_used())
        if (
            self._findings.run.failure
            or self._writes.is_loading
            or self._stepping
            or is_compiled
            or private.inside_transform()
        ):
            yield from self._ignore()
        elif self._layers:
            path = self.models.path_of(module)
            yield from self._inside(self._layers[-1] if path is None else path, module, is_entered=True)
        else:
            yield from self._on_outermost(module, args, kwargs)

    def _inside(self, layer: str, module: nn.Module, *, is_entered: bool) -> Generator[None, Any, Any]:
        self._layers.append(layer)
        self.is_paused = not is_entered or (isinstance(module, _FAST_PATHS) and not module.training)
        result = yield
        self.is_paused = False
        self._layers.pop()
        return result

    def _on_outermost(self, module: nn.Module, args: Any, kwargs: Any) -> Around:
        self.models.add(module)
        if self._writes.is_unnamed:
            self._writes.name(self.models.names(), are_used=True)
        tape = self._tape_for(module)
        if not self._has_trained and torch.is_grad_enabled():
            self._has_trained = self._is_inspecting = True
        is_inspecting = self._is_inspecting and self._inspector.has_room
        entry, is_entered = tape.entry(module, args, kwargs), is_inspecting and not private.compile_is_used()
        learning = (
            self._changes.learn(module, tape.recording.start) if is_inspecting and entry.has_gradients else iter(())
        )
        next(learning, None)
        result = yield from self._inside(self.models.path_of(module) or "", module, is_entered=is_entered)
        next(learning, None)
        tape.gave(entry, result)
        tape.has_raised = result is None and isinstance(sys.exception(), ValueError | RuntimeError | AssertionError)
        if is_inspecting and not is_entered and entry.has_gradients:
            self._inspector.after_compiled(module, args, kwargs, result)

    def _tape_for(self, module: nn.Module) -> Tape:
        tape = self._tape
        if tape and tape.has_called(module) and (tape.tested or not tape.has_gradients or not module.training):
            if tape.tested and tape.is_training:  # the script tested a loss, and skipped its backward pass
                self._steps.add(Pass(tape.recording, tape.tested, calling_line(), went_backward=False))
            tape = None
        if tape is None:
            self._notice_missed_step()
        self._tape = tape or Tape(self._changes.start())
        return self._tape

    def _notice_missed_step(self) -> None:
        if self._boundaries.missed_a_step():
            self._steps.passes = []
            self._end_step()

    def _on_custom_function(self, cls: Any, /, *args: Any, **kwargs: Any) -> Around:
        tape = None if self._layers or private.is_compiled_function(cls) else self._tape
        entry = tape.entry(cls.apply, args, kwargs) if tape else None
        result = yield from self._ignore()
        if tape and entry:
            tape.gave(entry, result)

    def _on_scale(self, scaler: torch.amp.GradScaler, outputs: Any) -> Around:
        """Leave the scale off the tape, so that a replay shows what no scale would cure."""
        scaled = yield from self._ignore()
        if self._tape and isinstance(outputs, Tensor) and scaled is not None:
            self._tape.alias(scaled, outputs)

    def _on_backward(self, *args: Any, **kwargs: Any) -> Around:
        if self._stepping:  # a line search, whose trial steps may be NaN without harm
            yield from self._ignore()
            return
        self._notice_missed_step()
        if self._tape is None:
            self._has_no_modules = not self.models.all() and not private.compile_is_used()
        tape = None
        if not self._layers:  # a backward pass inside a model's `forward` does not end the tape
            tape, self._tape = self._tape, None
        if not self._findings.run.failure:
            for loss in tensors_in(args[0] if args else kwargs.get("tensors")):
                result = tape.result(loss) if tape else TapeResult(None, loss.detach())
                self._steps.add(Pass(tape.recording if tape else None, result, calling_line(), went_backward=True))
        yield from self._ignore()
        self._has_trained = True
        self._boundaries.after_backward()
        if self._boundaries.counts_backward:
            self._steps.check(self.models.weights() if self.models.all() else self._boundaries.weights())
            self._end_step()

    def _on_new_group(self, optimizer: Optimizer, *_: Any, **__: Any) -> Around:
        self._boundaries.add(optimizer)
        yield from self._ignore()

    def _on_scaled_step(self, scaler: torch.amp.GradScaler, optimizer: Any, *_: Any, **__: Any) -> Around:
        if not scaler.is_enabled():
            yield
            return
        weights = list(weights_of(optimizer))
        self._check(optimizer, scaler.scale(torch.ones((), device=weights[0].device)))
        self._scaled = optimizer
        yield
        self._scaled = None
        self._count(optimizer)

    def _before_step(self, optimizer: Optimizer) -> Around:
        if self._stepping is None and self._scaled is None:
            self._check(optimizer, None)
        self._stepping = self._stepping or optimizer
        self._inspector.updates.in_optimizer = True
        self._steps.updated(optimizer)
        yield

    def _after_step(self, optimizer: Optimizer) -> Around:
        if optimizer is self._stepping:
            self._stepping, self._inspector.updates.in_optimizer = None, False
            if self._scaled is None:
                self._count(optimizer)
        yield

    def _check(self, optimizer: Optimizer, scale: Tensor | None) -> None:
        self._tape = None
        self._boundaries.add(optimizer)
        if not self._boundaries.counts_backward:
            self._steps.check(weights_of(optimizer), scale)

    def _count(self, optimizer: Optimizer) -> None:
        if ended := self._boundaries.steps_ended_by(optimizer):
            self._steps.count += ended - 1
            self._end_step()

    def _end_step(self) -> None:
        step = self._steps.count
        self._steps.count += 1
        if self._findings.run.failure:
            return
        if self._writes.has_any:
            self._writes.name(self.models.names(), are_used=True)
            self._findings.warn(step, self._writes.settle(is_last=False))
        if self._is_inspecting:
            self.models.recheck()
            sample, found = self._inspector.end(step, self._steps.scaling.scale, is_steady=self._boundaries.is_steady)
            self._findings.add(sample)
            self._findings.warn(step, found)
            self._on_sample(sample)
        self._is_inspecting = self._steps.count >= self._inspector.next_step

    def _close_tape(self) -> None:
        """Take the losses that never went backward, as where a script sees a NaN and stops."""
        tape, self._tape = self._tape, None
        if tape and tape.has_raised and torch.is_grad_enabled() and tape.is_training:
            self._steps.check(())
            self._steps.raised(tape.recording)
        elif tape and tape.is_training:
            for result in [tape.tested] if tape.tested else tape.latest:
                self._steps.add(Pass(tape.recording, result, tape.recording.entries[-1].line, went_backward=False))

    def _on_load(self, owner: Any, *_: Any, **__: Any) -> Around:
        if self._writes.is_loading:
            yield
            return
        self._close_tape()
        self._steps.check(())  # while the weights are still those of the passes
        self._steps.loaded()
        self._writes.is_loading, self._writes.loads_optimizer = True, isinstance(owner, Optimizer)
        yield
        self._writes.is_loading = self._writes.loads_optimizer = self._boundaries.went_backward = False
        if isinstance(owner, nn.Module):
            self.models.add(owner)
            self._writes.name(self.models.names(), are_used=False)

    def _on_save(self, model: nn.Module, *_: Any, **__: Any) -> Around:
        if self._writes.is_unnamed:
            self.models.add(model)
            self._writes.name(self.models.names(), are_used=True)
        yield from self._ignore()

    def _at_end(self) -> Around:
        self._close_tape()
        self._steps.check(
            self._boundaries.weights() if self._boundaries.went_backward and self._steps.scaling.scale is None else ()
        )
        if not self._findings.run.failure:
            self._findings.warn(self._steps.count, self._writes.settle(is_last=True))
        yield
