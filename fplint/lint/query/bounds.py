"""Bounds a value by interval arithmetic. Rules use this to stay silent, so it leans towards small bounds."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from fplint.lint.query.graph import MOVES, ancestors, is_hyperparameter, origin, same_value, selecting_test, squared
from fplint.lint.stubs.table import MATMULS
from fplint.lint.symbolic.dtypes import BOOL
from fplint.lint.symbolic.values import Seq, Value, is_none

INF = math.inf


class Bounds(NamedTuple):
    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


ANY, UNIT, SIGNED_UNIT, POSITIVE = Bounds(-INF, INF), Bounds(0, 1), Bounds(-1, 1), Bounds(0, INF)
_FIXED = {
    **dict.fromkeys(("sigmoid", "softmax", "rand", "eye", "one_hot"), UNIT),
    **dict.fromkeys(("tanh", "sin", "cos", "normalize", "cosine_similarity", "sign", "erf", "hardtanh"), SIGNED_UNIT),
    **dict.fromkeys(("log_softmax", "logsigmoid"), Bounds(-INF, 0)),
    **dict.fromkeys(("norm", "vector_norm", "var", "std", "cdist", "pairwise_distance", "softplus"), POSITIVE),
    **dict.fromkeys(("mse_loss", "l1_loss", "cross_entropy", "binary_cross_entropy_with_logits", "rsqrt"), POSITIVE),
    **dict.fromkeys(("randn", "normal", "layer_norm", "rms_norm"), Bounds(-8, 8)),
    **dict.fromkeys(("acos", "asin", "atan", "atan2"), Bounds(-4, 4)),
    "zeros": Bounds(0, 0),
    "ones": Bounds(1, 1),
}
_SAME = MOVES | {"mean", "max", "min", "amax", "amin", "tensor", "topk", "sort", "dropout", "cat", "stack"}
_SAME |= {"nan_to_num"}
_MAXIMA = frozenset({"max", "amax", "maximum", "logsumexp", "cummax", "topk", "logaddexp"})


def bounds(value: Value, depth: int = 9) -> Bounds:
    op, args = value.op, value.args
    if value.number is not None:
        return ANY if math.isnan(value.number) else Bounds(value.number, value.number)
    if op in _FIXED or value.dtype == BOOL:
        return _FIXED.get(op, UNIT)
    if isinstance(value, Seq) and value.items and depth:
        return _union(bounds(item, depth - 3) for item in value.items[:8]) if depth > 2 else ANY
    if not depth or not args:
        return ANY
    if op in ("arange", "linspace", "randint"):
        return _of_range(value)
    if _is_cosine(value):
        return SIGNED_UNIT
    first = bounds(args[0], depth - 1)
    if test := selecting_test(value):
        relation, limit = test
        return Bounds(
            limit if relation in ("gt", "ge") else first.low, limit if relation in ("lt", "le") else first.high
        )
    if op in _SAME and not (value.is_scalar and len(args) > 1):
        return first
    if squared(value):
        return Bounds(0, first.magnitude * first.magnitude)
    if op in ("add", "sub", "mul", "div", "maximum", "minimum", "either", "min", "max") and len(args) == 2:
        return _of_pair(value, first, bounds(args[1], depth - 1))
    if op == "clamp":
        low, high = value.argument(1, "min", "a_min"), value.argument(2, "max", "a_max")
        # A limit that is not known is taken to be 1 in size, since nobody clamps to a value that overflows.
        floor = -INF if is_none(low) else _number_or(low, -1)
        ceiling = INF if is_none(high) else _number_or(high, 1)
        return Bounds(min(max(first.low, floor), ceiling), max(min(first.high, ceiling), floor))
    if op in ("masked_fill", "setitem", "where") and len(args) == 3:
        return _union([bounds(args[1], depth - 1) if op == "where" else first, bounds(args[2], depth - 1)])
    return _of_one(op, first)


def _number_or(value: Value | None, unknown: float) -> float:
    return unknown if value is None or value.number is None else value.number


def _union(all_bounds: Iterable[Bounds]) -> Bounds:
    lows, highs = zip(*all_bounds, strict=True)
    return Bounds(min(lows), max(highs))


def _of_range(value: Value) -> Bounds:
    ends = [arg for arg in value.args if not isinstance(arg, Seq)][:2]
    ends += [value.kwargs[name] for name in ("start", "end", "high") if name in value.kwargs]
    numbers = [_number_or(end, INF) for end in ends] or [INF]
    return Bounds(min(numbers) if len(numbers) > 1 and min(numbers) < INF else 0, max(numbers))


def _of_one(op: str, operand: Bounds) -> Bounds:
    low, high = operand
    if op == "neg":
        return Bounds(-high, -low)
    if op in ("abs", "relu"):
        return Bounds(max(low, 0), operand.magnitude if op == "abs" else max(high, 0))
    if op == "reciprocal" and low >= 0:
        return POSITIVE
    if op == "sqrt":
        return Bounds(math.sqrt(max(low, 0)), math.sqrt(max(high, 0)))
    if op == "exp":
        return Bounds(math.exp(min(low, 700)), math.exp(high) if high < 700 else INF)
    if op in ("log", "log1p", "log2", "log10"):  # of a finite float32
        return Bounds(-INF, 0 if high <= 1 and op != "log1p" else 80)
    if op in ("sum", "cumsum"):
        return Bounds(low if low >= 0 else -INF, high if high <= 0 else INF)
    return ANY


def _of_pair(value: Value, a: Bounds, b: Bounds) -> Bounds:
    op, (left, right) = value.op, value.args
    if op == "sub" and _is_maximum(right):
        return Bounds(-INF, 0)
    is_opposite = any(x.op == "neg" and same_value(x.args[0], y) for x, y in ((left, right), (right, left)))
    if op in ("mul", "minimum") and is_opposite:
        return Bounds(-INF, 0)
    if op in ("add", "sub"):
        b = b if op == "add" else Bounds(-b.high, -b.low)
        low, high = a.low + b.low, a.high + b.high
        return Bounds(-INF if math.isnan(low) else low, INF if math.isnan(high) else high)
    if op == "either":
        return _union([a, b])
    if op not in ("mul", "div"):
        pick = max if op in ("max", "maximum") else min
        return Bounds(pick(a.low, b.low), pick(a.high, b.high))
    if op == "div" and (_is_maximum(right) or _is_unit(value)):
        return SIGNED_UNIT
    # An unknown gain or temperature is taken for a moderate, positive one.
    if _is_gain(right) and not left.is_scalar:
        return a
    if op == "mul" and _is_gain(left) and not right.is_scalar:
        return b
    if op == "div":
        if b.low < 0 < b.high:
            return ANY
        b = Bounds(1 / b.high if b.high else -INF, 1 / b.low if b.low else INF)
    products = [x * y if x and y else 0 for x in a for y in b]
    return Bounds(min(products), max(products))


def _is_gain(value: Value) -> bool:
    if value.number is not None:
        return False
    learned = value.op == "exp" and origin(value.args[0]).op == "parameter"
    return is_hyperparameter(value) or learned or origin(value).op == "parameter"


def _is_maximum(value: Value) -> bool:
    """Returns whether it is the maximum of something, perhaps shifted, scaled, clamped or masked."""
    passes = MOVES | {"add", "mul", "clamp", "where", "masked_fill", "nan_to_num", "setitem", "either", "neg", "abs"}
    return any(each.op in _MAXIMA for each in ancestors(value, passes))


def _is_unit(value: Value) -> bool:
    """Returns whether the rows have length one."""
    value = origin(value)
    if value.op in ("cat", "stack") and isinstance(parts := value.args[0], Seq) and parts.items:
        value = origin(parts.items[0])
    if value.op == "div" and len(value.args) == 2:
        divisor = ancestors(value.args[1], MOVES | {"add", "clamp"})
        return any(each.op in ("norm", "vector_norm", "sqrt") and each.library for each in divisor)
    return value.op == "normalize" or (value.op == "mul" and any(arg.op == "rsqrt" for arg in value.args))


def _is_cosine(value: Value) -> bool:
    """Returns whether this is a product with unit vectors, which almost always has them on the other side too."""
    product = origin(value.args[0]) if value.op == "sum" else value
    is_product = product.op == "mul" if value.op == "sum" else product.op in MATMULS
    return is_product and "layer" not in product.kwargs and any(_is_unit(arg) for arg in product.args)
