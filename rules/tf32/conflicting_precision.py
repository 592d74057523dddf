"""Two TF32 settings in a row contradict each other.

## What it does

Finds a write that contradicts an earlier one on the same path, with no computation or `yield` between them. Branches,
code that saves and restores a flag, and a broad setting followed by a narrower one are left alone.

## Why it matters

One of the two is not what the author meant, and torch may end up between them. After `"high"` and then `allow_tf32 =
False`, `get_float32_matmul_precision()` raises. After `"high"`, `torch.backends.fp32_precision = "ieee"` leaves TF32
on.

## Example

```python
import torch

torch.set_float32_matmul_precision("high")
torch.backends.cuda.matmul.allow_tf32 = False  # FP103
result = torch.get_float32_matmul_precision()
```

## Use instead

```python
import torch

torch.set_float32_matmul_precision("highest")
result = torch.get_float32_matmul_precision()
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation
from fplint.lint.query.tf32 import access_pairs, computes_between, disagree, is_restored


def check(program: Program) -> Iterator[Violation]:
    for first, second in access_pairs(program):
        a, b = first.at.context, second.at.context
        if not disagree(first, second) or a.root is not b.root or a.path != b.path or not second.covers(first):
            continue
        is_mixed = first.is_legacy != second.is_legacy and second.scope != "all"  # that is FP104's
        if is_mixed or computes_between(program, first, second) or is_restored(program, second):
            continue
        yield Violation(
            second.at,
            f"{second} contradicts the earlier {first}",
            "keep one of the two settings",
            causes={f"TF32 switched {'on' if first.tf32 else 'off'}": first.at},
        )


RULE = Rule("FP103", "conflicting-precision", __doc__, check)
