"""Finds defaults that are declared away from their use: in command lines, dataclasses and test parameters."""

from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic import events
from fplint.lint.symbolic.callables import Call, UserClass, UserFunction
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Const, DType, Number, Obj, Ref, Seq, Value, as_list, items_of

_MAX_CASES = 4


def _option(m: Machine, call: Call) -> tuple[str, Value] | None:
    """Returns the name and the default of an option of argparse or click."""
    flags = [arg.text for arg in call.args if arg.text]
    dest = call.kwargs.get("dest")
    name = (dest and dest.text) or next((flag for flag in flags if flag.startswith("--")), flags[0] if flags else None)
    if name is None:
        return None
    action, converter = call.kwargs.get("action"), call.kwargs.get("type")
    default = call.kwargs.get("default")
    if default is None and (action is not None or "is_flag" in call.kwargs):
        switch = {"store_true": False, "store_false": True}.get(action.text or "") if action else False
        default = None if switch is None else Const(switch, call.site)
    is_plain = converter is None or (isinstance(converter, Ref) and converter.name.startswith("builtins."))
    if default is not None and default.text is not None and converter is not None:
        if isinstance(converter, UserFunction) or (isinstance(converter, Ref) and converter.name == "builtins.float"):
            default = m.resolve(m.call(converter, Call("", (default,), {}, call.site)))
        elif not is_plain and call.op == "add_argument":
            default = None
    if default is None and isinstance(converter, Ref) and converter.name in ("builtins.int", "builtins.float"):
        default = Number(integral=converter.name == "builtins.int")
    name = name.partition("/")[0].lstrip("-").replace("-", "_")
    for choice in items_of(call.kwargs.get("choices")):
        if default is None or choice.text != default.text:
            m.switches.note_value(name, choice)
    return name, m.option(name, (default or m.unknown()).as_default())


@function("argparse configargparse", "ArgumentParser")
def _parser(m: Machine, call: Call) -> Value:
    parser = m.unknown("parser")
    for parent in items_of(call.kwargs.get("parents")):
        parser.slots.update(getattr(m.resolve(parent), "slots", {}))
    return parser


@method("parser", "add_argument")
def _add_argument(m: Machine, parser: Obj, call: Call) -> Value:
    if option := _option(m, call):
        parser.slots.setdefault(*option)
    return m.unknown()


@method("parser", "set_defaults")
def _set_defaults(m: Machine, parser: Obj, call: Call) -> Value:
    parser.slots.update({name: m.option(name, value.as_default()) for name, value in call.kwargs.items()})
    return m.unknown()


@method("parser", "parse_args parse_known_args")
def _parse(m: Machine, parser: Obj, call: Call) -> Value:
    m.emit(events.ScriptWork(), call.site)
    parsed = m.unknown()
    parsed.slots.update(parser.slots)
    return parsed if call.op == "parse_args" else Seq([parsed, m.unknown()])


@function("argparse types", "Namespace SimpleNamespace")
def _namespace(m: Machine, call: Call) -> Value:
    namespace = m.unknown()
    namespace.slots.update({name: value.as_default() for name, value in call.kwargs.items()})
    return namespace


@function("os", "getenv get")
def _environment(m: Machine, call: Call) -> Value | None:
    name, default = call.argument(0, "key"), call.argument(1, "default")
    usual = default.as_default() if isinstance(default, Const) and default.text else m.unknown()
    return m.option(name.text, usual) if name and name.text else usual


@function("click", "option")
def _click_option(m: Machine, call: Call) -> Value:
    decorator = m.unknown("manager", "option")
    if option := _option(m, call):
        decorator.slots.setdefault(*option)
    return decorator


def option_default(callee: UserFunction, name: str) -> Value | None:
    options = (each for each in callee.decorators if isinstance(each, Obj) and each.kind == "option")
    return next((each.slots[name] for each in options if name in each.slots), None)


@function("dataclasses attr attrs pydantic", "field Field")
def _field(m: Machine, call: Call) -> Value:
    made, factory = m.unknown(kind="field"), call.kwargs.get("default_factory")
    default = m.call(factory, Call("", (), {}, call.site)) if factory else call.kwargs.get("default")
    made.slots["default"] = (default or m.unknown()).as_default()
    return made


@function("tyro simple_parsing draccus pyrallis", "cli parse")
def _from_command_line(m: Machine, call: Call) -> Value | None:
    m.emit(events.ScriptWork(), call.site)
    target = call.argument(0, "config_class")
    return m.call(target, Call("", (), {}, None)) if isinstance(target, UserClass | UserFunction) else None


@function("transformers trl", "HfArgumentParser TrlParser")
def _dataclass_parser(m: Machine, call: Call) -> Value:
    return m.construct("dataclass_parser", call)


@method("dataclass_parser", "parse_args_into_dataclasses parse_args_and_config")
def _parse_dataclasses(m: Machine, parser: Obj, call: Call) -> Value:
    m.emit(events.ScriptWork(), call.site)
    items = as_list(parser.argument(0) or m.unknown())
    return Seq([m.call(each, Call("", (), {}, None)) if isinstance(each, UserClass) else m.unknown() for each in items])


@function("pytest", "parametrize")
def _parametrize(m: Machine, call: Call) -> Value:
    return m.construct("manager", call)


def parametrized_arguments(test: UserFunction) -> list[dict[str, Value]]:
    """Returns the arguments of each run of a test that is parametrized by dtype."""
    for decorator in test.decorators:
        if isinstance(decorator, Obj) and decorator.kind == "parametrize" and len(decorator.args) == 2:
            names, cases = decorator.args
            keys = [name.strip() for name in (names.text or "").split(",")]
            rows = [as_list(row) for row in cases.items] if isinstance(cases, Seq) else []
            if any(isinstance(value, DType) for row in rows for value in row):
                return [dict(zip(keys, row, strict=False)) for row in rows[:_MAX_CASES]]
    return [{}]
