"""Assembles the interpreter, and decides the order in which it visits a file."""

from collections.abc import Mapping, Sequence

import libcst as cst

from fplint.lint.interpreter import assignments, attributes, calls, expressions, functions, statements
from fplint.lint.interpreter.imports import ImportedFiles, Linker
from fplint.lint.project.definitions import NOT_FIRST_PARTY
from fplint.lint.source import SourceFile
from fplint.lint.stubs import modules, optimizers, options
from fplint.lint.symbolic.callables import Call, LexicalScope, UserClass, UserFunction
from fplint.lint.symbolic.context import Context, Root, Scenario
from fplint.lint.symbolic.machine import ImportUse, Machine
from fplint.lint.symbolic.values import Obj, Ref, Value

_HANDLERS = {**expressions.HANDLERS, cst.Call: calls.evaluate_call}
_MAX_INSTANCES = 3  # of one class, on which its uncalled methods are tried


class Interpreter(Machine):
    execute = statements.execute
    call = calls.call
    call_method = calls.call_method
    attribute = attributes.get_attribute
    set_attribute = attributes.set_attribute
    assign = assignments.assign

    def __init__(
        self,
        file: SourceFile,
        linker: Linker | None = None,
        options: Mapping[str, object] = {},
        scenario: Scenario | None = None,
    ) -> None:
        super().__init__(file, options, scenario)
        self.unfollowed: list[tuple[Ref, ImportUse, Sequence[Value]]] = []  # what a linker would have been asked
        self._files = ImportedFiles(self, linker) if linker else None

    def evaluate(self, node: cst.BaseExpression) -> Value:
        handler = _HANDLERS.get(type(node))
        return handler(self, node) if handler else self.unknown()

    def follow(self, imported: Ref, use: ImportUse, args: Sequence[Value] = ()) -> Value | None:
        if imported.name.partition(".")[0] in NOT_FIRST_PARTY:
            return None
        self.unfollowed.append((imported, use, args))
        return self._files.follow(imported, use, args) if self._files else None

    def load_global(self, scope: LexicalScope, name: str) -> Value | None:
        return self._files.load(scope, name) if self._files else None

    @property
    def live_trace(self) -> list[Value]:
        return [value for value in self.trace if value.context.root.live]


def interpret(m: Interpreter) -> list[Value]:
    """Returns the trace of the module's body, and then of everything in it that nothing calls."""
    m.execute(m.globals.file.module.body)
    optimizers.record_final_weights(m, 0)
    tried: set[tuple[cst.CSTNode, Obj | None]] = set()
    # Callers mostly follow what they call. Where they do not, a later pass repeats what was superseded.
    for _ in range(4):
        before = len(tried)
        for node, definition in reversed(list(m.definitions.items())):
            if not definition.root.live:
                continue
            if isinstance(definition, UserClass):
                _try_class(m, node, definition, tried)
            elif not definition.cls and not was_called(m, definition) and (node, None) not in tried:
                tried.add((node, None))
                for kwargs in options.parametrized_arguments(definition):
                    _try_function(m, definition, None, kwargs)
        if len(tried) == before:
            break
    return m.live_trace


def was_called(m: Machine, function: UserFunction) -> bool:
    return any(root.live for root in m.callers.get(function.definition, ()))


def begin_root(m: Machine, owner: Root | None, entry: bool = False) -> Root:
    for slots, key, old in reversed(m.undo_after_root):
        slots.restore(key, old)
    m.undo_after_root.clear()
    root = Root(m.tick(), owner, entry)
    m.context = Context(root, {})
    return root


def _try_function(m: Machine, function: UserFunction, instance: Obj | None, kwargs: dict[str, Value]) -> None:
    root = begin_root(m, instance.context.root if instance else function.root, function.definition in m.launched)
    start = len(m.trace)
    m.trial_runs.pop(function.definition, None)
    given: tuple[Value, ...] = ()
    if instance and instance.cls and function.binding != "staticmethod":
        given = (instance.cls if function.binding == "classmethod" else instance,)
    if instance and instance.cls and any(base.endswith("autograd.Function") for base in instance.cls.external_bases):
        m.context = m.context._replace(grad=False)
    root.result = m.resolve(functions.invoke(m, function, Call(function.name, given, kwargs, None)))
    m.trial_runs[function.definition] = root
    optimizers.record_final_weights(m, start)


def _try_class(m: Machine, node: cst.CSTNode, cls: UserClass, tried: set[tuple[cst.CSTNode, Obj | None]]) -> None:
    methods = _methods(cls)
    instances = _distinct_instances(m, cls)
    if not instances and (node, None) not in tried and not all(was_called(m, f) for f in methods if f.cls is cls):
        tried.add((node, None))
        root, start = begin_root(m, cls.root), len(m.trace)
        instances = [functions.instantiate(m, cls, Call(cls.name, (), {}, None))]
        if isinstance(constructor := cls.slots.get("__init__"), UserFunction):
            m.trial_runs[constructor.definition] = root
        optimizers.record_final_weights(m, start)
    for method in methods:
        if method.name == "__init__" or was_called(m, method):
            continue
        for instance in instances:
            if (method.definition, instance) not in tried:
                tried.add((method.definition, instance))
                for kwargs in options.parametrized_arguments(method):
                    _try_function(m, method, instance, kwargs)


def _methods(cls: UserClass) -> list[UserFunction]:
    """Returns the methods that set up first, then the public ones, which are likely to call the rest."""
    members = {name: member for ancestor in reversed(cls.method_order) for name, member in ancestor.slots.items()}
    first = ("setUpClass", "setUp", "setup", "setup_method", "training_step", "__call__", "forward")
    methods = [member for member in members.values() if isinstance(member, UserFunction)]
    return sorted(methods, key=lambda f: (first.index(f.name) if f.name in first else len(first), f.name[0] == "_"))


def _distinct_instances(m: Machine, cls: UserClass) -> list[Obj]:
    by_dtype: dict[str | None, Obj] = {}
    for instance in cls.instances:
        if instance.context.root.live:
            weights = modules.weights_of(m, instance)
            by_dtype.setdefault(weights.dtype if weights else None, instance)
    return list(by_dtype.values())[:_MAX_INSTANCES]
