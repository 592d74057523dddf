"""Positions, timesteps and rotary frequencies, and where they lose their digits."""

import math
from collections.abc import Iterator

from fplint.lint.query.bounds import bounds
from fplint.lint.query.casting import upcast_operands
from fplint.lint.query.graph import CARRIERS, ancestors, consumers, is_whole, origin
from fplint.lint.query.program import Program
from fplint.lint.stubs.table import MATMULS
from fplint.lint.symbolic.values import Tensor, Value

_INTO_ANGLES = CARRIERS | (MATMULS - {"linear"}) | {"mul", "div", "add", "sub", "neg", "outer", "cat", "stack"}
_INTO_ANGLES |= {"pow", "exp", "reciprocal", "either", "parameter"}
_RANGES = ("arange", "linspace")


def half_positions(program: Program) -> Iterator[tuple[Value, str]]:
    """The steps at which "positions" or "frequencies" become half precision, one for each angle."""
    if not any(value.half for value in program.find("cast", "buffer", "randint", *_RANGES, *MATMULS)):
        return
    seen: set[Value] = set()
    for wave in program.find("sin", "cos", "polar"):
        steps = list(ancestors(wave.args[-1], lambda each: each.op in _INTO_ANGLES))
        seen.update(steps)
        if any(step.op in _RANGES for step in steps) and (found := _in_angle(steps)):
            yield found
    for step in program.find("cast", "buffer", "randint", *_RANGES):
        if step not in seen and _narrows(step) and not program.is_test and _is_a_long_count(program, step):
            yield step, "positions"


def _narrows(step: Value) -> bool:
    if not step.half or not isinstance(step, Tensor):
        return False
    if step.op in MATMULS:
        return step.mixed is not None and not any(arg.half for arg in step.args) and not upcast_operands(step)
    return step.op in ("randint", *_RANGES) or (
        step.op in ("cast", "buffer") and bool(step.args) and not step.args[0].half
    )


def _is_frequency(step: Value, steps: list[Value]) -> bool:
    """A geometric series, or the range that one is made from."""
    powers = [each for each in steps if each.op in ("pow", "exp")]
    below = list(ancestors(step, lambda each: each.op in _INTO_ANGLES))
    return any(power in below or step in ancestors(power, lambda each: each.op in _INTO_ANGLES) for power in powers)


def _in_angle(steps: list[Value]) -> tuple[Value, str] | None:
    narrowings = [step for step in steps if _narrows(step)]
    if not narrowings or narrowings[0].precision is None:
        return None
    limit = narrowings[0].precision.exact_integers
    counts = [step for step in steps if step.op in (*_RANGES, "randint") and not _is_frequency(step, steps)]
    if counts and all(bounds(count).magnitude <= limit and count.op != "linspace" for count in counts):
        return None
    for step in narrowings:
        if not _is_frequency(step, steps) and bounds(step).magnitude > limit:
            return step, "positions"
    frequencies = [step for step in narrowings if _is_frequency(step, steps)]
    return (frequencies[0], "frequencies") if frequencies else None


def _is_a_long_count(program: Program, step: Value) -> bool:
    passes = CARRIERS | {"add", "sub", "mul", "stack", "cat"}
    leaves = [each for each in ancestors(step, lambda each: each.op in passes) if isinstance(each, Tensor)]
    sources = [each for each in leaves if each.op not in passes and each.dtype != "bool"]
    if not sources or not all(each.op in (*_RANGES, "randint") for each in sources) or step.precision is None:
        return False
    size = bounds(step).magnitude
    if size <= step.precision.exact_integers or (step.op == "buffer" and not program.users(step)):
        return False
    if any(user.op in ("pow", "exp") for user in consumers(program, step, passes | {"div", "neg"})):
        return False  # exponents, as of ALiBi's slopes
    if sources[0].op == "randint":  # timesteps, unless it is made-up data
        return size < math.inf and origin(step).op == "randint" and is_whole(step) and _is_an_argument(program, step)
    return size < math.inf or (sources[0].op == "arange" and len(sources[0].args) < 3 and is_whole(step))


def _is_an_argument(program: Program, step: Value) -> bool:
    """Passed to a model beside its main input."""
    return any(user.op in ("forward", "call") and step in user.args[2:] for user in consumers(program, step))
