"""A hand-written update is applied to half-precision weights.

## What it does

Finds `p -= lr * g`, `p.data = p.data - ...`, `add_`, `addcdiv_` and the like on a half-precision parameter or buffer.
Residual additions, compensated (Kahan) sums and one-off merges of weights are left alone.

## Why it matters

As with an optimizer, a small step is rounded away: 1,000 steps of 1e-4 from 1.0 end at 1.0, not 0.9.

## Example

```python
import torch
from torch import nn

weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
for _ in range(1000):
    weight.grad = None
    weight.sum().backward()
    with torch.no_grad():
        weight -= 1e-4 * weight.grad  # FP203
result = weight
```

## Use instead

```python
import torch
from torch import nn

weight = nn.Parameter(torch.ones(1))
for _ in range(1000):
    weight.grad = None
    weight.sum().backward()
    with torch.no_grad():
        weight -= 1e-4 * weight.grad
result = weight
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation
from fplint.lint.query.updates import half_updates


def check(program: Program) -> Iterator[Violation]:
    for update in half_updates(program):
        if update.kind == "step":
            precision = update.precision
            yield Violation(
                update.at,
                f"this updates {precision.dtype} weights in place: "
                f"a step under {precision.lost_fraction} of a weight is always lost",
                "update a float32 copy and cast it for the forward pass, or use Kahan summation",
                because=precision,
            )


RULE = Rule("FP203", "half-inplace-update", __doc__, check, sees=Sees.PROJECT)
