"""Intercept a run's calls without changing what they compute.

Only Python-level calls are intercepted. A dispatch mode would send some ops down other kernels, and torch.compile back
to eager mode.

A handler is a generator. It is given the call's arguments, and yields once to let the call run. The yield gives it the
result, or None if the call raised.
"""

import os
from collections.abc import Callable, Generator
from functools import wraps
from threading import get_ident
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from fplint.ops import private
from fplint.ops.patches import Patches, nothing

Around = Generator[None, Any, None]
Handler = Callable[..., Around]


class Listener(Protocol):
    is_paused: bool  # inside a call whose own calls do not matter

    @property
    def wants_torch_calls(self) -> bool: ...

    def on_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Around: ...

    def on_fault(self, error: Exception) -> None: ...


class Hooks(TorchFunctionMode):
    """Patches torch's methods, and is on the stack of function modes only while the listener wants every torch call."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener, self._patches = listener, Patches()
        self._thread: int | None = get_ident()  # None once the hooks are off for good
        self._is_busy = self._is_pushed = self.is_inside_compiled = False
        os.register_at_fork(after_in_child=self._leave)

    def intercept(self, owner: Any, name: str, handler: Handler) -> None:
        """Pass each call of this function or method to the handler."""
        own = vars(owner)[name]
        patched = self.intercepted(own.__func__ if isinstance(own, classmethod) else own, handler)
        self._patches.set(owner, name, classmethod(patched) if isinstance(own, classmethod) else patched)

    def intercepted(self, function: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
        @wraps(function)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if (
                torch.compiler.is_compiling()
                or self._listener.is_paused
                or self._is_busy
                or get_ident() != self._thread
            ):
                return function(*args, **kwargs)
            is_compiled = self.is_inside_compiled = private.compile_callback() is not None
            around, result = self._start(handler, args, kwargs), None
            try:
                result = function(*args, **kwargs)
                return result
            finally:
                self.is_inside_compiled = is_compiled
                self._resume(around, result)

        private.never_compile(patched.__code__, callees=False)  # type: ignore[attr-defined]
        return patched

    def intercept_steps(self, before: Handler, after: Handler) -> None:
        """Pass each optimizer to `before` as its step starts or its closure ends, and to `after` as the step ends."""
        at_start, at_end = self.intercepted(nothing, before), self.intercepted(nothing, after)

        def starts(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if torch.compiler.is_compiling():
                return None
            closure = kwargs.get("closure", args[1] if args[1:] else None)
            if not callable(closure):
                return at_start(optimizer)

            def then_start(*given: Any, **named: Any) -> Any:
                loss = closure(*given, **named)
                at_start(optimizer)
                return loss

            if "closure" in kwargs:
                return args, kwargs | {"closure": then_start}
            return (args[0], then_start, *args[2:]), kwargs

        def ends(optimizer: Any, *_: Any) -> None:
            at_end(optimizer)

        self._patches.callback(register_optimizer_step_pre_hook(starts).remove)
        self._patches.callback(register_optimizer_step_post_hook(ends).remove)

    def call(self, handler: Handler, *args: Any) -> None:
        """Run a handler that belongs to no call."""
        if self._thread is not None:
            self._resume(self._start(handler, args, {}), None)

    def close(self) -> None:
        self._leave()
        self._patches.close()

    def _leave(self) -> None:
        self._thread = None
        if not self._is_busy:
            self._follow_listener()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._is_busy or get_ident() != self._thread:
            return func(*args, **kwargs)
        # While this runs torch has the mode off the stack, and will put it back.
        self._is_busy = True
        try:
            around = self._listener.on_function(func, args, kwargs)
            self._advance(around, None)
            result = func(*args, **kwargs)
            self._advance(around, result)
            return result
        finally:
            self._is_busy = False

    def _start(self, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Around:
        around = handler(*args, **kwargs)
        self._resume(around, None)
        return around

    def _resume(self, around: Around, result: Any) -> None:
        self._is_busy = True
        try:
            self._advance(around, result)
        finally:
            self._is_busy = False
            self._follow_listener()

    def _advance(self, around: Around, result: Any) -> None:
        try:
            if self._thread is not None:
                with private.functions_off():
                    around.send(result)
        except StopIteration:
            pass
        except Exception as error:
            self._thread = None
            self._listener.on_fault(error)

    def _follow_listener(self) -> None:
        wanted = self._thread is not None and self._listener.wants_torch_calls
        if self._is_pushed and not wanted:
            private.remove_function_mode(self)
            self._is_pushed = False
        # On top of the user's own mode, it would be popped in that one's place.
        elif wanted and not self._is_pushed and not private.function_modes() and not self.is_inside_compiled:
            private.push_function_mode(self)
            self._is_pushed = True


for _method in (Hooks._start, Hooks._resume, Hooks.__torch_function__):
    private.never_compile(_method.__code__, callees=True)
