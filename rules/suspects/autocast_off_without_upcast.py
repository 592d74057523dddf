"""Autocast is switched off around a computation, but its input is still half precision.

## What it does

Finds arithmetic under `autocast(enabled=False)` on a tensor that autocast made half precision before the region began.

## Why it matters

Switching autocast off widens nothing. It even stops autocast from running `pow`, `exp`, `log` and `sum` in float32, so
the region is less exact than the code around it. Whether that matters depends on the values:
`fplint profile model.py` measures the error under autocast, and names the line of an overflow.

## Example

```python
import torch

with torch.autocast("cpu", dtype=torch.bfloat16):
    y = torch.tensor([[150.0], [0.0]]) @ torch.tensor([[2.0]])
    with torch.autocast("cpu", enabled=False):
        result = y.square().mean()  # FP710
```

## Use instead

```python
import torch

with torch.autocast("cpu", dtype=torch.bfloat16):
    y = torch.tensor([[150.0], [0.0]]) @ torch.tensor([[2.0]])
    with torch.autocast("cpu", enabled=False):
        result = y.float().square().mean()
```

## Fix safety

No fix is offered: code after the region may expect the half-precision dtype.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.stubs.table import AUTOCAST_WIDENS, MATMULS
from fplint.lint.symbolic.context import OFF


def check(program: Program) -> Iterator[Violation]:
    reported = set()
    for at in program.find(*AUTOCAST_WIDENS, *MATMULS, "mean", "var", "std", "sqrt"):
        region = at.context.autocast
        if region.enabled is False and region is not OFF and id(region) not in reported and _is_from_autocast(at):
            reported.add(id(region))
            yield Violation(
                at,
                f"autocast is off here, but this {at.op} still gets a {at.dtype} input and computes in it",
                "cast the input with .float() at the start of the region",
                because=at.half,
            )


def _is_from_autocast(at: Value) -> bool:
    """Returns False for a dtype that the code, or a cast of the whole model, has chosen."""
    if at.half is None or any(arg.op in ("parameter", "cast") for arg in at.args):
        return False
    is_assumed_autocast = at.half.how == "made" and at.half.seed is not None and at.half.seed.under_autocast
    return at.half.how == "autocast to" or is_assumed_autocast


RULE = Rule(
    "FP710",
    "autocast-off-without-upcast",
    __doc__,
    check,
    default=False,
    in_tests=False,
    sees=Sees.SCENARIOS,
    defers_to=("FP406", "FP702", "FP705"),
)
