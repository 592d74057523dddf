"""Calls into code that is neither in this file nor modelled."""

from fplint.lint.stubs import modules
from fplint.lint.stubs.modules import ESCAPED
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Call, Const, Function, Map, Obj, Partial, Ref, Seq, Tensor, Value

# Libraries that keep float32 master weights, or their own loss scale.
_KEEP_MASTERS = ("deepspeed", "apex.amp", "apex.fp16_utils", "colossalai", "megatron", "fairscale")
_CHANGE_NOTHING = ("torch", "builtins", "logging", "wandb", "tqdm", "torchinfo", "safetensors")


def call(m: Machine, callee: Value, made: Call) -> Value:
    given = [m.resolve(arg) for arg in (*made.args, *made.kwargs.values())]
    result = m.record(m.unknown(), "call", (callee, *given), made.node)
    name = callee.name if isinstance(callee, Ref) else ""
    if name.startswith(_KEEP_MASTERS) or "fsdp" in name.lower() or "deepspeed" in name.lower():
        m.event("masters", made.node)
    state = m.context.autocast
    if state.enabled and (given or made.is_open):
        result.mixed = state.precision
    else:
        result.mixed = next((each.mixed for each in (callee, *given) if each.mixed), None)
    for argument in given:
        if isinstance(argument, Partial):
            argument = argument.target
        if isinstance(argument, Function) and m.context.root.entry and m.context.call is None:
            m.launched.add(argument.definition)
            m.event("command_line", made.node)
        elif name.partition(".")[0] not in _CHANGE_NOTHING:
            _escape(m, argument, result)
    return result


def _escape(m: Machine, value: Value, call: Value, depth: int = 1) -> None:
    if isinstance(value, Seq | Map):
        for item in (value.items if isinstance(value, Seq) else list(value.slots.values()))[: 16 * depth]:
            _escape(m, m.resolve(item), call, depth - 1)
    elif thing := (value.owner if isinstance(value, Tensor) else None) or modules.as_module(value):
        if thing.role in ("optimizer", "scaler"):
            m.event("escape", call.node, thing, call)
        elif modules.weights_of(m, thing) and isinstance(call.args[0], Ref | Function):
            m.store(thing.slots, ESCAPED, Const(True))
        elif thing.cls and depth:
            for member in list(thing.slots.values()):
                if isinstance(member, Obj) and member.role == "scaler":
                    m.event("escape", call.node, member, call)
