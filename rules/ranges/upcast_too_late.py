"""A value is widened after its digits are already lost.

## What it does

Finds inexact values that are built in float32, or narrowed to it, and then cast to float64; and `.sum().float()` on
float16. Whole numbers, literals that float32 holds exactly, and random values are left alone.

## Why it matters

A cast cannot bring digits back. `torch.tensor(0.1).double()` is 0.10000000149, and a float16 sum has overflowed
before `.float()` sees it.

## Example

```python
import torch

result = torch.tensor([0.1]).double()  # FP405
```

## Use instead

```python
import torch

result = torch.tensor([0.1], dtype=torch.float64)
```

## Fix safety

Unsafe: it builds or sums the value in the wider dtype, which other users of it may not expect. Offered when the cast
is applied directly.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, casting, dtypes, ranges, rewrites


def check(program: Program) -> Iterator[Violation]:
    for cast in casting.casts(program):
        operand = cast.args[0]
        is_direct = rewrites.receiver(cast) is operand.node
        if cast.dtype == dtypes.FLOAT64 and (step := casting.rounded_before(program, cast)):
            is_fixable = is_direct and step is operand and step.op != "cast"
            change = rewrites.with_dtype(step, "float64") if is_fixable else None
            yield Violation(
                cast,
                "this value was rounded to float32 first, so float64 holds only 7 correct digits of it",
                "build it in float64, and keep it there",
                causes={"rounded to float32": step},
                fix=rewrites.rewrite("build it in float64", change),
            )
        elif ranges.widens_a_total(program, cast):
            yield Violation(
                cast,
                "the sum is rounded to float16 before this cast, and is infinite above 65,504",
                "use sum(dtype=torch.float32)",
                because=operand.precision,
                fix=rewrites.rewrite("sum in float32", rewrites.with_dtype(operand, "float32") if is_direct else None),
            )


RULE = Rule("FP405", "upcast-too-late", __doc__, check)
