"""Which comparisons are of rounded results."""

import copy
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

from fplint.lint.query.graph import (
    CARRIERS,
    ancestors,
    comes_from,
    constant_of,
    consumers,
    is_whole,
    may_be_double,
    origin,
    same,
)
from fplint.lint.query.program import Program
from fplint.lint.stubs.factories import RANDOM
from fplint.lint.stubs.modules import TRAINABLE
from fplint.lint.stubs.table import CONVOLUTIONS, LOSSES, MATMULS, MAX_POOLS, RESULTS, Result
from fplint.lint.symbolic.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT, Precision
from fplint.lint.symbolic.values import Const, Obj, Seq, Tensor, Value

_PICKS = CARRIERS | MAX_POOLS | {"max", "min", "amax", "amin", "topk", "sort", "median", "kthvalue", "cummax", "unique"}
_PICKS |= {"abs", "neg", "pad"}
_COMBINE = (
    MATMULS | CONVOLUTIONS | {"add", "sub", "mul", "div", "pow", "sum", "mean", "cumsum", "prod", "cumprod", "dot"}
)
_COMBINE |= {"var", "std", "norm", "vector_norm", "outer", "square", "sqrt", "lerp", "cdist", "index_add"}
_COMBINE |= {"mse_loss", "l1_loss"}
_ALWAYS_ROUND = {name for name, result in RESULTS.items() if result is Result.FLOATING} | LOSSES
_ALWAYS_ROUND = (_ALWAYS_ROUND | {"linspace", "linalg", "cosine_similarity", "scaled_dot_product_attention"}) - _COMBINE
_ALWAYS_ROUND -= {"interpolate", "log2", "exp2"}  # often exact
_DEFAULT_TOLERANCES = {
    "allclose": (1e-5, 1e-8),
    "isclose": (1e-5, 1e-8),
    "assert_allclose": (1e-7, 0.0),
    "assert_close": (None, None),  # they follow the dtype
}
_UNCHANGED = frozenset({"clone", "detach", "contiguous", "cast", "cpu", "numpy", "item", "copy", "dropout"})


def is_inexact(number: float | None) -> bool:
    """Whether float32 has to round this literal."""
    if number is None or not math.isfinite(number):
        return False
    ratio = Fraction(number)
    return ratio.denominator > 1 and abs(ratio.numerator) >= 2**24


def literals(value: Value) -> list[float] | None:
    """The numbers of a literal, or of a tensor or list that is written out."""
    value = origin(value)
    if value.op in ("ones", "zeros", "eye"):
        return [0 if value.op == "zeros" else 1]
    if value.op in ("tensor", "full") and value.args:
        return literals(value.args[-1])
    if isinstance(value, Seq) and value.items:
        rows = [literals(item) for item in value.items[:16]]
        return None if None in rows else [number for row in rows for number in row or ()]
    return None if value.number is None else [value.number]


def _is_real(value: Value, depth: int) -> bool:
    """Whether it holds arbitrary fractions, so that arithmetic on it rounds."""
    value = origin(value, _PICKS | {"relu", "clamp", "dropout"})
    if (numbers := literals(value)) is not None:
        return any(map(is_inexact, numbers))
    if isinstance(value, Seq):
        return bool(depth) and any(_is_real(item, depth - 1) for item in value.items[:4])
    if value.op in ("cat", "stack"):
        return bool(depth) and _is_real(value.args[0], depth - 1)
    return value.op in RANDOM or value.op == "parameter" or is_computed(value, depth)


def is_computed(value: Value, depth: int = 6) -> bool:
    """Whether it is a float that arithmetic has rounded, as against a mask, an index, a setting or stored data."""
    value = origin(value, _PICKS | {"relu", "dropout"})
    if not isinstance(value, Tensor) or not value.library or value.dtype in (INT, BOOL) or not depth:
        return False
    if value.op in ("cat", "stack") and isinstance(parts := value.args[0], Seq):
        return any(is_computed(part, depth - 1) for part in parts.items[:4])
    if value.op in ("arange", "linspace"):
        return _has_inexact_steps(value)
    if value.op in _ALWAYS_ROUND or value.op == "forward":
        if value.args and value.op != "linalg" and literals(value.args[0]) == [0]:
            return False  # exp(0), or the softmax of zeros
        return value.op != "forward" or any(_is_real(arg, depth - 1) for arg in value.args[1:])
    if value.op not in _COMBINE:
        return False
    tensors = [arg for arg in value.args if not _is_power_of_two(arg) and arg.dtype != BOOL]
    if value.op in ("mul", "div") and len(tensors) == 1 and (value.op == "mul" or tensors[0] is value.args[0]):
        return is_computed(tensors[0], depth - 1)
    if (
        value.op == "div"
        and origin(value.args[0]).op in ("clamp", "minimum", "maximum")
        and picks_from(*value.args[:2])
    ):
        return False  # exactly 1 where nothing was clipped
    is_normalised = value.op == "div" and origin(value.args[-1]).op in ("sum", "norm", "vector_norm", "std", "sqrt")
    if is_normalised and not is_whole(value.args[0]):
        return True
    data = origin(value.args[0])
    if value.op in ("norm", "vector_norm") and len(value.args) == 1 and not {"p", "ord"} & {*value.kwargs}:
        return data.op == "input" or isinstance(data, Obj) or _is_real(data, depth - 1)  # a square root
    if value.op in ("sum", "cumsum", "mean") and data.op == "tensor" and data.dtype in FLOATS and not is_whole(data):
        return literals(data) is None or _is_real(data, depth - 1)  # a total of a caller's numbers
    return any(_is_real(arg, depth - 1) or _is_shares(arg) for arg in value.args)


def _is_shares(value: Value) -> bool:
    """`counts / counts.sum()`: each is rounded once, so only arithmetic on them can surprise."""
    value = origin(value)
    return value.op == "div" and bool(value.library) and origin(value.args[-1]).op == "sum"


def _is_power_of_two(value: Value) -> bool:
    return value.number is not None and math.isfinite(value.number) and abs(math.frexp(value.number)[0]) in (0, 0.5)


def _has_inexact_steps(value: Value) -> bool:
    numbers = [arg.number for arg in value.args[:3]]
    if value.op == "arange":
        return any(map(is_inexact, numbers))
    if len(numbers) < 3 or None in numbers:
        return True
    start, end, count = (number or 0 for number in numbers)
    return is_inexact((end - start) / max(count - 1, 1))


def is_worked_example(program: Program, value: Value, expected: list[float]) -> bool:
    """A test that expects a round number from a layer has set its weights and inputs by hand."""
    is_from_layer = any("layer" in each.kwargs for each in ancestors(value, lambda each: each.op in _PICKS | _COMBINE))
    is_round = not any(map(is_inexact, expected)) and not comes_from(value, "softmax", "normalize", *RANDOM)
    return program.is_test and is_from_layer and is_round


def is_an_end(value: Value, expected: list[float]) -> bool:
    """A range holds its ends exactly, and a saturated activation reaches its own."""
    source = origin(value)
    if source.op in ("sigmoid", "tanh"):
        return expected in ([1], [-1])
    ends = source.args[: {"linspace": 2, "arange": 1}.get(source.op, 0)]
    return any([end.number] == expected for end in ends)


def is_arithmetic(value: Value) -> bool:
    value = origin(value)
    return bool(value.library) and value.op in _COMBINE and not all(is_whole(arg) for arg in value.args[:2])


def picks_from(a: Value, b: Value) -> bool:
    """Whether both are elements of one tensor, such as a value and its maximum."""

    def sources(value: Value) -> Sequence[Value]:
        passes = _PICKS | {
            "maximum",
            "minimum",
            "clamp",
            "where",
            "masked_fill",
            "cat",
            "stack",
            "relu",
            "either",
            "setitem",
        }
        found = ancestors(value, lambda each: each.op in passes)
        return [each for each in found if isinstance(each, Tensor | Obj) and each.dtype not in (INT, BOOL)][:12]

    return any(x is y or (x.op not in _PICKS and same(x, y)) for x in sources(a) for y in sources(b))


def is_same_computation(a: Value, b: Value, depth: int = 6) -> bool:
    """Whether both run the same operations, on whatever inputs: a test of determinism or of a round trip."""
    a, b = origin(a, _UNCHANGED), origin(b, _UNCHANGED)
    if a is b or not depth or not isinstance(a, Tensor) or not isinstance(b, Tensor):
        return True
    if a.op in (*RANDOM, "parameter", "tensor", "input") and b.op in (*RANDOM, "parameter", "tensor", "input"):
        return True
    if a.op != b.op or {a.library, b.library} == {"torch", "numpy"}:
        return False
    return all(is_same_computation(x, y, depth - 1) for x, y in zip(a.args, b.args, strict=False))


def is_used_as_index(program: Program, match: Value) -> bool:
    for user in consumers(program, match, CARRIERS - {"index"}):
        if user.op in ("nonzero", "argwhere", "argmax") or (user.op == "index" and origin(user.args[0]) is not match):
            return True
    return False


def expects_difference(program: Program, comparison: Value) -> bool:
    """`assert not torch.equal(a, b)` and `assert (a != b).any()` hold or fail regardless of rounding."""
    for user in consumers(program, comparison, {"all", "any", "item"}):
        if user.op == "assert":
            return (user.args[0].op == "not") != (comparison.op == "ne")
    return False


def resolution(program: Program, *sides: Value) -> Precision | None:
    """The coarsest dtype that the sides of a comparison were computed in."""
    found = []
    for side in sides:
        for step in ancestors(side, lambda each: each.op in CARRIERS):
            precision = step.precision
            if precision and (precision.is_half or precision.dtype in (FLOAT32, FLOAT64)) and step.dtype in FLOATS:
                found += [] if precision.assumed and program.defaults_to_double else [precision]
    return max(found, key=lambda each: each.format.epsilon, default=None)


def may_differ_by_rounding(a: Value, b: Value) -> bool:
    """Whether two results are expected to agree only up to rounding."""
    is_result = any(is_computed(side) or is_arithmetic(side) or _is_output(side) for side in (a, b))
    both_known = all(isinstance(origin(side, _UNCHANGED), Tensor) for side in (a, b))
    is_repeat = both_known and is_same_computation(a, b) and _dtypes_of(a) == _dtypes_of(b)
    return is_result and not is_repeat and not all(n == 0 for n in literals(b) or [1]) and not isinstance(a, Const)


def _is_output(value: Value) -> bool:
    """Of a model, or of a function that is given a tensor, as against one that loads a file."""
    source = origin(value)
    return source.op == "forward" or (source.op == "call" and any(arg.library for arg in source.args))


def _dtypes_of(value: Value) -> set[str | None]:
    return {each.dtype for each in ancestors(value, lambda each: each.op in CARRIERS)}


def is_nan(value: Value) -> bool:
    number = constant_of(value)
    return number is not None and math.isnan(number)


def accepts_nan(comparison: Value) -> bool:
    """NumPy's assertions take NaN for equal to itself."""
    return "equal_nan" in comparison.kwargs


def is_narrow(program: Program, tensor: Value) -> bool:
    """Whether it is float32 or narrower, as a tensor is unless float64 is in sight."""
    return not may_be_double(program, tensor) and not is_whole(tensor)


def tolerances(program: Program) -> Iterator[tuple[Value, float, float]]:
    """Each approximate comparison whose `rtol` and `atol` are known."""
    for comparison in program.find(*_DEFAULT_TOLERANCES):
        given = comparison.argument(2, "rtol"), comparison.argument(3, "atol")
        rtol, atol = (
            default if each is None else each.number
            for each, default in zip(given, _DEFAULT_TOLERANCES[comparison.op], strict=True)
        )
        if rtol is not None and atol is not None and len(comparison.args) >= 2:
            yield comparison, rtol, atol
    for comparison in program.find("lt", "le"):  # `assert (a - b).abs().max() < 1e-9`
        error = origin(comparison.args[0], CARRIERS | {"max", "amax"})
        limit = comparison.args[-1].number
        if error.op != "abs" or limit is None or (difference := origin(error.args[0])).op != "sub":
            continue
        if any(user.op == "assert" for user in consumers(program, comparison, {"all", "item"})):
            spelled_out = copy.copy(comparison)
            spelled_out.args = difference.args
            yield spelled_out, 0, limit


def narrow_inputs(program: Program, gradcheck: Value) -> list[Value]:
    """The inputs that are checked and are narrower than float64."""
    given = gradcheck.argument(1, "inputs")
    found = []
    for each in given.items if isinstance(given, Seq) else [given]:
        precision = each.precision if isinstance(each, Tensor) else None
        if each is None or precision is None or not (precision.is_half or precision.dtype == FLOAT32):
            continue
        steps = ancestors(each, lambda step: step.op in CARRIERS)
        needs_gradient = any(
            "requires_grad" in step.kwargs or TRAINABLE in (getattr(step, "slots", None) or ()) for step in steps
        )
        if needs_gradient and not (precision.assumed and program.defaults_to_double):
            found.append(each)
    return found
