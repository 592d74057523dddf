"""A total or a counter grows in half precision.

## What it does

Finds a half-precision total that is added to in a loop or across calls, `index_add_` and `scatter_add_` into one, and
`cumsum` of half-precision probabilities. Sums of `.item()`, short literal loops and compensated sums are left alone,
and so are `sum` and `mean`, which accumulate in float32.

## Why it matters

Once the total is large, each term is under half its spacing. Adding 1 five thousand times gives 256 in bfloat16 and
2,048 in float16.

## Example

```python
import torch

total = torch.zeros((), dtype=torch.bfloat16)
for _ in range(5000):
    total += torch.ones(())  # FP205
result = total
```

## Use instead

```python
import torch

total = torch.zeros((), dtype=torch.float32)
for _ in range(5000):
    total += torch.ones(())
result = total
```

## Fix safety

Unsafe: the total becomes float32, which the code that reads it may not expect. Offered where its dtype is written at
its creation.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rewrite, Rule, Value, Violation, dtypes, rewrites, updates


def check(program: Program) -> Iterator[Violation]:
    for update in updates.updates(program):
        if update.kind == "total":
            is_own = update.start.half and update.start.op != "cast"
            change = rewrites.with_dtype(update.start, "float32") if is_own else None
            yield _violation(update.at, update.precision, rewrites.rewrite("start the total in float32", change))
    for at in (*updates.scattered_totals(program), *updates.cumulative_probabilities(program)):
        if at.precision:
            yield _violation(at, at.precision, None)


def _violation(at: Value, precision: dtypes.Precision, fix: Rewrite | None) -> Violation:
    return Violation(
        at,
        f"this total grows in {precision.dtype}: a term under 1/{2 * precision.exact_integers} of it is always lost",
        "accumulate in float32",
        because=precision,
        fix=fix,
    )


RULE = Rule("FP205", "half-accumulator", __doc__, check)
