"""Tells results that arithmetic has rounded from exact values, for the rules on comparisons."""

import math
from collections.abc import Sequence

from fplint.lint.query.graph import MOVES, ancestors, consumers, data_of, is_whole, origin, same_value
from fplint.lint.query.program import Program
from fplint.lint.stubs.factories import RANDOM
from fplint.lint.stubs.table import CONVOLUTIONS, GROUPS, LOSSES, MATMULS, MAX_POOLS, DTypeRule
from fplint.lint.symbolic.dtypes import BOOL, FLOATS, INT
from fplint.lint.symbolic.events import Assertion
from fplint.lint.symbolic.values import Obj, Seq, Tensor, Value

# These return some of their operand's elements, or their negations, so they never round.
PICKS = MOVES | MAX_POOLS | {"max", "min", "amax", "amin", "topk", "sort", "median", "kthvalue", "cummax", "unique"}
PICKS |= {"abs", "neg", "pad"}
_MERGES = {"maximum", "minimum", "clamp", "where", "masked_fill", "cat", "stack", "relu", "either", "setitem"}
# These round their result, unless the operands are simple enough.
COMBINES = MATMULS | CONVOLUTIONS | {"add", "sub", "mul", "div", "pow", "sum", "mean", "cumsum", "prod", "cumprod"}
COMBINES |= {"var", "std", "norm", "vector_norm", "outer", "square", "sqrt", "lerp", "cdist", "index_add"}
COMBINES |= {"dot", "mse_loss", "l1_loss"}
_ALWAYS_ROUND = GROUPS[DTypeRule.FLOATING] | LOSSES | {"fft"}
_ALWAYS_ROUND = (_ALWAYS_ROUND | {"linspace", "linalg", "cosine_similarity", "scaled_dot_product_attention"}) - COMBINES
_ALWAYS_ROUND -= {"interpolate", "log2", "exp2"}  # often exact
UNCHANGED = frozenset({"clone", "detach", "contiguous", "cast", "cpu", "numpy", "item", "copy", "dropout"})


def is_inexact(number: float | None) -> bool:
    """Returns whether float32 has to round this literal."""
    if number is None or not math.isfinite(number):
        return False
    numerator, denominator = number.as_integer_ratio()
    return denominator > 1 and abs(numerator) >= 2**24


def literals(value: Value) -> list[float] | None:
    """Returns the numbers of a literal, or of a tensor or list that is written out."""
    value = origin(value)
    if value.op in ("ones", "zeros", "eye"):
        return [0 if value.op == "zeros" else 1]
    if data := data_of(value):
        return literals(data)
    if isinstance(value, Seq) and value.items:
        rows = [literals(item) for item in value.items[:16]]
        return None if None in rows else [number for row in rows for number in row or ()]
    return None if value.number is None else [value.number]


def _has_arbitrary_digits(value: Value, depth: int) -> bool:
    """Returns whether it holds arbitrary fractions, so that arithmetic on it rounds."""
    value = origin(value, PICKS | {"relu", "clamp", "dropout"})
    if (numbers := literals(value)) is not None:
        return any(map(is_inexact, numbers))
    if isinstance(value, Seq):
        return bool(depth) and any(_has_arbitrary_digits(item, depth - 1) for item in value.items[:4])
    if value.op in ("cat", "stack"):
        return bool(depth) and _has_arbitrary_digits(value.args[0], depth - 1)
    return value.op in RANDOM or value.op == "parameter" or is_computed(value, depth)


def is_computed(value: Value, depth: int = 6) -> bool:
    """Returns whether it is a float that arithmetic has rounded, and not a mask, index, setting or stored data."""
    value = origin(value, PICKS | {"relu", "dropout"})
    if not isinstance(value, Tensor) or not value.library or value.dtype in (INT, BOOL) or not depth:
        return False
    if value.op in ("cat", "stack") and isinstance(parts := value.args[0], Seq):
        return any(is_computed(part, depth - 1) for part in parts.items[:4])
    if value.op in ("arange", "linspace"):
        return has_inexact_steps(value)
    if value.op in _ALWAYS_ROUND or value.op == "forward":
        if value.args and value.op not in ("linalg", "fft") and literals(value.args[0]) == [0]:
            return False  # exp(0), or the softmax of zeros
        return value.op != "forward" or any(_has_arbitrary_digits(arg, depth - 1) for arg in value.args[1:])
    if value.op not in COMBINES:
        return False
    tensors = [arg for arg in value.args if not _is_power_of_two(arg) and arg.dtype != BOOL]
    if value.op in ("mul", "div") and len(tensors) == 1 and (value.op == "mul" or tensors[0] is value.args[0]):
        return is_computed(tensors[0], depth - 1)
    data = origin(value.args[0])
    if value.op == "div" and data.op in ("clamp", "minimum", "maximum") and picks_from(*value.args[:2]):
        return False  # exactly 1 where nothing was clipped
    is_normalised = value.op == "div" and origin(value.args[-1]).op in ("sum", "norm", "vector_norm", "std", "sqrt")
    if is_normalised and not is_whole(value.args[0]):
        return True
    if value.op in ("norm", "vector_norm") and len(value.args) == 1 and not {"p", "ord"} & {*value.kwargs}:
        return data.op == "input" or isinstance(data, Obj) or _has_arbitrary_digits(data, depth - 1)  # a square root
    if value.op in ("sum", "cumsum", "mean") and data.op == "tensor" and data.dtype in FLOATS and not is_whole(data):
        return literals(data) is None or _has_arbitrary_digits(data, depth - 1)  # a total of a caller's numbers
    return any(_has_arbitrary_digits(arg, depth - 1) or _is_shares(arg) for arg in value.args)


def _is_shares(value: Value) -> bool:
    """Returns whether this is `counts / counts.sum()`, whose elements need not add up to exactly 1."""
    value = origin(value)
    return value.op == "div" and bool(value.library) and origin(value.args[-1]).op == "sum"


def _is_power_of_two(value: Value) -> bool:
    return value.number is not None and math.isfinite(value.number) and abs(math.frexp(value.number)[0]) in (0, 0.5)


def has_inexact_steps(value: Value) -> bool:
    numbers = [arg.number for arg in value.args[:3]]
    if value.op == "arange":
        return any(map(is_inexact, numbers))
    if len(numbers) < 3 or None in numbers:
        return True
    start, end, count = (number or 0 for number in numbers)
    return is_inexact((end - start) / max(count - 1, 1))


def is_arithmetic(value: Value) -> bool:
    value = origin(value)
    return bool(value.library) and value.op in COMBINES and not all(is_whole(arg) for arg in value.args[:2])


def picks_from(a: Value, b: Value) -> bool:
    """Returns whether both are elements of one tensor, such as a value and its maximum."""

    def sources(value: Value) -> Sequence[Value]:
        found = ancestors(value, PICKS | _MERGES)
        return [each for each in found if isinstance(each, Tensor | Obj) and each.dtype not in (INT, BOOL)][:12]

    return any(x is y or (x.op not in PICKS and same_value(x, y)) for x in sources(a) for y in sources(b))


def is_same_computation(a: Value, b: Value, depth: int = 6) -> bool:
    """Returns whether both run the same operations, on whatever inputs: a test of determinism or of a round trip."""
    a, b = origin(a, UNCHANGED), origin(b, UNCHANGED)
    if a is b or not depth or not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return True
    if a.op in (*RANDOM, "parameter", "tensor", "input") and b.op in (*RANDOM, "parameter", "tensor", "input"):
        return True
    if a.op != b.op or {a.library, b.library} == {"torch", "numpy"}:
        return False
    return all(is_same_computation(x, y, depth - 1) for x, y in zip(a.args, b.args, strict=False))


def expects_difference(program: Program, comparison: Value) -> bool:
    """Returns whether the comparison is asserted to fail, as in `assert not torch.equal(a, b)`."""
    for user in consumers(program, comparison, {"all", "any", "item"}):
        if isinstance(user, Assertion):
            return (user.claim.op == "not") != (comparison.op == "ne")
    return False
