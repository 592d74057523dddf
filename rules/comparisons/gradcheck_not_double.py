"""`gradcheck` is given inputs narrower than float64.

## What it does

Finds `gradcheck` and `gradgradcheck` on inputs that need a gradient and are float32 or narrower. A call with its own
`eps` is left alone.

## Why it matters

The default step of 1e-6 is only a few times float32's spacing, so the numerical gradient is mostly rounding error and
correct code fails.

## Example

```python
import torch

x = torch.linspace(1, 2, 8, requires_grad=True)
result = torch.autograd.gradcheck(torch.sin, (x,), raise_exception=False)  # FP603
```

## Use instead

```python
import torch

x = torch.linspace(1, 2, 8, requires_grad=True, dtype=torch.float64)
result = torch.autograd.gradcheck(torch.sin, (x,), raise_exception=False)
```

## Fix safety

Unsafe: the function's other operands and parameters may have to become float64 too.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation, rewrites
from fplint.lint.query.formulas import requires_grad
from fplint.lint.query.graph import MOVES, ancestors
from fplint.lint.symbolic.dtypes import FLOAT32, HALVES
from fplint.lint.symbolic.values import Tensor, as_list


def check(program: Program) -> Iterator[Violation]:
    for call in program.find("gradcheck"):
        given = call.argument(1, "inputs")
        inputs = [each for each in as_list(given) if _is_narrow_and_checked(program, each)] if given else []
        if inputs and "eps" not in call.kwargs:
            changes = [rewrites.with_dtype(each, "float64") for each in inputs]
            yield Violation(
                call,
                f"gradcheck's step of 1e-6 drowns in {inputs[0].dtype}'s rounding, so correct gradients fail",
                "make the inputs float64",
                because=inputs[0].precision,
                fix=rewrites.rewrite("make the inputs float64", *changes),
            )


def _is_narrow_and_checked(program: Program, value: Value) -> bool:
    precision = value.precision if isinstance(value, Tensor) else None
    if precision is None or precision.dtype not in HALVES | {FLOAT32}:
        return False
    return any(map(requires_grad, ancestors(value, MOVES))) and not program.may_override(precision)


RULE = Rule("FP603", "gradcheck-not-double", __doc__, check)
