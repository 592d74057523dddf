"""Attention scores are scaled only after their float16 product.

## What it does

Finds `(q @ k.mT) * scale` in float16, by any matmul or `einsum`, on its way into a softmax. bfloat16, normalised
queries and keys, and a product with weights are left alone.

## Why it matters

The product is rounded to float16 before the scale shrinks it. With 64 channels, a score of 8,200 is already infinite,
and the softmax of that row is NaN. Most models never get there; some do late in training.

Whether that happens depends on the values. This reports an overflow on the line, if there is one:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --formats fp16
```

## Example

```python
import torch

q = k = torch.full((2, 64), 40.0, dtype=torch.float16)
scores = (q @ k.mT) * 64**-0.5  # FP701
result = scores.softmax(-1)
```

## Use instead

```python
import torch

q = k = torch.full((2, 64), 40.0, dtype=torch.float16)
scores = (q * 64**-0.5) @ k.mT
result = scores.softmax(-1)
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.bounds import bounds
from fplint.lint.query.graph import MOVES, ancestors, origin
from fplint.lint.query.patterns import scaled
from fplint.lint.stubs.table import MATMULS
from fplint.lint.symbolic.dtypes import FLOAT16

_ADDS_BIAS = MOVES | {"add", "sub", "masked_fill", "where", "setitem", "either"}
_PRODUCTS = MATMULS - {"linear", "addmm", "baddbmm"}


def check(program: Program) -> Iterator[Violation]:
    for softmax in program.find("softmax"):
        for step in ancestors(softmax.args[0], _ADDS_BIAS):
            if product := _shrunk_product(step):
                yield Violation(
                    step,
                    "these scores are scaled after their float16 product, which is infinite above 65,504",
                    "scale the queries before the product, or use F.scaled_dot_product_attention",
                    because=product.half,
                    causes={"multiplied in float16": product},
                )
                break


def _shrunk_product(step: Value) -> Value | None:
    if (parts := scaled(step)) is None:
        return None
    scores, factor = parts
    if factor.number is not None and (abs(factor.number) >= 1) == (step.op == "mul"):
        return None
    products = (each for each in ancestors(scores, MOVES | {"add"}) if each.op in _PRODUCTS)
    return next((each for each in products if each.dtype == FLOAT16 and _may_be_large(each)), None)


def _may_be_large(product: Value) -> bool:
    sides = [origin(arg) for arg in product.args if arg.text is None]
    if any(side.op in ("parameter", "buffer") for side in sides) or bounds(product).magnitude <= 1:
        return False
    return not all(bounds(side).magnitude <= 8 for side in sides)


RULE = Rule("FP701", "scores-scaled-late", __doc__, check, default=False, in_tests=False, sees=Sees.GUESSES)
