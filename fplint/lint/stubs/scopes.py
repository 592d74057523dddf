"""Stubs context managers and decorators: autocast, no_grad, and those that are not known."""

import re
import sys
from collections.abc import Sequence

from fplint.lint.source import SourceNode
from fplint.lint.stubs.registry import function
from fplint.lint.symbolic import dtypes, events
from fplint.lint.symbolic.callables import Call, UserFunction
from fplint.lint.symbolic.conditions import truth
from fplint.lint.symbolic.context import OFF, UNDECIDED, Autocast, Context
from fplint.lint.symbolic.dtypes import DTypeInfo
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Const, DType, Number, Obj, Ref, Seq, Value, callee_of, is_none, named_dtype

_WITHOUT_GRAD = ("no_grad", "inference_mode")
_USUAL_DTYPES = {"cpu": dtypes.BFLOAT16, **dict.fromkeys(("cuda", "mps", "xpu"), dtypes.FLOAT16)}
_ABOUT_PRECISION = re.compile(r"cast|fp32|float|precision|amp\b|custom_fwd")
_CHOSEN_DTYPE = "<autocast dtype>"
# Packages whose context managers, unless they have a stub, leave autocast alone. An `ExitStack` may hold any manager.
_NEVER_SET_AUTOCAST = (sys.stdlib_module_names - {"contextlib"}) | {"torch", "numpy", "tqdm", "wandb", "mlflow"}


def manager(m: Machine, kind: str, site: SourceNode | None, **settings: Value) -> Obj:
    return m.construct("manager", Call(kind, (), settings, site))


def region(m: Machine, precision: DTypeInfo | None, site: SourceNode | None, **settings: Value) -> Obj:
    return manager(m, "autocast", site, dtype=DType(precision and precision.at(site, "autocast to")), **settings)


def autocast(m: Machine, call: Call, name: str) -> Obj:
    """Stubs `torch.autocast(device_type, dtype, enabled)` and the older `torch.cuda.amp.autocast(enabled, dtype)`."""
    device = next((each for each in ("cuda", "cpu") if f".{each}." in name), None)
    enabled = call.argument(0 if device else 2, "enabled") or (m.unknown() if call.is_open else Const(True))
    if device is None and (given := call.argument(0, "device_type")):
        device = (given.text or "").partition(":")[0]
    dtype = call.argument(1, "dtype")
    usual = _USUAL_DTYPES.get(device or "", dtypes.HALF)
    precision = DTypeInfo(usual, guard=m.context.guard) if is_none(dtype) and not call.is_open else named_dtype(dtype)
    if is_none(dtype) and (chosen := m.load(m.process, _CHOSEN_DTYPE)):
        precision = named_dtype(chosen)
    if precision and precision.dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        enabled = Const(False)
    elif precision and not precision.is_half:
        precision = None
    if is_none(dtype) and m.context.autocast.enabled:
        precision = m.context.autocast.precision  # a nested region keeps the outer one's
    if truth(m, enabled, absent=True) is not True:
        m.switches.note_test(enabled, True, call.site)
    return region(m, precision, call.site, enabled=enabled, cache=call.kwargs.get("cache_enabled", Const(True)))


@function("torch", "no_grad inference_mode enable_grad set_grad_enabled")
def _grad_mode(m: Machine, call: Call) -> Value:
    mode = truth(m, call.argument(0, "mode"), absent=True)
    enabled = mode if call.op.endswith(("enable_grad", "enabled")) else mode is False
    return manager(m, "grad", call.site, enabled=Const(enabled is not False))


@function("torch", "custom_fwd")
def _custom_forward(m: Machine, call: Call) -> Value:
    return m.unknown() if "cast_inputs" in call.kwargs else manager(m, "no effect", call.site)


@function("torch", "is_autocast_enabled")
def _is_enabled(m: Machine, call: Call) -> Value:
    return Const(True) if m.context.autocast.enabled else Number()


@function("torch", "is_scripting is_tracing is_in_onnx_export")
def _is_exporting(m: Machine, call: Call) -> Value:
    return Const(False)


@function("torch", "get_autocast_dtype get_autocast_gpu_dtype")
def _autocast_dtype(m: Machine, call: Call) -> Value:
    return DType(m.context.autocast.precision)


@function("torch", "set_autocast_dtype set_autocast_gpu_dtype")
def _set_autocast_dtype(m: Machine, call: Call) -> Value:
    m.store(m.process, _CHOSEN_DTYPE, call.kwargs.get("dtype") or (call.args[-1] if call.args else m.unknown()))
    return Const(None)


@function("torch", "clear_autocast_cache")
def _clear_cache(m: Machine, call: Call) -> Value:
    return m.emit(events.AutocastCacheCleared(), call.site)


@function("contextlib", "nullcontext suppress closing redirect_stdout redirect_stderr")
def _without_effect(m: Machine, call: Call) -> Value:
    return manager(m, "no effect", call.site)


@function("pytest", "raises warns")
def expecting_error(m: Machine, call: Call) -> Value:
    return manager(m, "raises", call.site)


def manager_yielding_in(m: Machine, contexts: Sequence[Context]) -> Value:
    """Returns the result of a `@contextmanager` function, under which a body runs in the context of the `yield`."""
    states = {(context.autocast.enabled, context.autocast.precision, context.grad) for context in contexts}
    if len(states) > 1:
        return m.unknown()
    made = manager(m, "yielded", None)
    made.context = contexts[0]
    return made


def enter(m: Machine, entered: Value, site: SourceNode | None) -> Context:
    """Returns the context inside a `with` block."""
    context = m.context
    kind = entered.kind if isinstance(entered, Obj) and entered.role == "manager" else None
    if kind == "autocast":
        enabled, outermost = truth(m, entered.kwargs["enabled"], absent=True), context.autocast.outermost
        if enabled and outermost is None:
            caches_weights = bool(entered.kwargs.get("cache", Const(True)).number)
            outermost = m.emit(events.AutocastEntered(caches_weights), site)
        state = Autocast(enabled, named_dtype(entered.kwargs["dtype"]) if enabled else None, outermost)
        return context._replace(autocast=state)
    if kind == "grad":
        return context._replace(grad=bool(truth(m, entered.kwargs["enabled"], absent=True)))
    if kind == "yielded":
        return context._replace(autocast=entered.context.autocast, grad=entered.context.grad)
    if kind == "raises":
        return context._replace(expects_error=True)
    return context._replace(autocast=UNDECIDED) if kind is None and _may_set_autocast(entered) else context


def _may_set_autocast(entered: Value) -> bool:
    """Returns whether a context manager that has no stub may switch autocast on or off."""
    callee = callee_of(entered) or entered
    if not isinstance(callee, Ref):
        return not isinstance(entered, Seq | Const) and getattr(entered, "kind", "") != "device"
    return callee.name.partition(".")[0] not in _NEVER_SET_AUTOCAST


def decorate(m: Machine, decorator: Value) -> Context:
    """Returns the context of a decorated function's body. Unknown decorators may switch autocast off."""
    if isinstance(decorator, Ref):
        package, name = decorator.name.partition(".")[0], decorator.name.rpartition(".")[2]
        if name in _WITHOUT_GRAD:
            return m.context._replace(grad=False)
        if (package, name) == ("torch", "compile"):
            m.emit(events.Compile(None), None)
        if package in ("builtins", "torch", "functools", "contextlib", "abc", "typing"):
            return m.context
    if m.scenario and not _may_set_precision(decorator):
        return m.context
    is_manager = decorator.op == "either" or decorator.role == "manager"
    return enter(m, decorator, decorator.site) if is_manager or m.context.autocast is not OFF else m.context


def _may_set_precision(decorator: Value) -> bool:
    """Returns whether a decorator is anything but an import whose name and arguments say nothing of precision."""
    callee = callee_of(decorator) or decorator
    is_given_dtype = any(isinstance(each, DType) for each in decorator.args)
    return not isinstance(callee, Ref) or is_given_dtype or _ABOUT_PRECISION.search(callee.name) is not None


def may_cast_inputs(decorator: Value) -> bool:
    """Returns whether a decorator that cannot be followed may widen the function's arguments."""
    if decorator.role == "manager":
        return False
    return not isinstance(decorator, UserFunction) and _may_set_precision(decorator)
