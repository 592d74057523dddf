"""A constant is too large for the half-precision tensor that it meets.

## What it does

Finds a constant beyond 65,504 that is filled into, added to or multiplied with a float16 tensor, or cast to float16
inside a mask, and `torch.finfo(torch.float32).min` with either half type. `-1e4`, `-inf` and `-1e9` in bfloat16 are
fine.

## Why it matters

Filling raises, and arithmetic gives an infinity. A row of attention scores that is all `-inf` becomes NaN in the
softmax.

## Example

```python
import torch

scores = torch.zeros(2, dtype=torch.float16)
padding = torch.ones(2, dtype=torch.bool)
result = scores.masked_fill(padding, -1e9).softmax(dim=0)  # FP401
```

## Use instead

```python
import torch

scores = torch.zeros(2, dtype=torch.float16)
padding = torch.ones(2, dtype=torch.bool)
result = scores.masked_fill(padding, torch.finfo(scores.dtype).min).softmax(dim=0)
```

## Fix safety

Unsafe: it fills with the dtype's own limit, which overflows if something is added to it later. Offered for
`masked_fill`.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rewrite, Rule, Violation, bounds, ranges, rewrites


def check(program: Program) -> Iterator[Violation]:
    for meeting in (*ranges.constants_in(program), *ranges.constants_narrowed(program)):
        at, number, precision = meeting.at, meeting.number, meeting.at.half
        if precision is None or abs(number) <= ranges.largest(precision):
            continue
        # A product is computed in float32 and then rounded, so a small factor keeps it finite.
        if at.op == "mul" and bounds.bounds(at).magnitude <= ranges.largest(precision):
            continue
        end = "min" if number < 0 else "max"
        yield Violation(
            at,
            f"{number:.3g} does not fit in {precision.dtype}, whose largest value is {ranges.largest(precision):.5g}",
            f"use torch.finfo(x.dtype).{end}, or compute this in float32",
            because=precision,
            fix=_use_limit(meeting, end),
        )


def _use_limit(meeting: ranges.Meeting, end: str) -> Rewrite | None:
    at = meeting.at
    tensor = rewrites.operand(at, 0)
    if at.op != "masked_fill" or not rewrites.is_name(tensor):
        return None
    written = rewrites.argument(at, None, meeting.keyword) or rewrites.operand(at, meeting.position)
    return rewrites.rewrite(
        "use the dtype's limit", rewrites.replace(written, f"{{torch}}.finfo({{0}}.dtype).{end}", tensor)
    )


RULE = Rule("FP401", "constant-overflows-half", __doc__, check)
