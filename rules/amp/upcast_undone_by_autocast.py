"""Autocast undoes a cast to float32 before a matmul.

## What it does

Finds a matmul under autocast whose operands were cast to float32 inside the region. `enabled=False`, float64 and
masks are left alone.

## Why it matters

Autocast casts the operands of a matmul down again, whatever their dtype. The result has the error that the cast was
meant to avoid.

## Example

```python
import torch

a, b = torch.full((1, 1), 1.002), torch.ones(1, 1)
with torch.autocast("cpu", dtype=torch.bfloat16):
    result = a.float() @ b.float()  # FP308
```

## Use instead

```python
import torch

a, b = torch.full((1, 1), 1.002), torch.ones(1, 1)
with torch.autocast("cpu", dtype=torch.bfloat16):
    with torch.autocast("cpu", enabled=False):
        result = a.float() @ b.float()
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation
from fplint.lint.query.casting import upcast_operands
from fplint.lint.stubs.table import MATMULS


def check(program: Program) -> Iterator[Violation]:
    for matmul in program.find(*MATMULS):
        upcasts, precision = upcast_operands(matmul), matmul.context.autocast.precision
        if not upcasts:
            continue
        yield Violation(
            matmul,
            f"autocast runs this matmul in {precision.dtype if precision else 'half precision'}, "
            "although its operands were cast to float32",
            "wrap it in torch.autocast(device_type, enabled=False)",
            because=precision,
            causes={"cast to float32": upcasts[0]},
        )


RULE = Rule("FP308", "upcast-undone-by-autocast", __doc__, check, sees=Sees.SCENARIOS)
