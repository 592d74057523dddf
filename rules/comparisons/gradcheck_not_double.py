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

from fplint.lint import Program, Rule, Violation, comparisons, rewrites


def check(program: Program) -> Iterator[Violation]:
    for call in program.find("gradcheck"):
        inputs = [] if "eps" in call.kwargs else comparisons.narrow_inputs(program, call)
        if inputs:
            changes = [rewrites.with_dtype(each, "float64") for each in inputs]
            yield Violation(
                call,
                f"gradcheck's step of 1e-6 drowns in {inputs[0].dtype}'s rounding, so correct gradients fail",
                "make the inputs float64",
                because=inputs[0].precision,
                fix=rewrites.rewrite("make the inputs float64", *changes),
            )


RULE = Rule("FP603", "gradcheck-not-double", __doc__, check)
