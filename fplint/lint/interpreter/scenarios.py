"""Runs a file's models from their `forward`, as if they were cast to half precision or under autocast."""

from fplint.lint.interpreter import functions, seeds
from fplint.lint.interpreter.driver import Interpreter, begin_root, was_called
from fplint.lint.stubs import modules
from fplint.lint.symbolic.callables import Call, UserClass, UserFunction
from fplint.lint.symbolic.context import Autocast, Context, Root, Scenario
from fplint.lint.symbolic.dtypes import DTypeInfo, Seed
from fplint.lint.symbolic.values import Obj, Value


def interpret_scenario(m: Interpreter, scenario: Scenario, *, with_functions: bool) -> list[Value]:
    """Returns the trace of each model that no other in the file calls.

    With `with_functions`, the functions that no model calls are run on a half input too. That shows which of them are
    worth following from their callers in other files, and is never a finding by itself.
    """
    m.context = Context(Root(superseded=True), {})
    m.execute(m.globals.file.module.body)
    own = [each for each in reversed(m.definitions.values()) if _is_top_level(m, each)]
    for cls in own:
        if isinstance(cls, UserClass):
            for method in _entries(cls):
                if not was_called(m, method):
                    _run(m, scenario, method, _instance(m, scenario, cls))
    if not scenario.under_autocast:  # which covers `forward` alone, where a cast reaches every method
        for cls in own:
            if isinstance(cls, UserClass) and cls.find("forward") and _entries(cls):
                _run_other_methods(m, scenario, cls)
    for function in own:
        if not with_functions or not isinstance(function, UserFunction):
            continue
        if seeds.main_input(function) and not was_called(m, function):
            _run(m, scenario, function, None)
    return m.live_trace


def _is_top_level(m: Interpreter, definition: UserClass | UserFunction) -> bool:
    is_own = isinstance(definition, UserFunction) or (definition.site and definition.site.file is m.globals.file)
    return bool(is_own) and m.load(m.globals.slots, definition.name) is definition


def _entries(cls: UserClass) -> list[UserFunction]:
    if any(base.endswith("Function") for base in cls.external_bases):
        return []
    found = (cls.find(name) for name in ("training_step", "__call__", "forward"))
    is_module = bool(cls.external_bases)
    return [
        each
        for each in found
        if isinstance(each, UserFunction) and (seeds.is_processor(each) if each.name == "__call__" else is_module)
    ]


def _run_other_methods(m: Interpreter, scenario: Scenario, cls: UserClass) -> None:
    for method in list(cls.slots.values()):
        is_public = isinstance(method, UserFunction) and not method.binding and not method.name.startswith("_")
        if is_public and isinstance(method, UserFunction) and not was_called(m, method):
            _run(m, scenario, method, _instance(m, scenario, cls))


def _instance(m: Interpreter, scenario: Scenario, cls: UserClass) -> Obj:
    """Returns one that a model of this file has built, with its real arguments, or else a new one."""
    instance = next((each for each in cls.instances if each.context.root.live), None)
    if instance is None:
        begin_root(m, None)
        instance = functions.instantiate(m, cls, Call(cls.name, (), {}, None))
        if not scenario.under_autocast:
            modules.seed(m, instance, scenario.dtype)
    return instance


def _run(m: Interpreter, scenario: Scenario, function: UserFunction, instance: Obj | None) -> None:
    root = begin_root(m, None)
    if scenario.under_autocast:
        m.context = m.context._replace(autocast=Autocast(True, DTypeInfo(scenario.dtype, seed=Seed("autocast"))))
    functions.invoke(m, function, Call(function.name, (instance,) if instance else (), {}, None))
    m.trial_runs[function.definition] = root
