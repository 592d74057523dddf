"""A running sum is computed in half precision.

## What it does

Finds `cumsum` of half-precision fractions, such as gates, decays or durations. Counts of a mask are left alone, and so
is a sum that FP205 or FP409 reports.

## Why it matters

Each partial sum is rounded to the spacing of its own size: in bfloat16, to 2 from 256 on. Code that takes differences
of partial sums, as chunked recurrences do, gets 0 or several times the true step.

Whether that matters depends on the values. This gives each layer's error, for sequences as long as the batch's:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --formats bf16,fp16
```

## Example

```python
import torch

steps = torch.full((4096,), 0.125, dtype=torch.bfloat16)
elapsed = steps.cumsum(0)  # FP708
result = elapsed[-1] - elapsed[-2]
```

## Use instead

```python
import torch

steps = torch.full((4096,), 0.125, dtype=torch.bfloat16)
elapsed = steps.cumsum(0, dtype=torch.float32)
result = elapsed[-1] - elapsed[-2]
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation
from fplint.lint.query.graph import is_whole


def check(program: Program) -> Iterator[Violation]:
    for cumsum in program.find("cumsum"):
        if (precision := cumsum.half) and cumsum.library == "torch" and not is_whole(cumsum.args[0]):
            yield Violation(
                cumsum,
                f"this running sum is in {precision.dtype}: "
                f"a step under {precision.lost_fraction} of the sum so far does not show",
                "use cumsum(dim, dtype=torch.float32)",
                because=precision,
            )


RULE = Rule(
    "FP708",
    "cumsum-in-half",
    __doc__,
    check,
    default=False,
    in_tests=False,
    sees=Sees.GUESSES,
    defers_to=("FP205", "FP409"),
)
