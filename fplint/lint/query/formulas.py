"""Recognising formulas, however they are spread over variables and helpers."""

from collections.abc import Iterator
from typing import NamedTuple

from fplint.lint.query.bounds import bounds
from fplint.lint.query.graph import (
    CARRIERS,
    ancestors,
    beside,
    comes_from,
    consumers,
    is_setting,
    is_whole,
    origin,
    same,
    selecting_test,
    squared,
    unshaped,
)
from fplint.lint.query.program import Program, operands
from fplint.lint.stubs.modules import TRAINABLE
from fplint.lint.stubs.table import MATMULS
from fplint.lint.stubs.tensors import reduces_all
from fplint.lint.symbolic.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT
from fplint.lint.symbolic.values import Obj, Seq, Tensor, Value

_WITHOUT_GRADIENT = {"detach", "buffer", "arange", "linspace", "zeros", "ones", "full", "tensor", "rand", "randn"}
_WITHOUT_GRADIENT |= {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"}
ARITHMETIC = CARRIERS | {"add", "sub", "mul", "div", "neg", "pow", "abs", "log", "log1p", "sqrt", "exp", "square"}
ARITHMETIC |= {"log2", "log10", "rsqrt", "reciprocal", "expm1", "acos", "asin"}


class Unshifted(NamedTuple):
    kind: str  # the function that it spells out: "logsumexp", "softmax", "softplus" or "sigmoid"
    at: Value
    chain: tuple[Value, ...]  # from `at` down to the exp


def may_overflow(exp: Value, any_shift: bool = False) -> bool:
    """With `any_shift`, whatever is subtracted from the exponent counts as its maximum."""
    if exp.op != "exp" or not _is_narrow(exp) or bounds(exp.args[0]).high <= largest_exponent(exp):
        return False
    if any(map(_is_logarithm, _linear_parts(exp.args[0]))):
        return False  # back from log space
    if _is_of_similarities(exp.args[0]) or _is_of_weights(exp.args[0]):
        return False
    shifts = (each for each in _linear_parts(exp.args[0]) if each.op == "sub")
    return not (any_shift and any(len(each.args) > 1 and each.args[1].number is None for each in shifts))


def _is_of_similarities(exponent: Value) -> bool:
    """A gain times elements of `x @ x.T`, where no layer in sight made `x`. Such losses are given unit vectors."""
    steps = list(ancestors(exponent, lambda each: each.op in CARRIERS | {"add", "sub", "mul", "neg", "sort", "either"}))
    grams = [each for each in steps if each.op in MATMULS and len(each.args) == 2 and same(*each.args)]
    is_given = any(origin(each.args[0]).op not in ("forward", "linear", "embedding", "parameter") for each in grams)
    return is_given and origin(exponent).op == "mul"


def _is_of_weights(exponent: Value) -> bool:
    """A product of parameters, as in a planar flow's constraint. No data is in it to make it large."""
    product = origin(exponent)
    return product.op in MATMULS and all(origin(each).op == "parameter" for each in product.args)


def _is_logarithm(value: Value) -> bool:
    is_log_density = value.op == "call" and getattr(value.args[0], "name", "") == "log_prob"
    return is_log_density or value.op in ("log", "log_softmax", "logsigmoid")


def largest_exponent(exp: Value) -> float:
    return 11.0 if exp.dtype == FLOAT16 else 88.0


def _is_narrow(exp: Value) -> bool:
    """A tensor, or an array that is float32 or came from a tensor."""
    if exp.library != "numpy":
        return exp.library == "torch" and exp.dtype != FLOAT64
    return exp.dtype in (FLOAT16, FLOAT32) or (exp.dtype != FLOAT64 and comes_from(exp, "numpy"))


def _linear_parts(value: Value) -> Iterator[Value]:
    return ancestors(value, lambda each: each.op in CARRIERS or each.op in ("add", "sub", "mul", "div", "masked_fill"))


def without_guard(value: Value) -> Value:
    """The `x` of `x + 1e-8` or `x.clamp(min=1e-8)`."""
    value = origin(value)
    if value.op == "add" and len(value.args) == 2:
        for index, arg in enumerate(value.args):
            if (arg.number is not None and 0 < arg.number < 0.01) or (arg.number is None and is_setting(arg)):
                return origin(value.args[1 - index])
    return origin(value.args[0]) if value.op == "clamp" else value


def _exp_in(term: Value) -> Value:
    """The exp of `exp(x)` or of `exp(x) * mask`."""
    term = origin(term)
    factors = [origin(arg) for arg in term.args[: 1 if term.op == "masked_fill" else 2]]
    return next((each for each in factors if each.op == "exp"), term) if term.op in ("mul", "masked_fill") else term


def _summed_exp(total: Value) -> Value | None:
    """An exp that overflows in `sum(exp(x))` or `exp(a) + exp(b)`."""
    if total.op in ("sum", "mean", "index_add", "scatter_add"):
        exp = _exp_in(total.argument(3, "source", "src") or total.args[0])
        return exp if may_overflow(exp, any_shift=True) else None
    terms = [origin(arg) for arg in total.args] if total.op == "add" else []
    exps = [_exp_in(term.args[0] if term.op == "sum" else term) for term in terms]
    return exps[0] if exps and all(may_overflow(exp, any_shift=True) for exp in exps) else None


def _one_plus_exp(value: Value) -> Value | None:
    index = beside(value, "add", 1)
    return exp if index is not None and may_overflow(exp := origin(value.args[index])) else None


def unshifted_exps(program: Program) -> Iterator[Unshifted]:
    for at in program.find("log", "log1p", "div", "reciprocal") if program.has("exp") and not program.is_test else ():
        found = _unshifted(at)
        # Where a `where` picks another branch for large inputs, only the gradient is wrong, and FP506 says so.
        if found and not any(user.op == "where" for user in consumers(program, at, ARITHMETIC)):
            yield found


def _unshifted(at: Value) -> Unshifted | None:
    if at.op == "log1p":
        return Unshifted("softplus", at, (at, exp)) if may_overflow(exp := origin(at.args[0])) else None
    inner = without_guard(at.args[-1])
    if exp_of_one := _one_plus_exp(inner):
        if at.op == "log":
            return Unshifted("softplus", at, (at, inner, exp_of_one))
        has_gradient = at.context.grad and at.library == "torch" and needs_gradient(exp_of_one)
        overflows_too = at.op == "div" and same(at.args[0], exp_of_one)
        return Unshifted("sigmoid", at, (at, inner, exp_of_one)) if overflows_too or has_gradient else None
    summed = _summed_exp(inner)
    if summed and at.op == "log":
        return Unshifted("logsumexp", at, (at, inner, summed))
    if summed and at.op == "div" and not _is_sinkhorn(inner, summed):
        above = origin(at.args[0])
        if _exp_in(above.args[0] if above.op == "sum" else above).op == "exp":
            return Unshifted("softmax", at, (at, inner, summed))
    return None


def _is_sinkhorn(total: Value, exp: Value) -> bool:
    """A caller's whole matrix over a temperature, normalised as one. Such scores are cosines."""
    exponent = origin(exp.args[0])
    scores = origin(exponent.args[0]) if exponent.op == "div" else exponent
    is_given = scores is not exponent and (isinstance(scores, Obj) or scores.op == "input")
    return is_given and total.op == "sum" and reduces_all(total) and not exp.half


def probability_behind(value: Value) -> Value | None:
    """The softmax or sigmoid that this is the output of."""
    source = origin(value)
    if source.op in ("cat", "stack") and isinstance(parts := source.args[0], Seq):
        sources = [origin(part) for part in parts.items]
        source = sources[0] if len({each.op for each in sources}) == 1 else source
    return source if source.op in ("softmax", "sigmoid") and source.library == "torch" else None


def probability_under(log: Value) -> Value | None:
    """The softmax or sigmoid `p` of `log(p)`, `log(1 - p)` or `log1p(-p)`."""
    inner = origin(log.args[0])
    if log.op != "log1p" and (direct := probability_behind(inner)):
        return direct
    is_complement = inner.op == "neg" if log.op == "log1p" else beside(inner, "sub", 1) == 1
    behind = probability_behind(inner.args[-1]) if is_complement else None
    return behind if behind and behind.op == "sigmoid" else None


def handles_zero(program: Program, log: Value) -> bool:
    """Whether zeros are left out before the log, or its infinities are replaced after it."""
    if any(map(selecting_test, ancestors(log.args[0], lambda each: each.op in CARRIERS))):
        return True
    is_clamped = any(user.op == "clamp" for user in consumers(program, log, CARRIERS | {"neg"}))
    # These repair the value only, which is enough without a gradient.
    repairs = ("nan_to_num", *(() if log.context.grad else ("where", "masked_fill", "nansum")))
    return is_clamped or any(user.op in repairs for user in consumers(program, log, CARRIERS | {"neg", "mul"}))


def may_underflow(probability: Value) -> bool:
    return bounds(probability.args[0]).magnitude > 15


def may_be_tiny(value: Value) -> bool:
    """Whether it may be close to 0 without being 0. What has to be cast to float first is usually a count."""
    is_count = value.op == "cast" and value.args[0].dtype is None
    return not is_count and not is_whole(value) and bounds(value).low < 0.01


def is_loss_term(value: Value) -> bool:
    """Whether `log(1 + value)` is a softplus. Losses add those up, so only their absolute error counts."""
    value = origin(value)
    exp = _exp_in(value.args[0]) if value.op == "sum" else value
    return exp.op == "exp" and (exp is value or not may_overflow(exp))


def leaves_log_space(program: Program, exp: Value, difference: Value) -> bool:
    """Whether `exp(x) - 1` turns a model's prediction of `log(1 + n)` back into a count."""
    is_rounded = any(is_whole(user) for user in consumers(program, difference, {"clamp"}))
    return is_rounded or origin(exp.args[0]).op in ("call", "forward")


def _averaged(value: Value, depth: int = 3) -> Value | None:
    """The `x` of a mean of `x`: `x.mean()`, or a total of `x` over a count."""
    value = origin(value)
    if value.op in ("mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d"):
        return value.args[0]
    if value.op in ("div", "mul") and depth and len(value.args) == 2:
        return _totalled(value.args[0])
    return None


def _totalled(value: Value, depth: int = 3) -> Value | None:
    value = origin(value)
    if value.op in ("sum", "mean", "cumsum"):
        return value.args[0]
    if value.op in ("index_add", "scatter_add"):
        return value.argument(3, "source", "src")
    if value.op in ("add", "mul") and depth and len(value.args) == 2:  # a running total
        return _totalled(value.args[value.op == "add"], depth - 1)
    return None


def _unweighted(value: Value) -> list[Value]:
    value = unshaped(value)
    return [value, *map(unshaped, value.args)] if value.op == "mul" else [value]


def variance_data(difference: Value) -> Value | None:
    """The `x` of `mean(x**2) - mean(x)**2`, or of the same with totals."""
    if len(difference.args) != 2:
        return None
    first, second = (origin(arg) for arg in difference.args)
    squares = _averaged(first) or _totalled(first)
    if squares is None:
        return None
    scaled = [origin(arg) for arg in second.args] if second.op in ("mul", "div") and not _averaged(first) else []
    for candidate in (second, *scaled):
        mean = squared(candidate)
        data = mean and (_averaged(mean) or _totalled(mean))
        for index, term in enumerate(_unweighted(squares)):
            base = squared(term)
            if base is None or data is None:
                continue
            # The mean may have weights only if the squares have.
            if any(same(base, each) for each in (_unweighted(data) if index else [data])):
                return base
    return None


def cannot_cancel(difference: Value, data: Value) -> bool:
    """Integer arithmetic is exact, and the mean of `x - x.mean()` or `x - x[0]` is small."""
    if difference.dtype == INT:
        return True
    data = origin(data)
    if data.op != "sub" or len(data.args) != 2:
        return False
    return same(data.args[0], origin(data.args[1], CARRIERS | {"mean", "median", "min", "amin", "attribute"}))


def is_reduced_across_ranks(program: Program, value: Value) -> bool:
    return bool(program.near(value, "all_reduce"))


def needs_gradient(value: Value) -> bool:
    """Whether a gradient may flow through it: something in it is an input or a parameter."""
    pending, seen = [value], {value}
    for each in pending:
        if "requires_grad" in each.kwargs or TRAINABLE in (getattr(each, "slots", None) or ()):
            return True
        if each.is_scalar or each.op in _WITHOUT_GRADIENT or each.dtype in (INT, BOOL):
            continue
        if each.op in ("input", "parameter", "forward") or (isinstance(each, Obj) and not _is_not_an_input(each)):
            return True
        if isinstance(each, Tensor) and len(pending) < 200:
            sources = [arg for arg in (each.args[:1] if each.op in CARRIERS else operands(each)) if arg not in seen]
            seen.update(sources)
            pending += sources
    return False


def _is_not_an_input(value: Value) -> bool:
    """An attribute of something, or the result of one of torch's functions that the table lacks."""
    while (
        value.op == "call" and isinstance(callee := value.args[0], Obj) and callee.parent and callee.parent.op == "call"
    ):
        value = callee.parent
    if isinstance(value, Obj) and value.name.startswith("[") and value.parent:  # an item
        return _is_not_an_input(value.parent)
    if value.op == "call":
        return getattr(value.args[0], "name", "").startswith("torch.")
    return isinstance(value, Obj) and value.op == "attribute" and value.parent is not None and not value.mixed
