"""Collects the values of options that would switch half precision on, so that the file can be run again with each."""

from fplint.lint.source import SourceNode
from fplint.lint.symbolic.dtypes import spelled_half
from fplint.lint.symbolic.values import Choice, Const, Obj, Value, named_dtype

Switch = tuple[tuple[str, object], ...]  # each option's name and value


class Switches(dict[Switch, SourceNode | None]):
    """This maps each switch to a place in the code that shows what it does."""

    def note_choice(self, choice: Choice) -> None:
        """Notes the options that would take a choice's half-precision side, unless the defaults take it already."""
        then, otherwise = half_site(choice.then), half_site(choice.otherwise)
        test, wanted = choice.test, then is not None
        is_half_anyway = then and otherwise and test.outcome is None
        if (then or otherwise) and test.outcome is not wanted and not is_half_anyway:
            self.note_test(test.subject, wanted == test.positive, then or otherwise)

    def note_test(self, test: Value, outcome: bool, site: SourceNode | None) -> None:
        if switch := _options_for(test, outcome):
            self.setdefault(switch, site)

    def note_value(self, option: str, value: Value) -> None:
        """Notes a value that an option is compared with or may take, if it is spelled like a half dtype."""
        if option and value.text and spelled_half(value.text):
            self.setdefault(((option, value.text),), value.site)


def half_site(value: Value) -> SourceNode | None:
    """Returns where a half dtype is named, a tensor is cast to one, or an autocast region is made."""
    if isinstance(value, Obj):
        return value.site if value.kind == "autocast" else None
    precision = named_dtype(value) or (value.precision if value.op == "cast" else None)
    return precision.site if precision and precision.is_half else None


def _options_for(test: Value, outcome: bool) -> Switch:
    """Returns values of options that give the test this outcome, as far as options decide it."""
    if test.option:
        is_flag = not isinstance(test, Const) or test.value is None or isinstance(test.value, int)
        return ((test.option, outcome),) if is_flag else ()
    if test.op == "not":
        return _options_for(test.args[0], not outcome)
    if test.op in ("and", "or"):
        parts = [part for arg in test.args if (part := _options_for(arg, outcome))]
        return sum(parts if (test.op == "and") == outcome else parts[:1], ())
    if test.op == "eq" and outcome and test.args[0].option and isinstance(test.args[1], Const):
        return ((test.args[0].option, test.args[1].value),)
    return ()
