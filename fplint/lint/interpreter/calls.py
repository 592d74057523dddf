"""Working out what is being called, and handing the call to this file's code or to a model of the library's."""

import libcst as cst

from fplint.lint.interpreter import functions
from fplint.lint.interpreter.assignments import rebind
from fplint.lint.interpreter.attributes import stand_in
from fplint.lint.stubs import dispatch, external, layers, modules
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import (
    OTHERS,
    Call,
    Choice,
    Class,
    DType,
    Function,
    Map,
    Obj,
    Partial,
    Ref,
    Seq,
    Super,
    Tensor,
    Value,
)


def evaluate_call(m: Machine, node: cst.Call) -> Value:
    func = node.func
    if not isinstance(func, cst.Attribute):
        callee = m.value(func)
        return call(m, callee, _arguments(m, "", node))
    target, made = m.evaluate(func.value), _arguments(m, func.attr.value, node)
    if isinstance(target, Choice) and made.op == "append":  # `(a if c else b).append(x)` may change either
        return m.merge_all(call_method(m, side, made) for side in (target.then, target.otherwise))
    receiver = m.resolve(target)
    result = call_method(m, receiver, made)
    if isinstance(result, Tensor) and result.in_place and result.args[0] is receiver:
        changed = func.value
        while isinstance(changed, cst.Call) and isinstance(changed.func, cst.Attribute):
            if not changed.func.attr.value.endswith("_"):
                return result
            changed = changed.func.value
        rebind(m, changed, result)
    return result


def _arguments(m: Machine, name: str, node: cst.Call) -> Call:
    args: list[Value] = []
    kwargs: dict[str, Value] = {}
    is_open = unknown_length = False
    for argument in node.args:
        value = m.evaluate(argument.value)
        if argument.keyword:
            kwargs[argument.keyword.value] = value
        elif argument.star == "**":
            mapping = m.resolve(value)
            if isinstance(mapping, Map):
                kwargs |= {key: item for key, item in mapping.slots.items() if isinstance(key, str) and key != OTHERS}
            is_open |= not isinstance(mapping, Map) or OTHERS in mapping.slots
        elif unknown_length:
            continue
        elif not argument.star:
            args.append(value)
        elif isinstance(items := m.resolve(value), Seq) and (items.exact or _are_modules(m, items)):
            args += items.items[:64]
        else:
            args.append(m.unknown())  # they are taken to end before the parameters that have defaults
            unknown_length = True
    return Call(name, args, kwargs, node, is_open)


def _are_modules(m: Machine, items: Seq) -> bool:
    """`nn.Sequential(*layers)` needs only the kinds of layer, and which comes last."""
    return any(modules.is_module(m.resolve(item)) for item in items.items)


def resolved(m: Machine, made: Call, name: str) -> Call:
    """The call as a library sees it. Switches stay as they are, so that they can be tested."""
    args = [m.resolve(arg) if type(arg) is Choice else arg for arg in made.args]
    kwargs = made.kwargs and {key: arg if key == "enabled" else m.resolve(arg) for key, arg in made.kwargs.items()}
    return Call(name, args, kwargs, made.node, made.is_open)


def call(m: Machine, callee: Value, made: Call) -> Value:
    callee = m.resolve(callee)
    if isinstance(callee, Partial):
        keywords = {**callee.keywords, **made.kwargs} if callee.keywords else made.kwargs
        return call(m, callee.target, Call(made.op, (*callee.given, *made.args), keywords, made.node, made.is_open))
    if isinstance(callee, Function):
        return functions.invoke(m, callee, made)
    if isinstance(callee, Class):
        return functions.instantiate(m, callee, made)
    if isinstance(callee, Tensor) and callee.holder:
        callee = callee.holder
    if isinstance(callee, Obj) and callee.cls:
        for name in ("__call__", "forward"):
            if callee.cls.find(name):
                return layers.run_own(m, callee, made, name)
    made = resolved(m, made, callee.name.rpartition(".")[2] if isinstance(callee, Ref) else made.op)
    known = None
    if isinstance(callee, Ref):
        known = dispatch.call_function(m, callee.name, made)
    elif isinstance(callee, Obj):
        known = dispatch.call_object(m, callee, made)
    elif isinstance(callee, DType) and made.args:  # numpy.float32(x)
        known = dispatch.call_function(m, "numpy.asarray", Call("asarray", made.args, {"dtype": callee}, made.node))
    return known or external.call(m, callee, made)


def call_method(m: Machine, receiver: Value, made: Call) -> Value:
    receiver, name = stand_in(m, m.resolve(receiver)), made.op
    if isinstance(receiver, Super):
        instance = receiver.instance
        if isinstance(instance, Obj) and instance.cls and not instance.cls.find(name, after=receiver.cls):
            return dispatch.call_inherited(m, instance, resolved(m, made, name)) or m.unknown()
    elif isinstance(receiver, Class):
        if name == "apply" and (forward := receiver.find("forward")):
            return functions.apply_autograd_function(m, forward, made)
        if name in ("from_pretrained", "from_config", "load_from_checkpoint") and not receiver.find(name):
            return modules.load_pretrained(m, resolved(m, made, name))
    elif not isinstance(receiver, Ref) and not _defines(receiver, name):
        known = dispatch.call_method(m, receiver, resolved(m, made, name))
        if known is not None:
            return known
    return call(m, m.attribute(receiver, name, made.node), made)


def _defines(receiver: Value, name: str) -> bool:
    """Whether this file gives the object such a member."""
    if not isinstance(receiver, Obj):
        return False
    member = receiver.slots.get(name)
    if member is not None and not (isinstance(member, Obj) and member.parent is receiver):
        return True
    return receiver.cls is not None and receiver.cls.find(name) is not None
