"""Applies operators to constants, Python numbers and tensors."""

import operator
from collections.abc import Callable
from typing import Any

from fplint.lint.source import SourceNode
from fplint.lint.stubs import tensors
from fplint.lint.stubs.containers import items_or_unknown
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Const, Map, Number, Obj, Ref, Seq, Tensor, Value

_FOLDS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "mod": operator.mod,
    "pow": lambda a, b: a**b if abs(b) <= 1024 else None,
    "bitwise_left_shift": lambda a, b: a << b if b <= 64 else None,
    "neg": operator.neg,
    "bitwise_not": operator.invert,
}


def constant(value: object, site: SourceNode | None, default: bool = False) -> Value:
    """Returns a number that a float can stand for, or else an unknown one."""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300):
        return Const(value, site, default)
    return Number()


def fold(op: str, function: Callable[..., Any], args: tuple[Value, ...], site: SourceNode | None) -> Value:
    if any(arg.number is None for arg in args):
        whole = all(isinstance(arg.number, int) or (isinstance(arg, Number) and arg.integral) for arg in args)
        result: Value = Number(op, args, integral=whole and op in _FOLDS and op not in ("div", "pow"))
    else:
        try:
            folded = function(*(arg.number for arg in args))
        except (ArithmeticError, TypeError, ValueError):
            return Number()
        result = constant(folded, site, any(isinstance(arg, Const) and arg.default for arg in args))
        result.op, result.args = op, args
    result.site = site
    return result


def as_number(value: Value) -> None:
    """Marks an unknown object that is used as a size as a Python number."""
    if isinstance(value, Obj) and not value.kind and not value.cls:
        value.is_scalar = True


def binary(m: Machine, op: str, a: Value, b: Value, site: SourceNode | None) -> Value:
    if a.half or b.half:
        a, b = m.operand(a), m.operand(b)
    if op == "pow" and b.number == -0.5:
        as_number(a)  # a tensor would use rsqrt; this is the attention scale
    if op in ("mul", "div"):
        for tensor, factor in ((a, b), (b, a)):
            if tensor.half and tensor.library == "torch" and _is_a_scale(factor):
                factor.is_scalar = True
    if a.is_scalar and b.is_scalar:
        return fold(op, _FOLDS[op], (a, b), site) if op in _FOLDS else Number()
    if isinstance(a, Seq) or isinstance(b, Seq):
        return _of_sequences(m, op, a, b)
    if op == "add" and a.text is not None and b.text is not None:
        return Const((a.text + b.text)[:100], site, default=True)
    if any(isinstance(side, Map) or (isinstance(side, Const) and not side.is_scalar) for side in (a, b)):
        return m.unknown()
    if isinstance(a, Ref) and isinstance(b, Ref):
        return m.unknown()
    return tensors.apply(m, Call(op, (a, b), {}, site))


def _is_a_scale(factor: Value) -> bool:
    """Returns whether a factor that may not be a tensor comes from a constructor, `d ** 0.5` or `np.sqrt(d)`."""
    if factor.library == "torch" or factor.op == "call" or not isinstance(factor, Tensor | Obj):
        return False
    call = factor.context.call
    is_root = factor.op == "sqrt" or (factor.op == "pow" and factor.args[-1].number == 0.5)
    return is_root or (call is not None and call.name == "__init__" and not factor.library)


def _of_sequences(m: Machine, op: str, a: Value, b: Value) -> Value:
    if a.library or b.library:
        return m.unknown()
    sides = [side for side in (a, b) if op == "add" or isinstance(side, Seq)]
    items = [item for side in sides for item in items_or_unknown(m, side)[:32]]
    return Seq(items, exact=op == "add" and len(items) < 32 and all(isinstance(s, Seq) and s.exact for s in sides))


def unary(m: Machine, op: str, operand: Value, site: SourceNode | None) -> Value:
    operand = m.operand(operand)
    if operand.is_scalar:
        return fold(op, _FOLDS[op], (operand,), site)
    return tensors.apply(m, Call(op, (operand,), {}, site))


def comparison(m: Machine, op: str, a: Value, b: Value, site: SourceNode | None) -> Value:
    if a.is_scalar and b.is_scalar:
        return m.record(Number(), op, (a, b), site)
    return tensors.apply(m, Call(op, (a, b), {}, site))
