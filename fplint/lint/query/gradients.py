"""Singularities that `where` hides from a result but not from its gradient."""

from fplint.lint.query.bounds import bounds
from fplint.lint.query.formulas import ARITHMETIC, largest_exponent, needs_gradient, without_guard
from fplint.lint.query.graph import (
    CARRIERS,
    ancestors,
    constant_of,
    origin,
    same,
    squared,
    unshaped,
)
from fplint.lint.symbolic.values import Value

_SINGULAR = ("div", "reciprocal", "log", "log2", "log10", "sqrt", "rsqrt", "exp", "expm1", "acos", "asin")
_ORDERINGS = ("gt", "ge", "lt", "le", "eq", "ne")


def guarded_singularity(where: Value) -> Value | None:
    """An operation in a branch of `where` that is not finite for the very inputs that the condition excludes."""
    if len(where.args) != 3:
        return None
    joins = {"bitwise_and", "bitwise_or", "bitwise_not", "logical_and", "logical_or", "logical_not"} | CARRIERS
    tests = [each for each in ancestors(where.args[0], lambda each: each.op in joins) if each.op in _ORDERINGS]
    subjects = [arg for test in tests for arg in test.args if constant_of(arg) is None and not arg.is_scalar]
    subjects += [unshaped(each).args[0] for each in subjects if unshaped(each).op == "abs"]
    subjects = [each for each in subjects if needs_gradient(each)]

    def is_open(value: Value) -> bool:
        return value.op in ARITHMETIC and not any(same(value, subject) for subject in subjects)

    for branch in where.args[1:] if subjects else ():
        for step in ancestors(branch, is_open):
            risky = _risky_operand(step) if is_open(step) else None
            if (
                risky
                and any(_depends_only_on(risky, subject) for subject in subjects)
                and _can_fail(step, risky, tests)
            ):
                return step
    return None


def _risky_operand(step: Value) -> Value | None:
    """What decides whether the step is finite."""
    is_root = step.op == "pow" and len(step.args) == 2 and (step.args[1].number or 1) < 1
    if not (is_root or step.op in _SINGULAR):
        return None
    return step.args[-1] if step.op == "div" else step.args[0]


def _depends_only_on(operand: Value, subject: Value) -> bool:
    """`x` itself, or `-x`, `2 * x` or `x ** 2`."""
    operand = unshaped(operand)
    scaled = [arg for arg in operand.args if not arg.is_scalar] if operand.op in ("neg", "mul") else []
    return any(same(each, subject) for each in (operand, squared(operand), *scaled[: len(scaled) == 1]) if each)


def _can_fail(step: Value, operand: Value, tests: list[Value]) -> bool:
    if step.op in ("exp", "expm1"):
        return bounds(step.args[0]).high > largest_exponent(step)
    if step.op in ("acos", "asin"):
        return bounds(operand).magnitude >= 1
    limits = [constant_of(arg) for test in tests for arg in test.args]
    guards_zero = all(limit is None or abs(limit) <= 1 for limit in limits)
    is_guarded = unshaped(operand).op in ("where", "clamp", "masked_fill") or without_guard(operand) is not origin(
        operand
    )
    return guards_zero and not is_guarded and bounds(operand).low <= 0
