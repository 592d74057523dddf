"""Decides conditions, and runs code on the assumption that one holds."""

import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from fplint.lint.symbolic import events
from fplint.lint.symbolic.callables import UserClass, UserFunction
from fplint.lint.symbolic.context import Condition
from fplint.lint.symbolic.dtypes import FLOAT, FLOATS, HALF, HALVES, INT
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.memory import Writes
from fplint.lint.symbolic.values import UNSET, Choice, Const, DType, Map, Number, Obj, Ref, Seq, Value, is_none

T = TypeVar("T")

_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "is": lambda a, b: type(a) is type(b) and a == b,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "in": lambda a, b: a in b,
}
# Operations whose result depends on their operands alone, so that the same test can be recognised twice.
_PURE = frozenset({*_COMPARISONS, "ne", "not", "and", "or", "add", "sub", "mod", "hasattr"})


def _key(value: Value, depth: int = 5) -> Hashable:
    if depth and value.op in _PURE:
        return (value.op, *(_key(arg, depth - 1) for arg in value.args))
    if isinstance(value, Const) and not value.default:
        return ("const", value.value)
    if isinstance(value, DType) and value.named:
        return ("dtype", value.named.dtype)
    return value.name if isinstance(value, Ref) else value


def negation(test: Condition) -> Condition:
    outcome = None if test.outcome is None else not test.outcome
    return Condition(test.key, not test.positive, outcome, test.certain, test.subject)


def condition_of(m: Machine, value: Value) -> Condition:
    if isinstance(value, Choice):
        return _condition_of_choice(m, value)
    if value.op == "not":
        return negation(condition_of(m, value.args[0]))
    if value.op == "ne":
        return negation(condition_of(m, Number("eq", value.args)))
    key = _key(value)
    if key in m.context.path:
        return Condition(key, True, m.context.path[key], True, value)
    if isinstance(value, Const):
        return Condition(key, True, bool(value.value), not value.default, value)
    if value.op in ("and", "or"):
        parts = [condition_of(m, part) for part in value.args]
        decisive = value.op == "or"
        if deciding := [part for part in parts if part.outcome is decisive]:
            return Condition(key, True, decisive, any(part.certain for part in deciding), value)
        if all(part.outcome is not None for part in parts):
            return Condition(key, True, not decisive, all(part.certain for part in parts), value)
    if _is_not_none(value) and not isinstance(value, Seq | Map) and not value.library and not value.is_scalar:
        return Condition(key, True, True, True, value)
    return Condition(key, True, None, False, value)


def _condition_of_choice(m: Machine, choice: Choice) -> Condition:
    if (side := m.side(choice)) is not None:
        return condition_of(m, side)
    if choice in m.context.path:
        return Condition(choice, True, m.context.path[choice], True, choice)
    then, otherwise = condition_of(m, choice.then), condition_of(m, choice.otherwise)
    if then.certain and otherwise.certain:
        if then.outcome == otherwise.outcome:
            return then
        return choice.test if then.outcome else negation(choice.test)
    if choice.test.outcome is None:
        return Condition(choice, True, then.outcome if then.outcome == otherwise.outcome else None, False, choice)
    return Condition(choice, True, (then if choice.test.outcome else otherwise).outcome, False, choice)


def truth(m: Machine, value: Value | None, absent: bool) -> bool | None:
    """Returns whether an argument is true under the defaults, None if that is unknown, or `absent` if not given."""
    return absent if value is None else condition_of(m, value).outcome


def _is_not_none(value: Value) -> bool:
    """Returns whether it is certainly not None."""
    if isinstance(value, Obj):
        return bool(value.kind or value.cls)
    if isinstance(value, DType):
        return value.named is not None
    return isinstance(value, UserFunction | UserClass | Seq | Map) or (value.op != "either" and bool(value.library))


def compare(m: Machine, op: str, a: Value, b: Value) -> Value | None:
    """Returns the outcome of a comparison of plain Python values, or None if it may be one of tensors."""
    if isinstance(a, Choice) and isinstance(b, Const | DType | Seq):
        if (side := m.side(a)) is not None:
            return compare(m, op, side, b)
        then, otherwise = compare(m, op, a.then, b), compare(m, op, a.otherwise, b)
        if then is not None and otherwise is not None:
            return m.choose(a.test, then, otherwise)
    if a is UNSET:
        return Number()
    a, b = m.resolve(a), m.resolve(b)
    if op == "eq" and a.text != b.text:
        m.switches.note_value(a.option, b)
    if op == "in" and isinstance(b, Seq) and b.exact and 0 < len(b.items) <= 8:
        return Number("or", tuple(compare(m, "eq", a, item) or Number() for item in b.items))
    if isinstance(a, Const) and isinstance(b, Const):
        return _compare_constants(op, a, b)
    if op in ("is", "eq") and is_none(b) and _is_not_none(a):
        return Const(False)
    if isinstance(a, DType) and isinstance(b, DType):
        if a.named and a.named.is_half:
            m.emit(events.HalfTested(), None)
        if a.named and b.named and a.named.is_half and b.named.is_half:
            m.emit(events.HalvesToldApart(), None)
        return _compare_dtypes(a, b)
    if op in ("is", "in") or a.text is not None or b.text is not None or DType in (type(a), type(b)):
        return Number(op, (a, b))
    return None


def _compare_constants(op: str, a: Const, b: Const) -> Value | None:
    try:
        result = Const(_COMPARISONS[op](a.value, b.value), default=a.default or b.default)
    except TypeError:
        return Number()
    if result.default:
        result.op, result.args = op, (a, b)
    return result


def _compare_dtypes(a: DType, b: DType) -> Value:
    if a.named and b.named and not a.named.assumed and not b.named.assumed:
        names = {a.named.dtype, b.named.dtype}
        vague = (HALF in names and names <= HALVES) or (FLOAT in names and names <= FLOATS) or names == {INT}
        if not vague:
            return Const(len(names) == 1)
    return Number("eq", (a, b))


def _mentions_dtype(value: Value, depth: int = 4) -> bool:
    if isinstance(value, DType):
        return True
    if value.op == "eq" and all(isinstance(arg, DType) and arg.args for arg in value.args):
        return False  # whether two tensors agree says nothing of what they are
    return bool(depth) and value.op in _PURE and any(_mentions_dtype(arg, depth - 1) for arg in value.args)


def _may_change_dtypes(m: Machine, test: Condition) -> bool:
    """Returns whether dtypes worked out so far may not hold where `test` does."""
    if test.outcome is None:
        return _mentions_dtype(test.subject)
    if test.outcome:
        return False
    # Turning on an option that nothing has consulted yet changes nothing that came before.
    subject = test.subject.args[0] if test.subject.op == "is" else test.subject
    is_off = isinstance(subject, Const) and subject.op == "const" and not subject.value
    return test.key in m.tested or not (is_off or (m.scenario and not _mentions_dtype(test.subject)))


def _implied_by_choice(m: Machine, choice: Choice, outcome: bool) -> list[Condition]:
    """Returns what follows from this truth value of a choice, if it rules out a side that is a constant."""
    sides = ((choice.test, choice.then), (negation(choice.test), choice.otherwise))
    possible = [(test, side) for test, side in sides if not isinstance(side, Const) or bool(side.value) == outcome]
    if len(possible) != 1 or choice.test.outcome is not None:
        return []
    test, side = possible[0]
    return [test, condition_of(m, side) if outcome else negation(condition_of(m, side))]


def assume(m: Machine, test: Condition) -> None:
    """Goes on as if `test` were true."""
    path = dict(m.context.path)
    pending = [test]
    while pending:
        part = pending.pop()
        if part.certain:
            continue
        path[part.key] = part.positive
        if part.subject.op == ("and" if part.positive else "or"):
            inner = [condition_of(m, arg) for arg in part.subject.args]
            pending += inner if part.positive else map(negation, inner)
        elif isinstance(part.subject, Choice):
            pending += _implied_by_choice(m, part.subject, part.positive)
    m.context = m.context._replace(path=path, guard=test if _may_change_dtypes(m, test) else m.context.guard)
    m.frame.tests += (test,)


def run_assuming(m: Machine, test: Condition, run: Callable[[], T]) -> tuple[T, Writes]:
    """Runs as if `test` were true, and returns the result with the writes, which are undone."""

    def assumed() -> T:
        assume(m, test)
        return run()

    tests = m.frame.tests
    result = m.isolated(assumed)
    m.frame.tests = tests
    return result
