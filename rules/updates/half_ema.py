"""A moving average is stored in half precision.

## What it does

Finds an exponential moving average, in any of its spellings, that is kept in bfloat16 or float16. A decay of 0.9 or
less, and an optimizer's own averages of gradients, are left alone.

## Why it matters

Each update moves the average by less than its rounding error, so it stays put. With decay 0.999, 1,000 updates from 1
towards 2 end at 1.0, not 1.632.

## Example

```python
import torch

average = torch.ones(1, dtype=torch.bfloat16)
weight = torch.full((1,), 2.0, dtype=torch.bfloat16)
for _ in range(1000):
    average.mul_(0.999).add_(weight, alpha=0.001)  # FP204
result = average
```

## Use instead

```python
import torch

average = torch.ones(1, dtype=torch.float32)
weight = torch.full((1,), 2.0, dtype=torch.bfloat16)
for _ in range(1000):
    average.mul_(0.999).add_(weight, alpha=0.001)
result = average
```

## Fix safety

No fix is offered.
"""

import math
from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation
from fplint.lint.query.updates import half_updates


def check(program: Program) -> Iterator[Violation]:
    for update in half_updates(program):
        if update.kind == "average" and not (update.precision.seed and math.isnan(update.decay)):
            precision = update.precision
            decay = "" if math.isnan(update.decay) else f" with decay {update.decay:.6g}"
            yield Violation(
                update.at,
                f"a moving average{decay} is stored in {precision.dtype}: "
                f"a change under {precision.lost_fraction} of its value is always lost",
                "keep the average in float32",
                because=precision,
            )


RULE = Rule("FP204", "half-ema", __doc__, check, sees=Sees.SCENARIOS)
