"""Runs the project's own functions, once for each call site, within a budget."""

from dataclasses import replace

import libcst as cst

from fplint.lint.interpreter import seeds
from fplint.lint.stubs import dispatch, external, options, scopes
from fplint.lint.symbolic import dtypes, events
from fplint.lint.symbolic.callables import Call, UserClass, UserFunction
from fplint.lint.symbolic.context import Invocation
from fplint.lint.symbolic.machine import Exit, Frame, Machine
from fplint.lint.symbolic.values import (
    NONE,
    OTHERS,
    UNSET,
    Const,
    DType,
    Map,
    Number,
    Obj,
    Ref,
    Role,
    Seq,
    Slots,
    Tensor,
    Value,
)

# Together these keep the work linear in the file's length.
_MAX_CALLS = 48  # of one function
_MAX_CALL_DEPTH = 64


def invoke(m: Machine, function: UserFunction, call: Call) -> Value:
    node = function.definition
    if node in m.active:
        return m.unknown()
    if call.site and (wrapper := _decorated(m, function)):
        return m.call(wrapper, call)
    # A method that builds another instance of its class must not supersede the run that built its own.
    if (trial := m.trial_runs.get(node)) and trial not in (m.context.root, m.context.root.owner):
        trial.superseded = True
    if m.call_counts[node] >= _MAX_CALLS or len(m.active) >= _MAX_CALL_DEPTH:
        m.emit(events.SkippedCall(), call.site)
        return external.call(m, function, call)
    if m.scenario and (earlier := seeds.earlier_result(m, function, call)):
        return earlier
    m.call_counts[node] += 1
    m.callers[node].add(m.context.root)
    return _run(m, function, call)


def _decorated(m: Machine, function: UserFunction) -> UserFunction | None:
    """Returns what the outermost of this file's own decorators makes of the function, if that can be followed."""
    decorator = next((each for each in function.decorators if isinstance(each, UserFunction)), None)
    if decorator is None:
        return None
    inner = replace(function, decorators=tuple(each for each in function.decorators if each is not decorator))
    wrapper = m.resolve(m.call(decorator, Call("", (inner,), {}, None)))
    return wrapper if isinstance(wrapper, UserFunction) else None


def _run(m: Machine, function: UserFunction, call: Call) -> Value:
    node, context, caller = function.definition, m.context, m.frame
    receiver = m.resolve(call.args[0]) if function.cls and call.args else None
    m.frame = frame = Frame(function.scope.child(Slots(m.tick())), function)
    is_own_call = call.site is None or call.site.file.name == function.scope.file.name
    frame.scope.called_from = caller.scope.called_from if is_own_call else call.site
    m.active.append(node)
    m.context = context._replace(call=Invocation(function.name, call.site, receiver, m.clock, context.call))
    _bind(m, function, call)
    for decorator in function.decorators:
        m.context = scopes.decorate(m, decorator)
    if m.scenario:
        seeds.seed_arguments(m, function, receiver)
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


def _bind(m: Machine, function: UserFunction, call: Call) -> None:
    params, slots = function.definition.params, m.frame.scope.slots
    positional = [*params.posonly_params, *params.params]
    keywords = dict(call.kwargs)
    for index, param in enumerate([*positional, *params.kwonly_params]):
        name = param.name.value
        if index < len(positional) and index < len(call.args):
            value = call.args[index]
        elif name in keywords:
            value = keywords.pop(name)
        elif (option := options.option_default(function, name)) is not None:
            value = option
        elif param.default is not None and not call.is_open:
            value = _in_scope_of(m, function, param.default).as_default()
            if call.site is None and isinstance(value, Const):
                if value.value is None and (role := _role_of(m, function, param)):
                    value.placeholder = m.unknown(role)
                value = m.option(f"{function.name}({name})", value)
        else:
            value = m.option(f"{function.name}({name})", _unknown_argument(m, function, param))
        slots[name] = value
    is_complete = call.site is not None and not call.is_open
    if isinstance(params.star_arg, cst.Param):
        slots[params.star_arg.name.value] = Seq(call.args[len(positional) :], exact=is_complete)
    if params.star_kwarg:
        rest = slots[params.star_kwarg.name.value] = Map(m.tick())
        rest.slots.update(keywords.items())
        if not is_complete:
            rest.slots[OTHERS] = m.unknown()


def _in_scope_of(m: Machine, function: UserFunction, expression: cst.BaseExpression) -> Value:
    frame, m.frame = m.frame, Frame(function.scope)
    value = m.value(expression)
    m.frame = frame
    return value


def _declared(m: Machine, function: UserFunction, annotation: cst.BaseExpression | None) -> Value | None:
    """Returns the class that an annotation names, if it is a plain or a dotted name."""
    return _in_scope_of(m, function, annotation) if isinstance(annotation, cst.Name | cst.Attribute) else None


def _role_of(m: Machine, function: UserFunction, param: cst.Param) -> Role:
    """Returns the role that an annotation such as `GradScaler | None` gives."""
    annotation = param.annotation.annotation if param.annotation else None
    if isinstance(annotation, cst.Subscript) and isinstance(inner := annotation.slice[0].slice, cst.Index):
        annotation = inner.value
    elif isinstance(annotation, cst.BinaryOperation):
        annotation = annotation.left
    declared = _declared(m, function, annotation)
    return dispatch.role_of_base(declared.name) if isinstance(declared, Ref) else ""


def _unknown_argument(m: Machine, function: UserFunction, param: cst.Param) -> Value:
    """Returns an argument that no call gives, of which only the annotation is known."""
    declared = _declared(m, function, param.annotation.annotation if param.annotation else None)
    if isinstance(declared, UserClass) and declared.fields and not declared.find("__init__"):
        return instantiate(m, declared, Call("", (), {}, None))
    name = declared.name if isinstance(declared, Ref) else ""
    package, last = name.partition(".")[0], name.rpartition(".")[2]
    if name in ("builtins.int", "builtins.float"):
        return Number(integral=last == "int")
    if name == "torch.dtype":
        return DType(None)
    if name == "numpy.ndarray" or (package == "torch" and last.endswith("Tensor")):
        tensor = m.record(Tensor(), "input", (), m.site(param))
        tensor.library = package
        # People write FloatTensor for any width.
        tensor.precision = {"LongTensor": dtypes.INTEGER, "BoolTensor": dtypes.BOOLEAN}.get(last)
        return tensor
    return m.unknown(dispatch.role_of_base(name))


def instantiate(m: Machine, cls: UserClass, call: Call) -> Obj:
    roles = [role for base in cls.external_bases if (role := dispatch.role_of_base(base))]
    instance = m.unknown(roles[0] if roles else "")
    instance.cls, instance.site, instance.args, instance.kwargs = cls, call.site, call.args, call.kwargs
    if cls.find("forward") and cls.external_bases and not instance.role:
        instance.role = "module"
    cls.instances.append(instance)
    if constructor := cls.find("__init__"):
        m.call(constructor, Call("__init__", (instance, *call.args), call.kwargs, call.site, call.is_open))
        return instance
    if call.is_open:
        instance.slots.update({name: m.unknown() for name in cls.fields})
    for name, value in (*zip(cls.fields, call.args, strict=False), *call.kwargs.items()):
        m.set_attribute(instance, name, value, call.site)
    if cls.find("__post_init__"):
        m.call_method(instance, Call("__post_init__", (), {}, call.site))
    elif not cls.fields:
        args, kwargs = map(m.resolve, call.args), {name: m.resolve(value) for name, value in call.kwargs.items()}
        dispatch.call_inherited(m, instance, Call("__init__", [*args], kwargs, call.site, call.is_open))
    return instance


def apply_autograd_function(m: Machine, forward: Value, call: Call) -> Value:
    inner = Call("forward", (m.unknown(), *call.args), call.kwargs, call.site, call.is_open)
    return m.within(m.context._replace(grad=False), lambda: m.call(forward, inner))
