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

import math
from collections.abc import Iterator

from fplint.lint import Program, Rewrite, Rule, Sees, Value, Violation, rewrites
from fplint.lint.query.bounds import bounds
from fplint.lint.query.casting import casts
from fplint.lint.query.constants import CONSTANT_OPERANDS, ConstantUse, constants_in
from fplint.lint.query.graph import MOVES, ancestors, constant_of, origin
from fplint.lint.symbolic.dtypes import BFLOAT16, HALF, DTypeInfo


def check(program: Program) -> Iterator[Violation]:
    for use in (*constants_in(program), *_constants_narrowed(program)):
        at, number, precision = use.at, use.number, use.at.half
        if precision is None or abs(number) <= _largest(precision):
            continue
        # A product is computed in float32 and then rounded, so a small factor keeps it finite.
        if at.op == "mul" and bounds(at).magnitude <= _largest(precision):
            continue
        end = "min" if number < 0 else "max"
        yield Violation(
            at,
            f"{number:.3g} does not fit in {precision.dtype}, whose largest value is {_largest(precision):.5g}",
            f"use torch.finfo(x.dtype).{end}, or compute this in float32",
            because=precision,
            fix=_use_limit(use, end),
        )


def _largest(precision: DTypeInfo) -> float:
    """Returns the largest finite value. An undecided half may be bfloat16, so it gets that range."""
    return (DTypeInfo(BFLOAT16) if precision.dtype == HALF else precision).format.max


def _constants_narrowed(program: Program) -> Iterator[ConstantUse]:
    """Yields each constant of a wider tensor that is then cast to half precision, or added to it in place."""
    passes = MOVES | {"triu", "tril", "masked_fill", "setitem", "where", "mul", "fill", "full", "tensor"}
    added = [each for each in program.find("add") if each.in_place]
    for at in (*casts(program), *added):
        if not at.half or at.args[-1].half or (at.op == "add" and constant_of(at.args[-1]) is not None):
            continue
        for step in ancestors(at.args[-1], lambda each: each.op in passes and not each.half):
            if step.op == "mul" and bounds(step).magnitude == math.inf and not _scales_a_mask(step):
                break
            if step.op not in passes or step.half:
                continue
            for index, keyword in CONSTANT_OPERANDS.get(step.op, ()):
                source = step.argument(index, keyword)
                if source is not None and source.number is not None and math.isfinite(source.number):
                    yield ConstantUse(at, source.number, source, index, keyword)


def _scales_a_mask(product: Value) -> bool:
    return any(origin(arg).op == "sub" and origin(arg).args[0].number == 1 for arg in product.args)


def _use_limit(use: ConstantUse, end: str) -> Rewrite | None:
    at = use.at
    tensor = rewrites.operand(at, 0)
    if at.op != "masked_fill" or not rewrites.is_name(tensor):
        return None
    written = rewrites.argument(at, None, use.keyword) or rewrites.operand(at, use.position)
    return rewrites.rewrite(
        "use the dtype's limit", rewrites.replace(written, f"{{torch}}.finfo({{0}}.dtype).{end}", tensor)
    )


RULE = Rule("FP401", "constant-overflows-half", __doc__, check, in_tests=False, sees=Sees.SCENARIOS)
