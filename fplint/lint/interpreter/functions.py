"""Running this file's own functions, once for each call site, within a budget."""

import libcst as cst

from fplint.lint.stubs import dispatch, external, options, scopes
from fplint.lint.symbolic import dtypes
from fplint.lint.symbolic.context import Activation
from fplint.lint.symbolic.machine import Exit, Frame, Machine
from fplint.lint.symbolic.values import (
    NONE,
    OTHERS,
    UNSET,
    Call,
    Class,
    Const,
    DType,
    Function,
    Map,
    Number,
    Obj,
    Ref,
    Scope,
    Seq,
    Slots,
    Tensor,
    Value,
)

# Together these keep the work linear in the file's length.
_MOST_CALLS = 48  # of one function
_DEEPEST = 16


def invoke(m: Machine, function: Function, call: Call) -> Value:
    node = function.definition
    if node in m.active:
        return m.unknown()
    if (trial := m.trial_runs.get(node)) and trial is not m.context.root:
        trial.superseded = True
    if m.call_counts[node] >= _MOST_CALLS or len(m.active) >= _DEEPEST:
        m.event("skipped", call.node)
        return external.call(m, function, call)
    m.call_counts[node] += 1
    m.visitors[node].add(m.context.root)
    return _run(m, function, call)


def _run(m: Machine, function: Function, call: Call) -> Value:
    node, context, caller = function.definition, m.context, m.frame
    receiver = m.resolve(call.args[0]) if function.cls and call.args else None
    m.frame = frame = Frame(Scope(Slots(m.tick()), function.scope), function)
    m.active.append(node)
    m.context = context._replace(call=Activation(function.name, call.node, receiver, m.clock, context.call))
    _bind(m, function, call)
    for decorator in function.decorators:
        m.context = scopes.decorate(m, decorator)
    result = m.evaluate(node.body) if isinstance(node, cst.Lambda) else _result(m, frame, m.execute(node.body.body))
    m.active.pop()
    m.frame, m.context = caller, context
    return result


def _result(m: Machine, frame: Frame, outcome: Exit | None) -> Value:
    if frame.yields:
        decorators = frame.function.decorators if frame.function else ()
        if any(isinstance(each, Ref) and each.name == "contextlib.contextmanager" for each in decorators):
            return scopes.manager_yielding_in(m, [context for context, _ in frame.yields])
        repeats = any(loop.repeats for context, _ in frame.yields for loop in context.loops[len(m.context.loops) :])
        return Seq([value for _, value in frame.yields], exact=False, repeats=repeats)
    result: Value = NONE if outcome is None else UNSET
    for tests, value in reversed(frame.returns):
        if result is not UNSET:
            for test in reversed(tests):
                value = m.choose(test, value, result)
        result = value
    return m.unknown() if result is UNSET else result


def _bind(m: Machine, function: Function, call: Call) -> None:
    params, slots = function.definition.params, m.frame.scope.slots
    positional = [*params.posonly_params, *params.params]
    keywords = dict(call.kwargs)
    for index, param in enumerate([*positional, *params.kwonly_params]):
        name = param.name.value
        if index < len(positional) and index < len(call.args):
            value = call.args[index]
        elif name in keywords:
            value = keywords.pop(name)
        elif (option := options.option_default(m, function, name)) is not None:
            value = option
        elif param.default is not None and not call.is_open:
            value = _default(m, function, param.default)
        else:
            value = _made_up(m, function, param)
        slots[name] = value
    if isinstance(params.star_arg, cst.Param):
        slots[params.star_arg.name.value] = Seq(
            call.args[len(positional) :], exact=call.node is not None and not call.is_open
        )
    if params.star_kwarg:
        rest = slots[params.star_kwarg.name.value] = Map(m.tick())
        rest.slots.update(keywords.items())
        if call.is_open or call.node is None:
            rest.slots[OTHERS] = m.unknown()


def _in_scope_of(m: Machine, function: Function, expression: cst.BaseExpression) -> Value:
    frame, m.frame = m.frame, Frame(function.scope)
    value = m.value(expression)
    m.frame = frame
    return value


def _default(m: Machine, function: Function, expression: cst.BaseExpression) -> Value:
    value = _in_scope_of(m, function, expression)
    return value.as_default() if isinstance(value, Const) else value


def _made_up(m: Machine, function: Function, param: cst.Param) -> Value:
    """An argument that no call gives: unknown, but for its annotation."""
    annotation = param.annotation.annotation if param.annotation else None
    declared = _in_scope_of(m, function, annotation) if isinstance(annotation, cst.Name | cst.Attribute) else None
    if isinstance(declared, Class) and declared.fields and not declared.find("__init__"):
        return instantiate(m, declared, Call("", (), {}, None))
    name = declared.name if isinstance(declared, Ref) else ""
    package, last = name.partition(".")[0], name.rpartition(".")[2]
    if name in ("builtins.int", "builtins.float"):
        return Number(integral=last == "int")
    if name == "torch.dtype":
        return DType(None)
    if name == "numpy.ndarray" or (package == "torch" and last.endswith("Tensor")):
        tensor = m.record(Tensor(), "input", (), param)
        tensor.library = package
        # People write FloatTensor for any width.
        tensor.precision = {"LongTensor": dtypes.INTEGER, "BoolTensor": dtypes.BOOLEAN}.get(last)
        return tensor
    return m.unknown(dispatch.role_of_base(name))


def instantiate(m: Machine, cls: Class, call: Call) -> Obj:
    instance = m.unknown(next(filter(None, map(dispatch.role_of_base, cls.foreign_bases)), ""))
    instance.cls, instance.node, instance.args, instance.kwargs = cls, call.node, call.args, call.kwargs
    if cls.find("forward") and cls.foreign_bases and not instance.role:
        instance.role = "module"
    cls.instances.append(instance)
    if constructor := cls.find("__init__"):
        m.call(constructor, Call("__init__", (instance, *call.args), call.kwargs, call.node, call.is_open))
        return instance
    for name in cls.fields if call.is_open else ():
        instance.slots[name] = m.unknown()
    for name, value in (*zip(cls.fields, call.args, strict=False), *call.kwargs.items()):
        m.set_attribute(instance, name, value, call.node)
    if cls.find("__post_init__"):
        m.call_method(instance, Call("__post_init__", (), {}, call.node))
    elif not cls.fields:
        dispatch.call_inherited(m, instance, Call("__init__", [m.resolve(arg) for arg in call.args], {}, call.node))
    return instance


def apply_autograd_function(m: Machine, forward: Value, call: Call) -> Value:
    inner = Call("forward", (m.unknown(), *call.args), call.kwargs, call.node, call.is_open)
    return m.within(m.context._replace(grad=False), lambda: m.call(forward, inner))
