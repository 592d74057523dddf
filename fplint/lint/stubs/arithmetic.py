"""Operators, on constants, Python numbers and tensors."""

import operator
from collections.abc import Callable
from typing import Any

import libcst as cst

from fplint.lint.stubs import tensors
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Call, Const, Map, Number, Obj, Ref, Seq, Tensor, Value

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


def constant(value: object, node: cst.CSTNode | None, default: bool = False) -> Value:
    """A number that a float can stand for, or else an unknown one."""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e300):
        return Const(value, node, default)
    return Number()


def fold(op: str, function: Callable[..., Any], args: tuple[Value, ...], node: cst.CSTNode | None) -> Value:
    if any(arg.number is None for arg in args):
        whole = all(isinstance(arg.number, int) or (isinstance(arg, Number) and arg.integral) for arg in args)
        result: Value = Number(op, args, integral=whole and op in _FOLDS and op not in ("div", "pow"))
    else:
        try:
            folded = function(*(arg.number for arg in args))
        except (ArithmeticError, TypeError, ValueError):
            return Number()
        result = constant(folded, node, any(isinstance(arg, Const) and arg.default for arg in args))
        result.op, result.args = op, args
    result.node = node
    return result


def as_number(value: Value) -> None:
    """An unknown thing that is used as a size is a Python number."""
    if isinstance(value, Obj) and not value.kind and not value.cls:
        value.is_scalar = True


def binary(m: Machine, op: str, a: Value, b: Value, node: cst.CSTNode | None) -> Value:
    if op == "pow" and b.number == -0.5:
        as_number(a)  # a tensor would use rsqrt; this is the attention scale
    if op in ("mul", "div"):
        for tensor, factor in ((a, b), (b, a)):
            if tensor.half and tensor.library == "torch" and _is_a_scale(factor):
                factor.is_scalar = True
    if a.is_scalar and b.is_scalar:
        return fold(op, _FOLDS[op], (a, b), node) if op in _FOLDS else Number()
    if isinstance(a, Seq) or isinstance(b, Seq):
        return _of_sequences(m, op, a, b)
    if op == "add" and a.text is not None and b.text is not None:
        return Const((a.text + b.text)[:100], node, default=True)
    if any(isinstance(side, Map) or (isinstance(side, Const) and not side.is_scalar) for side in (a, b)):
        return m.unknown()
    if isinstance(a, Ref) and isinstance(b, Ref):
        return m.unknown()
    return tensors.apply(m, Call(op, (a, b), {}, node))


def _is_a_scale(factor: Value) -> bool:
    """Not known to be a tensor, and given to a constructor or worked out as `d ** 0.5` or `np.sqrt(d)`."""
    if factor.library == "torch" or factor.op == "call" or not isinstance(factor, Tensor | Obj):
        return False
    call = factor.context.call
    is_root = factor.op == "sqrt" or (factor.op == "pow" and factor.args[-1].number == 0.5)
    return is_root or (call is not None and call.name == "__init__" and not factor.library)


def _of_sequences(m: Machine, op: str, a: Value, b: Value) -> Value:
    if a.library or b.library:
        return m.unknown()
    sides = [side for side in (a, b) if op == "add" or isinstance(side, Seq)]
    items = [item for side in sides for item in (side.items[:32] if isinstance(side, Seq) else [m.unknown()])]
    return Seq(items, exact=op == "add" and len(items) < 32 and all(isinstance(s, Seq) and s.exact for s in sides))


def unary(m: Machine, op: str, operand: Value, node: cst.CSTNode | None) -> Value:
    if operand.is_scalar:
        return fold(op, _FOLDS[op], (operand,), node)
    return tensors.apply(m, Call(op, (operand,), {}, node))


def comparison(m: Machine, op: str, a: Value, b: Value, node: cst.CSTNode | None) -> Value:
    if a.is_scalar and b.is_scalar:
        return m.record(Number(), op, (a, b), node)
    return tensors.apply(m, Call(op, (a, b), {}, node))
