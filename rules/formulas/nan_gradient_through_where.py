"""`where` hides a singularity from the result but not from the gradient.

## What it does

Finds `torch.where` whose condition keeps a tensor away from a `log`, `sqrt`, `exp` or division in one of its
branches. Code under `no_grad`, tensors that need no gradient, clamped operands and a second, inner `where` are left
alone.

## Why it matters

Both branches are differentiated. The one that is not taken contributes 0 times an infinite derivative, which is NaN.

## Example

```python
import torch

x = torch.zeros(1, requires_grad=True)
torch.where(x > 0, torch.sqrt(x), 0.0).backward()  # FP506
result = x.grad
```

## Use instead

```python
import torch

x = torch.zeros(1, requires_grad=True)
safe = torch.where(x > 0, x, 1.0)
torch.where(x > 0, torch.sqrt(safe), 0.0).backward()
result = x.grad
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, gradients


def check(program: Program) -> Iterator[Violation]:
    for where in () if program.is_test else program.find("where"):
        if where.library == "torch" and where.context.grad and (step := gradients.guarded_singularity(where)):
            name = "division" if step.op == "div" else step.op
            yield Violation(
                where,
                f"where hides this {name}'s bad inputs from the result only: their gradient is NaN",
                f"make the operand safe before the {name}, with a clamp or a second where",
                causes={name: step},
            )


RULE = Rule("FP506", "nan-gradient-through-where", __doc__, check)
