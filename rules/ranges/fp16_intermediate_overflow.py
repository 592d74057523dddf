"""An intermediate result overflows float16.

## What it does

Finds, in float16, the squares inside a norm or a distance, areas (`prod`, or a product of coordinate differences) and
a `sum` with no `dim`. Bounded operands, `F.rms_norm` and bfloat16 are left alone.

## Why it matters

Anything over 255 has a square beyond 65,504. A hand-written RMSNorm of [300, 1] gives 0 instead of 1.414.

## Example

```python
import torch

x = torch.tensor([300.0, 1.0], dtype=torch.float16)
result = x * torch.rsqrt(x.pow(2).mean())  # FP406
```

## Use instead

```python
import torch

x = torch.tensor([300.0, 1.0], dtype=torch.float16)
result = x * torch.rsqrt(x.float().pow(2).mean())
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.bounds import bounds
from fplint.lint.query.casting import is_unbounded_total, only_feeds_backward, widens_a_total
from fplint.lint.query.graph import MOVES, consumers, origin, squared
from fplint.lint.query.seeds import is_seeded_without_data
from fplint.lint.stubs.table import COMPARISONS
from fplint.lint.symbolic.dtypes import FLOAT16


def check(program: Program) -> Iterator[Violation]:
    for at in program.find("pow", "square", "mul", "prod", "sum"):
        if at.dtype != FLOAT16 or at.library != "torch" or only_feeds_backward(program, at):
            continue
        if (message := _overflow(program, at)) and not is_seeded_without_data(at):
            yield Violation(at, message, "cast the operands to float32 first", because=at.precision)


def _overflow(program: Program, at: Value) -> str | None:
    """Returns the message for a square, a total or an area that is far larger than its operands."""
    if base := squared(at):
        if bounds(base).magnitude > 255 and _is_part_of_a_norm(program, at):
            return "this square is computed in float16, and is infinite for values above 255"
    elif at.op == "sum":
        is_of_squares = squared(origin(at.args[0])) is not None and bounds(at.args[0]).high > 65504
        is_widened = any(widens_a_total(program, user) for user in program.users(at))  # that is FP405's
        if is_unbounded_total(at) and not is_of_squares and not is_widened and not _is_size_unused(program, at):
            return "this sum over a whole tensor is rounded to float16, and is infinite above 65,504"
    elif bounds(at.args[0]).magnitude > 255 and (at.op == "prod" or _is_area(at)):
        return "this product is computed in float16, and is infinite from 256 x 256"
    return None


def _is_size_unused(program: Program, total: Value) -> bool:
    """Returns whether the total is only compared with a number, as a count of flags is, or is multiplied by 0."""

    def ignores_it(user: Value) -> bool:
        numbers = [each.number for each in user.args if each.number is not None]
        return bool(numbers) and (user.op in COMPARISONS or (user.op == "mul" and 0 in numbers))

    users = [each for each in consumers(program, total, {"add", "item"}) if each.op not in ("add", "item")]
    return bool(users) and all(map(ignores_it, users))


def _is_part_of_a_norm(program: Program, square: Value) -> bool:
    steps = list(consumers(program, square, MOVES | {"mean", "add", "sub", "clamp"}))
    is_error = origin(square.args[0]).op == "sub"  # a mean squared error is small
    return any(step.op in ("sum", "sqrt", "rsqrt", "div") or (step.op == "mean" and not is_error) for step in steps)


def _is_area(product: Value) -> bool:
    def is_extent(side: Value) -> bool:
        side = origin(side, MOVES | {"clamp", "relu", "abs"})
        if side.op == "add" and any(arg.is_scalar for arg in side.args):
            side = next((arg for arg in side.args if not arg.is_scalar), side)
        if side.op != "sub":
            return False
        return all(arg.op in ("index", "maximum", "minimum") for arg in side.args)

    return len(product.args) == 2 and all(map(is_extent, product.args))


RULE = Rule("FP406", "fp16-intermediate-overflow", __doc__, check, in_tests=False, sees=Sees.SCENARIOS)
