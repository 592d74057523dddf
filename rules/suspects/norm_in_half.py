"""A hand-written norm takes its statistics in half precision.

## What it does

Finds a half-precision variance or mean of squares whose root then divides a tensor. It leaves alone a function that
tests the dtype first, the statistics of weights, and a square that FP406 reports.

## Why it matters

In float16 a variance is infinite once the values spread by more than 255, and the norm then gives zeros. The gradient
of its root can overflow when the variance is tiny. In bfloat16 each step keeps under 3 digits. torch's own norms work
in float32 inside.

Whether that matters depends on the values. This gives each layer's error, and reports an overflow if there is one:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --train --formats fp16,bf16
```

## Example

```python
import torch

x = torch.tensor([300.0, -300.0], dtype=torch.float16)
variance = x.var(correction=0)  # FP705
result = (x - x.mean()) * torch.rsqrt(variance + 1e-5)
```

## Use instead

```python
import torch
import torch.nn.functional as F

x = torch.tensor([300.0, -300.0], dtype=torch.float16)
result = F.layer_norm(x, (2,))
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.graph import MOVES, ancestors, consumers, origin, squared
from fplint.lint.query.patterns import square_roots
from fplint.lint.symbolic.events import HalfTested

_GUARDS = MOVES | {"add", "clamp"}


def check(program: Program) -> Iterator[Violation]:
    for root in square_roots(program, inverse=True):
        at = _half_statistic(root)
        if at is None or origin(at.args[0]).op in ("parameter", "buffer") or not _normalises(program, root):
            continue
        if not any(test.context.call is at.context.call for test in program.near(at, HalfTested)):
            yield Violation(
                at,
                f"this norm's statistics are computed in {at.dtype}, where torch's own norms use float32",
                "use F.layer_norm or F.rms_norm, or cast to float32 first and back afterwards",
                because=at.half,
                causes={"root taken": root},
            )


def _half_statistic(root: Value) -> Value | None:
    """Returns the variance, or the square that is averaged, under a root."""
    for step in ancestors(root.args[0], _GUARDS):
        if step.op == "var" and step.half:
            return step
        if step.op in ("mean", "sum") and squared(square := origin(step.args[0])) and square.half:
            return square
    return None


def _normalises(program: Program, root: Value) -> bool:
    is_inverse = root.op == "rsqrt" or (root.op == "pow" and root.args[-1].number == -0.5)
    users = consumers(program, root, _GUARDS)
    return any(user.op == "mul" if is_inverse else user.op in ("div", "reciprocal") for user in users)


RULE = Rule(
    "FP705", "norm-in-half", __doc__, check, default=False, in_tests=False, sees=Sees.GUESSES, defers_to=("FP406",)
)
