"""Runs a file's models from their `forward`, as if they were cast to half precision or under autocast."""

from collections.abc import Iterator

from fplint.lint.interpreter import functions, seeds
from fplint.lint.interpreter.driver import Interpreter, begin_root, was_called
from fplint.lint.stubs import modules
from fplint.lint.symbolic.callables import Call, UserClass, UserFunction
from fplint.lint.symbolic.context import Autocast, Context, Root, Scenario
from fplint.lint.symbolic.dtypes import DTypeInfo, Seed
from fplint.lint.symbolic.values import Obj


def interpret_scenario(m: Interpreter, scenario: Scenario) -> None:
    """Runs each model that no other in the file calls."""
    m.context = Context(Root(superseded=True), {})
    m.execute(m.globals.file.module.body)
    classes = [each for each in _own_definitions(m) if isinstance(each, UserClass)]
    for cls in classes:
        for method in _entries(cls):
            if not was_called(m, method):
                m.trial_runs[method.definition] = _run(m, scenario, method, _instance(m, scenario, cls))
    if scenario.under_autocast:
        return  # autocast covers `forward` alone, whereas a cast reaches every method
    for cls in filter(_is_model, classes):
        for method in _uncalled_methods(m, cls):
            if not method.binding and not method.name.startswith("_"):
                _run(m, scenario, method, _instance(m, scenario, cls))


def probe_functions(m: Interpreter, scenario: Scenario, *, with_methods: bool) -> None:
    """Runs the functions that no model has called on a half input, to see which would go wrong."""
    own = _own_definitions(m)
    uncalled = [each for each in own if isinstance(each, UserFunction) and not was_called(m, each)]
    for function in filter(seeds.main_input, uncalled):
        _run(m, scenario, function, None, is_probe=True)
    if with_methods and not scenario.under_autocast:
        for cls in own:
            if isinstance(cls, UserClass) and not _is_model(cls):
                for method in _uncalled_methods(m, cls):
                    _run(m, scenario, method, _bare_instance(m, cls), is_probe=True)


def _own_definitions(m: Interpreter) -> list[UserClass | UserFunction]:
    """Returns the file's top-level definitions, the last first, since callers mostly follow what they call."""
    return [each for each in reversed(m.definitions.values()) if _is_top_level(m, each)]


def _is_model(cls: UserClass) -> bool:
    return bool(cls.find("forward") and _entries(cls))


def _uncalled_methods(m: Interpreter, cls: UserClass) -> Iterator[UserFunction]:
    return (each for each in list(cls.slots.values()) if isinstance(each, UserFunction) and not was_called(m, each))


def _bare_instance(m: Interpreter, cls: UserClass) -> Obj:
    instance = m.unknown()
    instance.cls = cls
    return instance


def _is_top_level(m: Interpreter, definition: UserClass | UserFunction) -> bool:
    is_own = isinstance(definition, UserFunction) or (definition.site and definition.site.file is m.globals.file)
    return bool(is_own) and m.load(m.globals.slots, definition.name) is definition


def _entries(cls: UserClass) -> list[UserFunction]:
    """Returns the methods that a scenario starts from."""
    if any(base.endswith("Function") for base in cls.external_bases):
        return []
    found = (cls.find(name) for name in ("training_step", "__call__", "forward"))
    is_module = bool(cls.external_bases)
    return [
        each
        for each in found
        if isinstance(each, UserFunction) and (seeds.is_processor(each) if each.name == "__call__" else is_module)
    ]


def _instance(m: Interpreter, scenario: Scenario, cls: UserClass) -> Obj:
    """Returns an instance that a model of this file has built, with its real arguments, or else a new one."""
    instance = next((each for each in cls.instances if each.context.root.live), None)
    if instance is None:
        begin_root(m, None)
        instance = functions.instantiate(m, cls, Call(cls.name, (), {}, None))
        if not scenario.under_autocast:
            modules.seed(m, instance, scenario.dtype)
    return instance


def _run(
    m: Interpreter, scenario: Scenario, function: UserFunction, instance: Obj | None, is_probe: bool = False
) -> Root:
    root = begin_root(m, None)
    root.is_probe = is_probe
    if scenario.under_autocast:
        m.context = m.context._replace(autocast=Autocast(True, DTypeInfo(scenario.dtype, seed=Seed("autocast", True))))
    given = (instance,) if instance and function.binding != "staticmethod" else ()
    functions.invoke(m, function, Call(function.name, given, {}, None))
    return root
