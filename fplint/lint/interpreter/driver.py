"""The interpreter, and the order in which it visits a file."""

from collections.abc import Iterator, Sequence

import libcst as cst

from fplint.lint.interpreter import assignments, attributes, calls, expressions, functions, statements
from fplint.lint.stubs import modules, optimizers, options
from fplint.lint.symbolic.context import Context, Root
from fplint.lint.symbolic.machine import Exit, Machine
from fplint.lint.symbolic.values import UNSET, Call, Class, Function, Obj, Value

_HANDLERS = {**expressions.HANDLERS, cst.Call: calls.evaluate_call}
_MOST_INSTANCES = 3  # of one class, on which its uncalled methods are tried


class Interpreter(Machine):
    def evaluate(self, node: cst.BaseExpression) -> Value:
        handler = _HANDLERS.get(type(node))
        return handler(self, node) if handler else self.unknown()

    def execute(self, body: Sequence[cst.CSTNode]) -> Exit | None:
        return statements.execute(self, body)

    def call(self, callee: Value, call: Call) -> Value:
        return calls.call(self, callee, call)

    def call_method(self, receiver: Value, call: Call) -> Value:
        return calls.call_method(self, receiver, call)

    def attribute(self, value: Value, name: str, node: cst.CSTNode | None) -> Value:
        return attributes.get(self, value, name, node)

    def set_attribute(self, target: Value, name: str, value: Value, node: cst.CSTNode | None) -> None:
        attributes.put(self, target, name, value, node)

    def assign(self, target: cst.BaseExpression, value: Value, node: cst.CSTNode | None = None) -> None:
        assignments.assign(self, target, value, node)


def interpret(module: cst.Module) -> list[Value]:
    """The trace of the module's body, and then of everything in it that nothing calls."""
    m = Interpreter()
    m.execute(module.body)
    optimizers.review(m, 0)
    tried: set[tuple[cst.CSTNode, Obj | None]] = set()
    # Callers mostly follow what they call. Where they do not, the second pass repeats what was superseded.
    for _ in range(4):
        before = len(tried)
        for node, definition in reversed(list(m.definitions.items())):
            if not definition.root.live:
                continue
            if isinstance(definition, Class):
                _try_class(m, node, definition, tried)
            elif not definition.cls and not _visited(m, definition) and (node, None) not in tried:
                tried.add((node, None))
                for kwargs in options.test_parameters(m, definition):
                    _try_function(m, definition, None, kwargs)
        if len(tried) == before:
            break
    return [value for value in m.trace if value.context.root.live]


def _visited(m: Machine, function: Function) -> bool:
    return any(root.live for root in m.visitors.get(function.definition, ()))


def _begin(m: Machine, owner: Root | None, entry: bool = False) -> Root:
    for slots, key, old in reversed(m.undo_after_root):
        if old is UNSET:
            slots.pop(key, None)
        else:
            slots[key] = old
    m.undo_after_root.clear()
    root = Root(m.tick(), owner, entry)
    m.context = Context(root, {})
    return root


def _try_function(m: Machine, function: Function, instance: Obj | None, kwargs: dict[str, Value]) -> None:
    root = _begin(m, instance.context.root if instance else function.root, function.definition in m.launched)
    start = len(m.trace)
    m.trial_runs.pop(function.definition, None)
    given: tuple[Value, ...] = ()
    if instance and instance.cls and function.binding != "staticmethod":
        given = (instance.cls if function.binding == "classmethod" else instance,)
    if instance and instance.cls and any(base.endswith("autograd.Function") for base in instance.cls.foreign_bases):
        m.context = m.context._replace(grad=False)
    root.result = m.resolve(functions.invoke(m, function, Call(function.name, given, kwargs, None)))
    m.trial_runs[function.definition] = root
    optimizers.review(m, start)


def _try_class(m: Machine, node: cst.CSTNode, cls: Class, tried: set[tuple[cst.CSTNode, Obj | None]]) -> None:
    methods = list(_methods(cls))
    instances = _distinct_instances(m, cls)
    if not instances and (node, None) not in tried and not all(_visited(m, f) for f in methods if f.cls is cls):
        tried.add((node, None))
        root, start = _begin(m, cls.root), len(m.trace)
        instances = [functions.instantiate(m, cls, Call(cls.name, (), {}, None))]
        if isinstance(constructor := cls.slots.get("__init__"), Function):
            m.trial_runs[constructor.definition] = root
        optimizers.review(m, start)
    for method in methods:
        if method.name == "__init__" or _visited(m, method):
            continue
        for instance in instances:
            if (method.definition, instance) not in tried:
                tried.add((method.definition, instance))
                for kwargs in options.test_parameters(m, method):
                    _try_function(m, method, instance, kwargs)


def _methods(cls: Class) -> Iterator[Function]:
    """Those that set up first, then the public ones, which are likely to call the rest."""
    members = {name: member for ancestor in reversed(cls.lineage) for name, member in ancestor.slots.items()}
    first = ("setUpClass", "setUp", "setup", "setup_method", "training_step", "__call__", "forward")
    methods = [member for member in members.values() if isinstance(member, Function)]
    yield from sorted(methods, key=lambda f: first.index(f.name) if f.name in first else 10 + f.name.startswith("_"))


def _distinct_instances(m: Machine, cls: Class) -> list[Obj]:
    by_dtype: dict[str | None, Obj] = {}
    for instance in cls.instances:
        if instance.context.root.live:
            weights = modules.weights_of(m, instance)
            by_dtype.setdefault(weights.dtype if weights else None, instance)
    return list(by_dtype.values())[:_MOST_INSTANCES]
