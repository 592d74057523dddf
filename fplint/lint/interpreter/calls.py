"""Works out what is being called, and hands the call to this file's code or to a library's stub."""

import libcst as cst

from fplint.lint.interpreter import functions
from fplint.lint.interpreter.assignments import rebind
from fplint.lint.interpreter.attributes import placeholder
from fplint.lint.stubs import dispatch, external, layers, modules, tensors
from fplint.lint.symbolic.callables import Call, Partial, Super, UserClass, UserFunction
from fplint.lint.symbolic.dtypes import BOOL, INT
from fplint.lint.symbolic.machine import ImportUse, Machine
from fplint.lint.symbolic.values import OTHERS, Choice, DType, Map, Obj, Ref, Seq, Tensor, Value


def evaluate_call(m: Machine, node: cst.Call) -> Value:
    func = node.func
    if not isinstance(func, cst.Attribute):
        callee = m.value(func)
        return call(m, callee, _arguments(m, "", node))
    target, request = m.evaluate(func.value), _arguments(m, func.attr.value, node)
    if isinstance(target, Choice) and request.op == "append":  # `(a if c else b).append(x)` may change either
        return m.merge_all(call_method(m, side, request) for side in (target.then, target.otherwise))
    receiver = m.resolve(target)
    result = call_method(m, receiver, request)
    if result.in_place and result.args[0] is receiver:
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
        if type(value) is Ref and (name == "to" or (argument.keyword and argument.keyword.value.endswith("dtype"))):
            value = m.follow(value, ImportUse.DTYPE) or value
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
    return Call(name, args, kwargs, m.site(node), is_open)


def _are_modules(m: Machine, items: Seq) -> bool:
    """Returns whether the items are layers. `nn.Sequential(*layers)` needs only their kinds, and which comes last."""
    return any(modules.is_module(m.resolve(item)) for item in items.items)


def _resolved(m: Machine, request: Call, name: str) -> Call:
    """Returns the call with its choices resolved. `enabled` stays a choice, so that it can be tested later."""
    args = [m.resolve(arg) if type(arg) is Choice else arg for arg in request.args]
    kwargs = request.kwargs and {
        key: arg if key == "enabled" else m.resolve(arg) for key, arg in request.kwargs.items()
    }
    return Call(name, args, kwargs, request.site, request.is_open)


def call(m: Machine, callee: Value, request: Call) -> Value:
    callee = m.resolve(callee)
    if isinstance(callee, Partial):
        keywords = {**callee.keywords, **request.kwargs} if callee.keywords else request.kwargs
        return call(
            m, callee.target, Call(request.op, (*callee.given, *request.args), keywords, request.site, request.is_open)
        )
    if isinstance(callee, UserFunction):
        return functions.invoke(m, callee, request)
    if isinstance(callee, UserClass):
        return functions.instantiate(m, callee, request)
    if isinstance(callee, Tensor) and callee.maybe_module:
        if callee.op == "input" and (guessed := tensors.guess(m)):  # a criterion or a trainer is handed the model
            return tensors.make(m, Call("forward", (callee.maybe_module,), {}, request.site), guessed)
        callee = callee.maybe_module
    if isinstance(callee, Obj) and callee.cls:
        for name in ("__call__", "forward"):
            if callee.cls.find(name):
                return layers.run_own(m, callee, request, name)
    given = request
    request = _resolved(m, request, callee.name.rpartition(".")[2] if isinstance(callee, Ref) else request.op)
    known = None
    if isinstance(callee, Ref):
        known = dispatch.call_function(m, callee.name, request)
        if known is None and (defined := m.follow(callee, ImportUse.CALL, (*request.args, *request.kwargs.values()))):
            return _call_imported(m, defined, given)
    elif isinstance(callee, Obj):
        known = dispatch.call_object(m, callee, request)
    elif isinstance(callee, DType) and request.args:  # numpy.float32(x)
        known = dispatch.call_function(
            m, "numpy.asarray", Call("asarray", request.args, {"dtype": callee}, request.site)
        )
    return known or external.call(m, callee, request)


def _call_imported(m: Machine, callee: Value, request: Call) -> Value:
    start = len(m.trace)
    result = call(m, callee, request)
    # It may have widened the weights of a model that it was given, in a way that could not be followed.
    if any(_may_widen_weights(each) for each in m.trace[start:]):
        for argument in (*request.args, *request.kwargs.values()):
            external.lose_track_of_weights(m, m.resolve(argument))
    return result


def _may_widen_weights(step: Value) -> bool:
    if step.op != "cast" or step.half or step.dtype in (INT, BOOL):
        return False
    return step.args[0].op == "parameter" or isinstance(step.args[0], Obj)


def call_method(m: Machine, receiver: Value, request: Call) -> Value:
    receiver, name = placeholder(m, m.resolve(receiver)), request.op
    if isinstance(receiver, Super):
        instance = receiver.instance
        if isinstance(instance, Obj) and instance.cls and not instance.cls.find(name, after=receiver.cls):
            return dispatch.call_inherited(m, instance, _resolved(m, request, name)) or m.unknown()
    elif isinstance(receiver, UserClass):
        if name == "apply" and (forward := receiver.find("forward")):
            return functions.apply_autograd_function(m, forward, request)
        if name in ("from_pretrained", "from_config", "load_from_checkpoint") and not receiver.find(name):
            return modules.load_pretrained(m, _resolved(m, request, name), receiver.external_bases)
    elif not isinstance(receiver, Ref) and not _defines(receiver, name):
        known = dispatch.call_method(m, receiver, _resolved(m, request, name))
        if known is not None:
            return known
    return call(m, m.attribute(receiver, name, request.site), request)


def _defines(receiver: Value, name: str) -> bool:
    """Returns whether this file gives the object such a member."""
    if not isinstance(receiver, Obj):
        return False
    member = receiver.slots.get(name)
    if member is not None and not (isinstance(member, Obj) and member.parent is receiver):
        return True
    return receiver.cls is not None and receiver.cls.find(name) is not None
