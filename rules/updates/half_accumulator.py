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

from fplint.lint import Program, Rewrite, Rule, Sees, Value, Violation, rewrites
from fplint.lint.query.graph import MOVES, origin
from fplint.lint.query.updates import INITIALISERS, half_updates, initial_value
from fplint.lint.symbolic.dtypes import DTypeInfo


def check(program: Program) -> Iterator[Violation]:
    for update in half_updates(program):
        if update.kind == "total":
            is_own = update.start.half and update.start.op != "cast"
            change = rewrites.with_dtype(update.start, "float32") if is_own else None
            yield _violation(update.at, update.precision, rewrites.rewrite("start the total in float32", change))
    for at in program.find("index_add", "scatter_add", "cumsum"):
        if at.half and (_sums_probabilities(at) if at.op == "cumsum" else _scatters_many_terms(at)):
            yield _violation(at, at.half, None)


def _sums_probabilities(cumsum: Value) -> bool:
    source = origin(cumsum.args[0], MOVES | {"sort", "topk"})
    return source.op == "softmax" or (source.op == "div" and origin(source.args[-1]).op == "sum")


def _scatters_many_terms(scatter: Value) -> bool:
    """Returns whether one slot of `index_add_` or `scatter_add_` may take any number of terms."""
    index = scatter.argument(2, "index")
    if index is None or origin(index).op in ("nonzero", "argwhere", "arange", "argmax"):
        return False  # such indices are all different
    return initial_value(scatter.args[0]).op in INITIALISERS and all(loop.repeats for loop in scatter.context.loops)


def _violation(at: Value, precision: DTypeInfo, fix: Rewrite | None) -> Violation:
    return Violation(
        at,
        f"this total grows in {precision.dtype}: a term under {precision.lost_fraction} of it is always lost",
        "accumulate in float32",
        because=precision,
        fix=fix,
    )


RULE = Rule("FP205", "half-accumulator", __doc__, check, sees=Sees.PROJECT)
