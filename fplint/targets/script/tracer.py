"""Trace a script's model calls and losses as they happen, and stop it when there are enough."""

import inspect
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fplint.ops.containers import tensors_in
from fplint.ops.patches import Patches
from fplint.ops.sites import code_owner
from fplint.ops.wrappers import unwrap
from fplint.profiler.subject import Batch
from fplint.targets.request import Request
from fplint.targets.script.calls import BATCHES, CalledModel, ModelCall, snapshot, variable_names
from fplint.targets.script.constructors import after_init
from fplint.targets.script.losses import LossTape, OtherModel
from fplint.targets.script.optimizers import Optimizers
from fplint.targets.script.precision import Precision
from fplint.targets.script.shortcuts import Shortcuts
from fplint.targets.script.stopping import Stopper

# The script is stopped at any of these, whatever is still missing.
_MOST_BACKWARDS = 40
_MOST_CALLS = {False: 500, True: 5000}  # by --train, which may have to wait out an evaluation before training starts
_MOST_MODELS = 12
_MOST_SECONDS = 180
_BACKWARD = (Tensor.backward, torch.autograd.backward)


@dataclass
class _Method:
    """Tracks a running method such as `training_step`. It is the model's call if it only calls the model's parts."""

    owner: nn.Module
    is_call: bool = True
    precision: Precision | None = None  # at the first part that it called


class ScriptTracer(TorchFunctionMode):
    def __init__(self, request: Request, patches: Patches, *, trains: bool) -> None:
        super().__init__()
        self.optimizers = Optimizers(patches)
        self.scales_loss = self.failed_in_model = False
        self.scaler_failure: str | None = None
        self._request, self._patches = request, patches
        self._waits_for_training = trains or request.train
        self._stopper = Stopper()
        self._called: dict[int, CalledModel] = {}
        self._shortcuts: dict[int, Shortcuts] = {}
        self._wrapped: set[type] = set()
        self._thread = (os.getpid(), threading.get_ident())
        self._is_paused = False
        self._current: tuple[nn.Module, ModelCall] | None = None
        self._method: _Method | None = None
        self._trains_itself: set[int] = set()  # models with a method that calls `backward`
        self._backwards = 0
        self._deadline = float("inf")
        self._install()

    def run(self, script: Callable[[], object]) -> None:
        try:
            with self:
                self._stopper.run(script)
        finally:
            self._is_paused = True  # Bound methods that the script has kept still lead here.
            self._record_non_finite_losses()

    def _record_non_finite_losses(self) -> None:
        """Record a loss that is not finite, even if the script noticed it and stopped before `backward`."""
        for called in self._called.values():
            for call, tape in called.open_tapes:
                if (loss := tape.non_finite_loss()) is not None:
                    call.batch = replace(call.batch, targets=tape.targets(loss) or ())
                    call.reached_backward = True

    def models(self) -> list[CalledModel]:
        """Return the models that were called and are not part of another that was."""
        seen = [called for called in self._called.values() if called.calls]
        inner = {id(part) for outer in seen for part in outer.model.modules() if part is not outer.model}
        return [called for called in seen if id(called.model) not in inner]

    def _install(self) -> None:
        scale = torch.amp.GradScaler.scale

        def scale_unrecorded(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
            self.scales_loss |= scaler.is_enabled()
            with self._paused():
                scaled = scale(scaler, outputs)
            if isinstance(outputs, Tensor):
                for tape in self._tapes():
                    tape.alias(scaled, outputs)
            return scaled

        after_init(self._patches, nn.Module, lambda module: self._wrap_methods(type(module)))
        self._patches.set(torch.amp.GradScaler, "scale", scale_unrecorded)
        self._wrap(nn.Module, "__call__", self._on_forward)

    def _wrap_methods(self, kind: type) -> None:
        """Trace methods too: scripts also call `model.forward(x)` and `model.encode(x)`, which no hook sees."""
        for cls in set(kind.__mro__) - self._wrapped - {nn.Module}:
            self._wrapped.add(cls)
            for name, value in list(vars(cls).items()):
                if not inspect.isfunction(value) or name.startswith("_") or inspect.isgeneratorfunction(value):
                    continue
                if name == "forward":
                    self._wrap(cls, name, self._on_forward)
                elif (
                    name.endswith("_step")
                    or code_owner(getattr(inspect.unwrap(value), "__code__", value.__code__).co_filename) == "user"
                ):
                    self._wrap(cls, name, partial(self._on_method, name))

    def _wrap(self, cls: type, name: str, handle: Callable[[nn.Module, Callable[..., Any], Batch], Any]) -> None:
        function = getattr(cls, name)

        @wraps(function)
        def traced(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._current and self._current[0] is module and name == "forward":
                # Accelerate turns autocast on between `__call__` and `forward`.
                self._current[1].precision = Precision.now(module)
            if self._is_paused or self._thread != (os.getpid(), threading.get_ident()) or not _is_model(module):
                return function(module, *args, **kwargs)
            return handle(module, partial(function, module), Batch(args, kwargs))

        self._patches.set(cls, name, traced)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _on_forward(self, model: nn.Module, run: Callable[..., Any], batch: Batch) -> Any:
        self._stopper.again_if_stopped()
        method = self._method if self._method and self._method.is_call else None
        if method and model is method.owner:
            method.is_call = False
        elif method and any(model is part for part in method.owner.modules()):
            method.precision = method.precision or Precision.now(method.owner)
            return self._recorded(OtherModel(model), batch, lambda: self._answer(model, run, batch, method.owner))
        with self._paused():
            call = self._new_call(model, "forward", batch)
            called = self._record_call(model, call)
        self._current = (model, call)
        try:
            output = self._recorded(OtherModel(model), batch, lambda: self._answer(model, run, batch, model))
        except Exception:
            self.failed_in_model = True
            raise
        finally:
            self._current = None
        self._after(called, call, output)
        return output

    def _on_method(self, name: str, owner: nn.Module, run: Callable[..., Any], batch: Batch) -> Any:
        if (self._method and self._method.is_call) or not batch.tensors():
            return run(*batch.args, **batch.kwargs)
        with self._paused():
            call = self._new_call(owner, name, batch)
        outer, method = self._method, _Method(owner, is_call=id(owner) not in self._trains_itself)
        self._method = method
        try:
            output = run(*batch.args, **batch.kwargs)
        finally:
            self._method = outer
        if method.is_call and method.precision and tensors_in(output):
            call.precision = method.precision
            call.with_gradients = any(tensor.requires_grad for tensor in tensors_in(output))
            self._after(self._record_call(owner, call), call, output)
        return output

    def _new_call(self, model: nn.Module, method: str, batch: Batch) -> ModelCall:
        with_gradients = torch.is_grad_enabled() and any(weight.requires_grad for weight in model.parameters())
        follows_a_model = any(not tensor.is_leaf for tensor in batch.tensors())
        kept = snapshot(batch.args, dict(batch.kwargs))
        return ModelCall(method, kept, Precision.now(model), with_gradients, follows_a_model)

    def _record_call(self, model: nn.Module, call: ModelCall) -> CalledModel:
        if id(model) not in self._called:
            self._called[id(model)] = CalledModel(model, variable_names(model), self._request.max_batches or BATCHES)
        self._deadline = min(self._deadline, time.monotonic() + _MOST_SECONDS)
        self._called[id(model)].add(call)
        self._stop_if_done()
        return self._called[id(model)]

    def _answer(self, model: nn.Module, run: Callable[..., Any], batch: Batch, owner: nn.Module) -> Any:
        is_alone = all(called.model is owner for called in self.models())
        may_repeat = model is owner and is_alone and self.is_optimised(owner)
        return self._shortcuts.setdefault(id(model), Shortcuts(model)).answer(run, batch, may_repeat=may_repeat)

    def _after(self, called: CalledModel, call: ModelCall, output: Any) -> None:
        with self._paused():
            called.keep_state()
            if self._request.train and call.with_gradients and any(call is kept for kept in called.calls):
                tape = LossTape(called.model, called.with_kept_losses(output), call.precision.autocast)
                called.open_tapes.append((call, tape))

    def _tapes(self) -> list[LossTape]:
        return [tape for called in self._called.values() for _, tape in called.open_tapes]

    def _recorded(self, function: Any, batch: Batch, run: Callable[[], Any]) -> Any:
        """Run a call, and add it to each open tape whose output it uses."""
        with self._paused():
            steps = [(tape, tape.before(function, batch.args, dict(batch.kwargs))) for tape in self._tapes()]
            result = run()
            for tape, step in steps:
                if step:
                    tape.after(step, batch.args, result)
        return result

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD and not self._is_paused:
            with self._paused():
                self._on_backward(tensors_in((args, kwargs))[0])
                return func(*args, **kwargs)
        if self._is_paused or not self._request.train:
            return func(*args, **kwargs)
        return self._recorded(func, Batch(args, kwargs), lambda: func(*args, **kwargs))

    def _on_backward(self, loss: Tensor) -> None:
        self._stopper.again_if_stopped()
        self._backwards += 1
        if self._method:
            self._method.is_call = False
            self._trains_itself.add(id(self._method.owner))
        for called in self._called.values():
            for call, tape in [pair for pair in called.open_tapes if pair[1].reaches(loss)]:
                called.open_tapes.remove((call, tape))
                call.batch = replace(call.batch, targets=tape.targets(loss) or ())
                call.reached_backward = True
                called.accumulates |= any(w.grad is not None and w.grad.any() for w in called.model.parameters())
        self._stop_if_done()

    def is_optimised(self, model: nn.Module) -> bool:
        own = set(map(id, model.parameters()))
        return any(own & trained for trained in self.optimizers.matrices())

    def _stop_if_done(self) -> None:
        calls = max((called.count for called in self._called.values()), default=0)
        more = self._request.max_batches or 0
        is_overdue = self._backwards > _MOST_BACKWARDS + more or calls > _MOST_CALLS[self._request.train] + more
        is_overdue |= len(self.models()) > _MOST_MODELS and not self._request.model
        if is_overdue or time.monotonic() > self._deadline or self._has_enough():
            self._stopper.stop()

    def _has_enough(self) -> bool:
        wanted, models = self._request.model, self.models()
        used = {id(weight) for called in models for weight in called.model.parameters()}
        if wanted:
            models = [called for called in models if called.has_name(wanted)]
        elif any(trained and not trained & used for trained in self.optimizers.matrices()):
            return False
        if self._waits_for_training and not any(c.with_gradients for seen in self.models() for c in seen.calls):
            return False
        return bool(models) and all(map(self._has_enough_of, models))

    def _has_enough_of(self, called: CalledModel) -> bool:
        chosen = called.chosen()
        is_trained = self._waits_for_training and self.is_optimised(called.model)
        if not chosen[0].with_gradients:
            return called.count >= called.wanted and not is_trained
        return len(chosen) >= called.wanted and (chosen[0].reached_backward or not self._request.train)


def _is_model(module: Any) -> bool:
    """Return whether a module is a model: not a loss, a transform, or a wrapper that calls the model inside."""
    if not isinstance(module, nn.Module) or not hasattr(module, "training") or unwrap(module) is not module:
        return False
    return any(
        nn.parameter.is_lazy(weight) or weight.dim() > 1
        for part in module.modules()
        if part is not module or not isinstance(part, nn.Embedding)
        for weight in part.parameters(recurse=False)
    )
