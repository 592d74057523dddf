"""Pixel coordinates are held in half precision.

## What it does

Finds an `arange` or a `linspace`, or a grid of them, that is made in half precision or cast to it, and then goes into
`grid_sample` or has a flow or offsets added. Ranges of up to 64 points are left alone, and so is one that FP404
reports.

## Why it matters

From 256 on, bfloat16 holds only every second pixel, and from 128 on no fraction of one. float16 holds no fraction from
1,024 on. Coordinates between -1 and 1 are no finer. A small flow is lost, and the image is sampled in the wrong place.

## Example

```python
import torch

flow = torch.full((200,), 0.25, dtype=torch.bfloat16)
columns = torch.linspace(0, 199, 200, dtype=flow.dtype)  # FP408
result = columns + flow
```

## Use instead

```python
import torch

flow = torch.full((200,), 0.25, dtype=torch.bfloat16)
columns = torch.linspace(0, 199, 200, dtype=torch.float32)
result = columns + flow
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.bounds import bounds
from fplint.lint.query.graph import MOVES, ancestors, consumers
from fplint.lint.query.patterns import is_factor
from fplint.lint.symbolic.dtypes import BOOL
from fplint.lint.symbolic.values import as_list

_RANGES = ("arange", "linspace")
_NOT_OFFSETS = (*_RANGES, "zeros")
_BUILDS_GRID = (MOVES - {"buffer"}) | {"stack", "cat", "add", "sub", "mul", "div", "either"}
_FEW_POINTS = 64


def check(program: Program) -> Iterator[Violation]:
    if not any(each.half for each in program.find("cast", *_RANGES)):
        return
    reported: set[Value] = set()
    for use, grid in _uses(program):
        narrowings = sorted(filter(_narrows_a_range, ancestors(grid, _carries_coordinates)), key=lambda at: at.order)
        if narrowings and reported.isdisjoint(narrowings) and (precision := narrowings[0].half):
            yield Violation(
                narrowings[0],
                f"these coordinates are held in {precision.dtype}: "
                f"from {precision.exact_integers // 2:,} pixels on, they can be off by half a pixel",
                "keep the grid in float32, and cast only what is sampled with it",
                because=precision,
                causes={f"in {precision.dtype} too": narrowings[-1], "used": use},
            )
        reported.update(narrowings)


def _uses(program: Program) -> Iterator[tuple[Value, Value]]:
    """Yields each operation that takes coordinates, with them."""
    for sample in program.find("grid_sample"):
        if grid := sample.argument(1, "grid"):
            yield sample, grid
    for total in program.find("add"):
        if len(total.args) != 2:
            continue
        for grid, offsets in (total.args, total.args[::-1]):
            is_pair = grid.half and _is_pixel_grid(grid) and _is_data(offsets)
            if is_pair and not any(each.op in ("sin", "cos") for each in consumers(program, total, _BUILDS_GRID)):
                yield total, grid


def _carries_coordinates(step: Value) -> bool:
    return step.op in _BUILDS_GRID and step.dtype != BOOL


def _sources(value: Value) -> list[Value]:
    """Returns the tensors that a grid is built from, without the indices that pick from it."""
    found, pending = [], [value]
    for step in pending:
        if step.op in _BUILDS_GRID and len(pending) < 64:
            operands = step.args[:1] if step.op in MOVES | {"stack", "cat"} else step.args
            pending += (item for operand in operands for item in as_list(operand))
        elif not step.is_scalar:
            found.append(step)
    return found


def _is_long_range(step: Value) -> bool:
    if step.op != "linspace":
        return step.op == "arange" and bounds(step).magnitude > _FEW_POINTS
    count = step.argument(2, "steps")
    return count is not None and (count.number is None or count.number > _FEW_POINTS)


def _narrows_a_range(step: Value) -> bool:
    if step.op == "cast" and step.half and not step.args[0].half:
        return any(map(_is_long_range, _sources(step)))
    return step.half is not None and _is_long_range(step)


def _is_pixel_grid(value: Value) -> bool:
    ranges = [each for each in _sources(value) if not is_factor(each)]
    return bool(ranges) and all(_is_long_range(each) and bounds(each).magnitude > _FEW_POINTS for each in ranges)


def _is_data(value: Value) -> bool:
    if value.op == "index" and not value.library:  # a slice of an argument
        return True
    return value.library == "torch" and not any(each.op in _NOT_OFFSETS for each in _sources(value))


RULE = Rule("FP408", "coordinates-in-half", __doc__, check, in_tests=False, sees=Sees.SCENARIOS, defers_to=("FP404",))
