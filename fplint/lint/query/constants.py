"""Finds the constants that are converted to a half-precision tensor's dtype."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fplint.lint.query.graph import constant_of
from fplint.lint.query.program import Program
from fplint.lint.symbolic.values import Value

# Where a constant meets a tensor's dtype: the operand's index and keywords.
CONSTANT_OPERANDS: dict[str, tuple[tuple[int, str], ...]] = {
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


class ConstantUse(NamedTuple):
    """A constant is converted to the dtype of the operation `at`."""

    at: Value
    number: float
    source: Value | None  # None for a library's default
    position: int
    keyword: str


def constants_in(program: Program) -> Iterator[ConstantUse]:
    """Yields each constant that is an operand of a half-precision operation."""
    for at in program.find(*CONSTANT_OPERANDS):
        if not at.half:
            continue
        for index, keyword in CONSTANT_OPERANDS[at.op]:
            source = at.argument(index, keyword, f"a_{keyword}")
            # A half-precision tensor that is made of the constant has been reported where it was made.
            if source is None or source.half or (number := constant_of(source)) is None:
                continue
            if math.isfinite(number):
                yield ConstantUse(at, number, source, index, keyword)
