"""Evaluates expressions other than calls."""

import builtins
from collections.abc import Callable
from typing import Any

import libcst as cst

from fplint.lint.interpreter.definitions import define_lambda
from fplint.lint.interpreter.loops import comprehension
from fplint.lint.stubs import arithmetic, table
from fplint.lint.stubs.containers import get_item, items_or_unknown, key_of
from fplint.lint.symbolic import events
from fplint.lint.symbolic.callables import LexicalScope
from fplint.lint.symbolic.conditions import compare, condition_of, negation, run_assuming
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import NONE, OTHERS, Const, Map, Number, Ref, Seq, Value

# By the name of libcst's class for the operator.
BINARY = {
    "Add": "add",
    "Subtract": "sub",
    "Multiply": "mul",
    "Divide": "div",
    "FloorDivide": "floor_divide",
    "Modulo": "mod",
    "Power": "pow",
    "MatrixMultiply": "matmul",
    "BitAnd": "bitwise_and",
    "BitOr": "bitwise_or",
    "BitXor": "bitwise_xor",
    "LeftShift": "bitwise_left_shift",
    "RightShift": "bitwise_right_shift",
}
_COMPARISONS = {
    cst.Equal: ("eq", False),
    cst.NotEqual: ("eq", True),
    cst.Is: ("is", False),
    cst.IsNot: ("is", True),
    cst.In: ("in", False),
    cst.NotIn: ("in", True),
    cst.LessThan: ("lt", False),
    cst.LessThanEqual: ("le", False),
    cst.GreaterThan: ("gt", False),
    cst.GreaterThanEqual: ("ge", False),
}
_KEYWORDS = {"True": True, "False": False, "None": None}
_BUILTINS = frozenset(name for name in vars(builtins) if not name.startswith("_"))
_MAX_STRING_LENGTH = 100  # longer ones are prose, and not worth decoding


def _name(m: Machine, node: cst.Name) -> Value:
    name = node.value
    scope: LexicalScope | None = m.frame.scope
    while scope is not None:
        if name in scope.slots:
            return scope.slots[name]
        scope = scope.parent
    if name in _KEYWORDS:
        return Const(_KEYWORDS[name], m.site(node))
    module = m.frame.scope.outermost
    value = m.load_global(module, name)
    if value is None and name in _BUILTINS:
        return Ref(f"builtins.{name}")
    value = module.slots[name] = value or m.unknown()
    return value


def _string(m: Machine, node: cst.SimpleString) -> Value:
    if len(node.value) > _MAX_STRING_LENGTH or "\\" in node.value:
        return m.unknown()
    return Const(node.raw_value, m.site(node))


def _formatted(m: Machine, node: cst.FormattedString) -> Value:
    parts = [
        m.value(part.expression).text if isinstance(part, cst.FormattedStringExpression) else getattr(part, "value", "")
        for part in node.parts
    ]
    if None not in parts:
        return Const("".join(map(str, parts))[:_MAX_STRING_LENGTH], m.site(node), default=True)
    return Const("cuda", m.site(node), default=True) if parts[0] == "cuda:" else m.unknown()


def _number(m: Machine, node: cst.Integer | cst.Float) -> Value:
    try:
        value = int(node.value, 0) if isinstance(node, cst.Integer) else float(node.value)
    except ValueError:  # more digits than Python converts
        return Number()
    return arithmetic.constant(value, m.site(node))


def _sequence(m: Machine, node: cst.Tuple | cst.List | cst.Set) -> Value:
    result = Seq([])
    result.site, result.context = m.site(node), m.context
    for element in node.elements:
        if isinstance(element, cst.StarredElement):
            inner = m.value(element.value)
            result.items += items_or_unknown(m, inner)[:64]
            result.exact &= isinstance(inner, Seq) and inner.exact and len(inner.items) <= 64
        else:
            result.items.append(m.evaluate(element.value))
    return result


def _dict(m: Machine, node: cst.Dict) -> Value:
    result = Map(m.tick())
    for element in node.elements:
        value = m.evaluate(element.value)
        if isinstance(element, cst.DictElement):
            result.slots[key_of(m.value(element.key))] = value
        else:
            result.slots.update(value.slots if isinstance(value, Map) else {OTHERS: m.unknown()})
    return result


def index_of(m: Machine, node: cst.Subscript) -> Value:
    indices: list[Value] = []
    for element in node.slice:
        part = element.slice
        if isinstance(part, cst.Slice):
            index = Value()
            index.op = "slice"
            index.args = tuple([m.value(bound) if bound else NONE for bound in (part.lower, part.upper, part.step)])
            indices.append(index)
        elif isinstance(part, cst.Index):
            indices.append(m.value(part.value))
    return indices[0] if len(indices) == 1 else Seq(indices)


def _binary(m: Machine, node: cst.BinaryOperation) -> Value:
    return arithmetic.binary(
        m, BINARY[type(node.operator).__name__], m.value(node.left), m.value(node.right), m.site(node)
    )


def _unary(m: Machine, node: cst.UnaryOperation) -> Value:
    if isinstance(node.operator, cst.Not):
        return Number("not", (m.evaluate(node.expression),))
    operand = m.value(node.expression)
    if isinstance(node.operator, cst.Plus):
        return operand
    return arithmetic.unary(m, "neg" if isinstance(node.operator, cst.Minus) else "bitwise_not", operand, m.site(node))


def _comparison(m: Machine, node: cst.Comparison) -> Value:
    left = m.evaluate(node.left)
    results = []
    for target in node.comparisons:
        right = m.value(target.comparator)
        op, negated = _COMPARISONS[type(target.operator)]
        result = compare(m, op, left, right)
        if op == "eq" and result is not None and any(side.number != side.number for side in (left, right)):
            result = None  # a comparison with NaN goes into the trace, for FP601
        if result is None:
            result = arithmetic.comparison(m, "ne" if negated else op, m.resolve(left), right, m.site(node))
        elif negated:
            result = Number("not", (result,))
        results.append(result)
        left = right
    return results[0] if len(results) == 1 else Number("and", tuple(results))


def _boolean(m: Machine, node: cst.BooleanOperation) -> Value:
    left = m.evaluate(node.left)
    test, is_or = condition_of(m, left), isinstance(node.operator, cst.Or)
    if test.certain:
        return left if test.outcome == is_or else m.evaluate(node.right)
    right = m.evaluate(node.right)
    is_value = not right.is_scalar or (isinstance(right, Const) and not isinstance(right.value, bool))
    if is_or and is_value and right.op not in table.COMPARISONS and right.op != "attribute":
        return m.choose(test, left, right)  # `given or fallback`
    return Number("or" if is_or else "and", (left, right))


def _conditional(m: Machine, node: cst.IfExp) -> Value:
    test = condition_of(m, m.evaluate(node.test))
    if test.certain:
        return m.evaluate(node.body if test.outcome else node.orelse)
    then, then_writes = run_assuming(m, test, lambda: m.evaluate(node.body))
    otherwise, other_writes = run_assuming(m, negation(test), lambda: m.evaluate(node.orelse))
    m.tested.add(test.key)
    m.join(test, then_writes, other_writes)
    if test.outcome is None and (switched := [side for side in (then, otherwise) if side.option in m.options]):
        return switched[0]  # the path on which the option that this run sets takes effect
    return m.choose(test, then, otherwise)


def _named(m: Machine, node: cst.NamedExpr) -> Value:
    value = m.evaluate(node.value)
    m.assign(node.target, value)
    return value


def _yield(m: Machine, node: cst.Yield) -> Value:
    if isinstance(node.value, cst.From):
        values = items_or_unknown(m, m.value(node.value.item))
    else:
        values = [m.value(node.value) if node.value else NONE]
    m.emit(events.Yield(), m.site(node))
    m.frame.yields += ((m.context, value) for value in values)
    return m.unknown()


HANDLERS: dict[type, Callable[[Machine, Any], Value]] = {
    cst.Name: _name,
    cst.Attribute: lambda m, node: m.attribute(m.value(node.value), node.attr.value, m.site(node)),
    cst.Subscript: lambda m, node: get_item(m, m.value(node.value), index_of(m, node), m.site(node)),
    cst.Integer: _number,
    cst.Float: _number,
    cst.SimpleString: _string,
    cst.FormattedString: _formatted,
    cst.Ellipsis: lambda m, node: Const(..., m.site(node)),
    cst.Tuple: _sequence,
    cst.List: _sequence,
    cst.Set: _sequence,
    cst.Dict: _dict,
    cst.ListComp: comprehension,
    cst.SetComp: comprehension,
    cst.GeneratorExp: comprehension,
    cst.DictComp: comprehension,
    cst.BinaryOperation: _binary,
    cst.UnaryOperation: _unary,
    cst.Comparison: _comparison,
    cst.BooleanOperation: _boolean,
    cst.IfExp: _conditional,
    cst.NamedExpr: _named,
    cst.Lambda: define_lambda,
    cst.Await: lambda m, node: m.evaluate(node.expression),
    cst.Yield: _yield,
}
