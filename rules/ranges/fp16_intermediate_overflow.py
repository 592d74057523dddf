"""An intermediate result overflows float16.

## What it does

Finds, in float16, the squares inside a norm or a distance, areas (`prod`, or a product of coordinate differences) and
a `sum` with no `dim`. Bounded operands, `F.rms_norm` and bfloat16 are left alone.

## Why it matters

Anything over 255 has a square beyond 65,504. A hand-written RMSNorm of [300, 1] gives 0 instead of 1.414.

## Example

```python
import torch

x = torch.tensor([300.0, 1.0], dtype=torch.float16)
result = x * torch.rsqrt(x.pow(2).mean())  # FP406
```

## Use instead

```python
import torch

x = torch.tensor([300.0, 1.0], dtype=torch.float16)
result = x * torch.rsqrt(x.float().pow(2).mean())
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, ranges

_HARM = {
    "square": "this square is computed in float16, and is infinite for values above 255",
    "product": "this product is computed in float16, and is infinite from 256 x 256",
    "sum": "this sum over a whole tensor is rounded to float16, and is infinite above 65,504",
}


def check(program: Program) -> Iterator[Violation]:
    for at, kind in () if program.is_test else ranges.overflowing_steps(program):
        yield Violation(at, _HARM[kind], "cast the operands to float32 first", because=at.precision)


RULE = Rule("FP406", "fp16-intermediate-overflow", __doc__, check)
