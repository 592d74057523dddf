"""Constants and intermediate results that do not fit their dtype."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fplint.domain.formats import BF16
from fplint.lint.query.bounds import bounds
from fplint.lint.query.casting import casts
from fplint.lint.query.graph import CARRIERS, ancestors, constant_of, consumers, origin, squared
from fplint.lint.query.program import Program
from fplint.lint.stubs.tensors import reduces_all
from fplint.lint.symbolic.dtypes import FLOAT16, FLOAT32, FLOAT64, Precision
from fplint.lint.symbolic.values import Tensor, Value

# Where a constant meets a tensor's dtype: the operand's index and keywords.
_MEETINGS: dict[str, tuple[tuple[int, str], ...]] = {
    **dict.fromkeys(("add", "sub", "mul", "maximum", "minimum"), ((0, "input"), (1, "other"))),
    **dict.fromkeys(("masked_fill", "setitem"), ((2, "value"),)),
    "fill": ((1, "value"),),
    "index_fill": ((3, "value"),),
    "pad": ((3, "value"),),
    "full": ((1, "fill_value"),),
    "tensor": ((0, "data"),),
    "where": ((1, "input"), (2, "other")),
    "clamp": ((1, "min"), (2, "max")),
}
_DEFAULT_GUARDS = {"normalize": (3, 1e-12), "cosine_similarity": (3, 1e-8)}


class Meeting(NamedTuple):
    """A constant that is converted to the dtype of the operation `at`."""

    at: Value
    number: float
    source: Value | None  # None for a library's default
    position: int
    keyword: str


def largest(precision: Precision) -> float:
    """An undecided half may have bfloat16's range."""
    return precision.format.max if precision.dtype == FLOAT16 else BF16.max


def constants_in(program: Program) -> Iterator[Meeting]:
    """Each constant that meets a half-precision tensor."""
    for at in program.find(*_MEETINGS):
        for index, keyword in _MEETINGS[at.op] if at.half else ():
            source = at.argument(index, keyword, f"a_{keyword}")
            # A half-precision tensor that is made of the constant has been reported where it was made.
            if source is None or source.half or (number := constant_of(source)) is None:
                continue
            if math.isfinite(number):
                yield Meeting(at, number, source, index, keyword)


def constants_narrowed(program: Program) -> Iterator[Meeting]:
    """Each constant that was put into a wider tensor, which is then cast to half precision or added to it in place."""
    passes = CARRIERS | {"triu", "tril", "masked_fill", "setitem", "where", "mul", "fill", "full", "tensor"}
    added = [each for each in program.find("add") if isinstance(each, Tensor) and each.in_place]
    for at in (*casts(program), *added):
        if not at.half or at.args[-1].half or (at.op == "add" and constant_of(at.args[-1]) is not None):
            continue
        for step in ancestors(at.args[-1], lambda each: each.op in passes and not each.half):
            if step.op == "mul" and bounds(step).magnitude == math.inf and not _scales_a_mask(step):
                break
            for index, keyword in _MEETINGS.get(step.op, ()) if step.op in passes and not step.half else ():
                source = step.argument(index, keyword)
                if source is not None and source.number is not None and math.isfinite(source.number):
                    yield Meeting(at, source.number, source, index, keyword)


def _scales_a_mask(product: Value) -> bool:
    return any(origin(arg).op == "sub" and origin(arg).args[0].number == 1 for arg in product.args)


def guards(program: Program) -> Iterator[Meeting]:
    """Each small constant that is to keep a half-precision value off zero."""
    for meeting in constants_in(program):
        at = meeting.at
        if at.op in ("add", "maximum") or (at.op, meeting.keyword) == ("clamp", "min"):
            yield meeting
    for at in program.find(*_DEFAULT_GUARDS):
        index, default = _DEFAULT_GUARDS[at.op]
        given = at.argument(index, "eps")
        if at.half and (given is None or given.number is not None):
            yield Meeting(at, default if given is None else given.number or 0, given, index, "eps")


def upper_bounds(program: Program) -> Iterator[tuple[Value, float]]:
    """Each operation that caps a value just under 1, with the cap's distance from 1."""
    for at in program.find("clamp", "minimum", "logit", "min"):
        cap = at.argument(2, "max", "a_max") if at.op == "clamp" else at.argument(1, "other", "eps")
        if cap is None or (at.args[0].op == "rand" and not at.half):  # which is under 1 already
            continue
        number, gap = constant_of(cap), None
        if at.op == "logit":
            gap = number
        elif cap.op == "sub" and len(cap.args) == 2 and constant_of(cap.args[0]) == 1:
            gap = constant_of(cap.args[1])
        elif number is not None:
            gap = 1 - number
        if gap is not None and 0 < gap < 0.01:
            yield at, gap


def overflowing_steps(program: Program) -> Iterator[tuple[Value, str]]:
    """Each float16 square, area or total that is far larger than its operands."""
    for at in program.find("pow", "square", "mul", "prod", "sum"):
        if at.dtype != FLOAT16 or at.library != "torch" or _only_trains(program, at):
            continue
        if base := squared(at):
            if bounds(base).magnitude > 255 and _is_part_of_a_norm(program, at):
                yield at, "square"
        elif at.op == "sum":
            is_of_squares = squared(origin(at.args[0])) is not None and bounds(at.args[0]).high > 65504
            if (
                _is_unbounded_total(at)
                and not is_of_squares
                and not any(widens_a_total(program, user) for user in program.users(at))
            ):
                yield at, "sum"
        elif bounds(at.args[0]).magnitude > 255 and (at.op == "prod" or _is_area(at)):
            yield at, "product"


def _is_unbounded_total(value: Value) -> bool:
    return (
        value.op == "sum" and reduces_all(value) and origin(value.args[0]).op not in ("softmax", "normalize", "randn")
    )


def widens_a_total(program: Program, cast: Value) -> bool:
    """`x.sum().float()` on float16."""
    if cast.op != "cast" or cast.dtype not in (FLOAT32, FLOAT64) or cast.args[0].dtype != FLOAT16:
        return False
    total = cast.args[0]
    is_large = total.op == "sum" and (_is_unbounded_total(total) or bounds(total.args[0]).magnitude > 8)
    return is_large and squared(origin(total.args[0])) is None and not _only_trains(program, cast)


def _only_trains(program: Program, value: Value) -> bool:
    """The gradient of a total does not depend on its value."""
    users = list(consumers(program, value, {"sum", "mean", "add", "either"}))
    return any(user.op == "backward" for user in users)


def _is_part_of_a_norm(program: Program, square: Value) -> bool:
    steps = list(consumers(program, square, CARRIERS | {"mean", "add", "sub", "clamp"}))
    is_error = origin(square.args[0]).op == "sub"  # a mean squared error is small
    return any(step.op in ("sum", "sqrt", "rsqrt", "div") or (step.op == "mean" and not is_error) for step in steps)


def _is_area(product: Value) -> bool:
    def is_extent(side: Value) -> bool:
        side = origin(side, CARRIERS | {"clamp", "relu", "abs"})
        if side.op == "add" and any(arg.is_scalar for arg in side.args):
            side = next((arg for arg in side.args if not arg.is_scalar), side)
        if side.op != "sub":
            return False
        return all(arg.op in ("index", "maximum", "minimum") for arg in side.args)

    return len(product.args) == 2 and all(map(is_extent, product.args))
