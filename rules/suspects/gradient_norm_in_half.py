"""The norm of a gradient is computed in float16.

## What it does

Finds `norm` of a float16 `.grad`, as hand-written gradient clipping has it, with no `dtype=` and no cast.

## Why it matters

The result is rounded to float16, and is infinite above 65,504. Gradients that are still multiplied by the loss scale
have such a norm while each of them is finite. The step is then skipped as an overflow, or clipped to nothing.

Whether that happens depends on the values. This reports the gradients' range, and the loss scales that fit:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --train --formats fp16
```

## Example

```python
import torch

weight = torch.zeros(4, dtype=torch.float16, requires_grad=True)
weight.backward(torch.full_like(weight, 40_000))
result = weight.grad.norm()  # FP711
```

## Use instead

```python
import torch

weight = torch.zeros(4, dtype=torch.float16, requires_grad=True)
weight.backward(torch.full_like(weight, 40_000))
result = weight.grad.norm(dtype=torch.float32)
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation
from fplint.lint.query.graph import origin
from fplint.lint.symbolic.dtypes import FLOAT16


def check(program: Program) -> Iterator[Violation]:
    for norm in program.find("norm", "vector_norm"):
        if norm.dtype == FLOAT16 and origin(norm.args[0]).op == "grad":
            yield Violation(
                norm,
                "this gradient's norm is rounded to float16, and is infinite above 65,504",
                "pass dtype=torch.float32",
                because=norm.precision,
            )


RULE = Rule("FP711", "gradient-norm-in-half", __doc__, check, default=False, in_tests=False, sees=Sees.GUESSES)
