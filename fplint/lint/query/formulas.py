"""Recognises parts of formulas, however they are spread over variables and helpers."""

from collections.abc import Iterator

from fplint.lint.query.bounds import bounds
from fplint.lint.query.graph import (
    MOVES,
    ancestors,
    comes_from,
    consumers,
    data_of,
    is_hyperparameter,
    origin,
    same_value,
    selecting_test,
)
from fplint.lint.query.patterns import library_function
from fplint.lint.query.program import Program, operands
from fplint.lint.stubs.modules import TRAINABLE
from fplint.lint.stubs.table import MATMULS
from fplint.lint.symbolic.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT
from fplint.lint.symbolic.values import Obj, Seq, Tensor, Value, callee_of

_WITHOUT_GRADIENT = {"detach", "buffer", "arange", "linspace", "zeros", "ones", "full", "tensor", "rand", "randn"}
_WITHOUT_GRADIENT |= {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"}
ARITHMETIC = MOVES | {"add", "sub", "mul", "div", "neg", "pow", "abs", "log", "log1p", "sqrt", "exp", "square"}
ARITHMETIC |= {"log2", "log10", "rsqrt", "reciprocal", "expm1", "acos", "asin"}


def may_overflow(exp: Value, any_shift: bool = False) -> bool:
    """Returns whether this is an exp that may overflow. With `any_shift`, any subtracted term counts as a maximum."""
    if exp.op != "exp" or not _is_narrow(exp) or bounds(exp.args[0]).high <= largest_exponent(exp):
        return False
    if any(map(_is_logarithm, _linear_parts(exp.args[0]))):
        return False  # back from log space
    if (exponent := origin(exp.args[0])).op == "tensor" and isinstance(data_of(exponent), Obj):
        return False  # stored numbers that are exponentiated are log-probabilities
    if _is_of_similarities(exp.args[0]) or _is_of_weights(exp.args[0]):
        return False
    shifts = (each for each in _linear_parts(exp.args[0]) if each.op == "sub")
    return not (any_shift and any(len(each.args) > 1 and each.args[1].number is None for each in shifts))


def _is_of_similarities(exponent: Value) -> bool:
    """Returns whether it is a gain times similarities, `x @ x.T`, of a caller's `x`, which are taken for cosines."""
    steps = list(ancestors(exponent, MOVES | {"add", "sub", "mul", "neg", "sort", "either"}))
    grams = [each for each in steps if each.op in MATMULS and len(each.args) == 2 and same_value(*each.args)]
    is_given = any(origin(each.args[0]).op not in ("forward", "linear", "embedding", "parameter") for each in grams)
    return is_given and origin(exponent).op == "mul"


def _is_of_weights(exponent: Value) -> bool:
    """Returns whether it is a product of parameters alone, which holds no data to make it large."""
    product = origin(exponent)
    return product.op in MATMULS and all(origin(each).op == "parameter" for each in product.args)


def _is_logarithm(value: Value) -> bool:
    is_log_density = isinstance(callee := callee_of(value), Obj) and callee.name == "log_prob"
    return is_log_density or value.op in ("log", "log_softmax", "logsigmoid")


def largest_exponent(exp: Value) -> float:
    return 11.0 if exp.dtype == FLOAT16 else 88.0


def _is_narrow(exp: Value) -> bool:
    """Returns whether it is a tensor that is not float64, or an array that is float32 or came from a tensor."""
    if exp.library != "numpy":
        return exp.library == "torch" and exp.dtype != FLOAT64
    return exp.dtype in (FLOAT16, FLOAT32) or (exp.dtype != FLOAT64 and comes_from(exp, "numpy"))


def _linear_parts(value: Value) -> Iterator[Value]:
    return ancestors(value, MOVES | {"add", "sub", "mul", "div", "masked_fill"})


def without_guard(value: Value) -> Value:
    """Returns the `x` of `x + 1e-8` or `x.clamp(min=1e-8)`."""
    value = origin(value)
    if value.op == "add" and len(value.args) == 2:
        for index, arg in enumerate(value.args):
            if (arg.number is not None and 0 < arg.number < 0.01) or (arg.number is None and is_hyperparameter(arg)):
                return origin(value.args[1 - index])
    return origin(value.args[0]) if value.op == "clamp" else value


def exp_in(term: Value) -> Value:
    """Returns the exp of `exp(x)` or of `exp(x) * mask`."""
    term = origin(term)
    factors = [origin(arg) for arg in term.args[: 1 if term.op == "masked_fill" else 2]]
    return next((each for each in factors if each.op == "exp"), term) if term.op in ("mul", "masked_fill") else term


def probability_behind(value: Value) -> Value | None:
    """Returns the softmax or sigmoid that this is the output of."""
    source = origin(value)
    if source.op in ("cat", "stack") and isinstance(parts := source.args[0], Seq):
        sources = [origin(part) for part in parts.items]
        source = sources[0] if len({each.op for each in sources}) == 1 else source
    return source if source.op in ("softmax", "sigmoid") and source.library == "torch" else None


def is_in_a_forward(value: Value) -> bool:
    methods = ("forward", "training_step", "compute_loss")
    return any(call.receiver and call.name in methods for call in value.context.stack())


def requires_grad(value: Value) -> bool:
    """Returns whether the source sets `requires_grad` on this very value."""
    return "requires_grad" in value.kwargs or TRAINABLE in (getattr(value, "slots", None) or ())


def needs_gradient(value: Value) -> bool:
    """Returns whether a gradient may flow through it: something in it is an input or a parameter."""
    pending, seen = [value], {value}
    for each in pending:
        if requires_grad(each):
            return True
        if each.is_scalar or each.op in _WITHOUT_GRADIENT or each.dtype in (INT, BOOL):
            continue
        if each.op in ("input", "parameter", "forward") or (isinstance(each, Obj) and not _is_not_an_input(each)):
            return True
        if isinstance(each, Tensor) and len(pending) < 200:
            sources = [arg for arg in (each.args[:1] if each.op in MOVES else operands(each)) if arg not in seen]
            seen.update(sources)
            pending += sources
    return False


def _is_not_an_input(value: Value) -> bool:
    """Returns whether it is an attribute of something, or the result of a torch function that the table lacks."""
    while isinstance(method := callee_of(value), Obj) and method.parent and method.parent.op == "call":
        value = method.parent
    if isinstance(value, Obj) and value.name.startswith("[") and value.parent:  # an item
        return _is_not_an_input(value.parent)
    if value.op == "call":
        return library_function(value).startswith("torch.")
    return isinstance(value, Obj) and value.op == "attribute" and value.parent is not None and not value.mixed


def handles_zero(program: Program, log: Value) -> bool:
    """Returns whether zeros are left out before the log, or its infinities are replaced after it."""
    if any(map(selecting_test, ancestors(log.args[0], MOVES))):
        return True
    is_clamped = any(user.op == "clamp" for user in consumers(program, log, MOVES | {"neg"}))
    # The last three repair the value only, which is enough without a gradient.
    repairs = ("nan_to_num",) if log.context.grad else ("nan_to_num", "where", "masked_fill", "nansum")
    return is_clamped or any(user.op in repairs for user in consumers(program, log, MOVES | {"neg", "mul"}))
