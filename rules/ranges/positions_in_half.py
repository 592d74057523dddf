"""Positions, timesteps or rotary frequencies are held in half precision.

## What it does

Finds ranges, timesteps and frequencies that become half precision before their sine and cosine are taken, through a
cast, a `dtype=`, autocast, or a module's cast, which takes float buffers along. Lengths up to 256 in bfloat16 or
2,048 in float16, and a cast after the sine and cosine, are fine.

## Why it matters

bfloat16 has 897 distinct values for the first 8,192 positions. Neighbours get the same encoding, and angles are off
by whole radians.

## Example

```python
import torch

positions = torch.arange(8192, dtype=torch.bfloat16)  # FP404
result = torch.sin(0.5 * positions).bfloat16()
```

## Use instead

```python
import torch

positions = torch.arange(8192, dtype=torch.float32)
result = torch.sin(0.5 * positions).bfloat16()
```

## Fix safety

Unsafe: what is computed from them becomes float32 too, and may need a cast back.
"""

import math
from collections.abc import Iterator
from typing import Literal

from fplint.lint import Program, Rule, Sees, Value, Violation, rewrites
from fplint.lint.query.bounds import bounds
from fplint.lint.query.casting import upcast_operands
from fplint.lint.query.graph import MOVES, ancestors, consumers, is_whole, origin
from fplint.lint.query.seeds import is_seeded
from fplint.lint.stubs.table import MATMULS
from fplint.lint.symbolic.dtypes import BOOL, FLOAT16, FLOAT32
from fplint.lint.symbolic.values import Tensor

_INTO_ANGLES = MOVES | (MATMULS - {"linear"}) | {"mul", "div", "add", "sub", "neg", "outer", "cat", "stack"}
_INTO_ANGLES |= {"pow", "exp", "reciprocal", "either", "parameter"}
_RANGES = ("arange", "linspace")
_Held = Literal["positions", "frequencies"]


def check(program: Program) -> Iterator[Violation]:
    for at, what in _half_positions(program):
        if (precision := at.half) is None:
            continue
        if what == "positions":
            harm = f"above {precision.exact_integers:,}, neighbours round to the same value"
        else:
            harm = f"by position {precision.exact_integers:,}, angles can be off by most of a radian"
        is_written = at.op in ("cast", "arange", "linspace")
        yield Violation(
            at,
            f"{what} are held in {precision.dtype}: {harm}",
            "keep them in float32, and out of float buffers, until after the sine and cosine",
            because=precision,
            fix=rewrites.rewrite("use float32", rewrites.with_dtype(at, "float32") if is_written else None),
        )


def _half_positions(program: Program) -> Iterator[tuple[Value, _Held]]:
    """Yields the steps at which "positions" or "frequencies" become half precision, one for each angle."""
    if not any(value.half for value in program.find("cast", "buffer", "randint", *_RANGES, *MATMULS)):
        return
    seen: set[Value] = set()
    for wave in program.find("sin", "cos", "polar"):
        angle = wave.argument(1 if wave.op == "polar" else 0, "angle")
        steps = list(ancestors(angle, _INTO_ANGLES)) if angle else []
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
        may_be_double = is_seeded(step) and not any(arg.dtype == FLOAT32 for arg in step.args)
        is_narrowed = step.mixed is not None and not any(arg.half for arg in step.args)
        return is_narrowed and not may_be_double and not upcast_operands(step)
    is_downcast = step.op in ("cast", "buffer") and bool(step.args) and not step.args[0].half
    return is_downcast or step.op in ("randint", *_RANGES)


def _is_frequency(step: Value, steps: list[Value]) -> bool:
    """Returns whether the step is a geometric series, or the range that one is made from."""
    powers = [each for each in steps if each.op in ("pow", "exp")]
    below = list(ancestors(step, _INTO_ANGLES))
    return any(power in below or step in ancestors(power, _INTO_ANGLES) for power in powers)


def _in_angle(steps: list[Value]) -> tuple[Value, _Held] | None:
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
    """Returns whether it holds a range or timesteps that may pass the whole numbers which its dtype has."""
    passes = MOVES | {"add", "sub", "mul", "stack", "cat"}
    leaves = [each for each in ancestors(step, passes) if isinstance(each, Tensor)]
    sources = [each for each in leaves if each.op not in passes and each.dtype != BOOL]
    if not sources or not all(each.op in (*_RANGES, "randint") for each in sources) or step.precision is None:
        return False
    size = bounds(step).magnitude
    if size <= step.precision.exact_integers or (step.op == "buffer" and not program.users(step)):
        return False
    if any(user.op in ("pow", "exp") for user in consumers(program, step, passes | {"div", "neg"})):
        return False  # exponents, as of ALiBi's slopes
    if sources[0].op == "randint":  # timesteps, unless it is made-up data
        return size < math.inf and origin(step).op == "randint" and is_whole(step) and _is_an_argument(program, step)
    if size < math.inf:
        return True
    is_whole_range = sources[0].op == "arange" and len(sources[0].args) < 3 and is_whole(step)
    return is_whole_range and not (step.dtype == FLOAT16 and _is_a_side_of_a_grid(program, sources[0]))


def _is_a_side_of_a_grid(program: Program, count: Value) -> bool:
    """Returns whether its function makes another such range. A side seldom passes float16's 2,048."""
    others = (each for each in program.near(count, "arange") if each.node is not count.node)
    return any(each.context.call is count.context.call and each.dtype == count.dtype for each in others)


def _is_an_argument(program: Program, step: Value) -> bool:
    """Returns whether the step is passed to a model beside its main input."""
    return any(user.op in ("forward", "call") and step in user.args[2:] for user in consumers(program, step))


RULE = Rule("FP404", "positions-in-half", __doc__, check, sees=Sees.SCENARIOS)
