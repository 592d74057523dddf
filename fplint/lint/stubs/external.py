"""Handles calls into code that is not in this file and has no stub."""

import re

from fplint.lint.stubs import modules
from fplint.lint.stubs.modules import ESCAPED
from fplint.lint.symbolic import events
from fplint.lint.symbolic.callables import Call, Partial, UserFunction
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Const, Map, Obj, Ref, Seq, Tensor, Value, items_of

# Libraries that keep float32 master weights, or their own loss scale.
_MASTER_WEIGHTS = re.compile(
    r"(deepspeed|apex\.amp|apex\.fp16_utils|colossalai|megatron|fairscale)\."
    r"|(accelerate|lightning|transformers|trl)\..*(?i:deepspeed)"
)
_CHANGE_NOTHING = ("torch", "builtins", "logging", "wandb", "tqdm", "torchinfo", "safetensors")


def call(m: Machine, callee: Value, request: Call) -> Value:
    given = [m.resolve(arg) for arg in (*request.args, *request.kwargs.values())]
    result = m.record(m.unknown(), "call", (callee, *given), request.site)
    name = callee.name if isinstance(callee, Ref) else ""
    if _MASTER_WEIGHTS.match(name):
        m.emit(events.MasterWeights(), request.site)
    state = m.context.autocast
    if state.enabled and (given or request.is_open):
        result.mixed = state.precision
    else:
        result.mixed = next((each.mixed for each in (callee, *given) if each.mixed), None)
    for argument in given:
        if isinstance(argument, Partial):
            argument = argument.target
        if isinstance(argument, UserFunction) and m.context.root.entry and m.context.call is None:
            m.launched.add(argument.definition)
            m.emit(events.ScriptWork(), request.site)
        elif name.partition(".")[0] not in _CHANGE_NOTHING:
            _escape(m, argument, result)
    return result


def lose_track_of_weights(m: Machine, value: Value) -> None:
    """Marks a model's weights, or those of each in a list, as ones that unseen code may have cast."""
    for each in items_of(value)[:16] or [value]:
        obj = _object_behind(m.resolve(each))
        if obj and modules.weights_of(m, obj):
            m.store(obj.slots, ESCAPED, Const(True))


def _object_behind(value: Value) -> Obj | None:
    """Returns the object itself, or the module whose parameters a tensor stands for."""
    return (value.owner if isinstance(value, Tensor) else None) or modules.as_module(value)


def _escape(m: Machine, value: Value, result: Obj, *, is_item: bool = False) -> None:
    """Records that an argument, or one of its items, is passed to the call that gave `result`."""
    if isinstance(value, Seq | Map):
        if not is_item:
            for item in items_of(value)[:16]:
                _escape(m, m.resolve(item), result, is_item=True)
    elif obj := _object_behind(value):
        if obj.role in ("optimizer", "scaler"):
            m.emit(events.Escape(obj, result), result.site)
        elif modules.weights_of(m, obj) and isinstance(result.args[0], Ref | UserFunction):
            lose_track_of_weights(m, obj)
        elif obj.cls and not is_item:
            for member in list(obj.slots.values()):
                if isinstance(member, Obj) and member.role == "scaler":
                    m.emit(events.Escape(member, result), result.site)
