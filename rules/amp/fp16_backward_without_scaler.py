"""A loss from float16 autocast is backpropagated without a scaler.

## What it does

Finds a plain `backward()` on a loss whose forward pass ran under float16 autocast, which is CUDA's default. bfloat16,
a dtype that is not known, manual scaling, frameworks that scale for you, and features that no gradient returns to are
left alone.

## Why it matters

The backward pass runs in float16 too, where a gradient under 3e-8 is 0. Training goes on, with part of the gradient
missing.

## Example

```python
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False)
with torch.autocast("cpu", dtype=torch.float16):
    loss = 1e-8 * model(torch.ones(1, 1)).float().sum()
loss.backward()  # FP301
result = model.weight.grad
```

## Use instead

```python
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False)
with torch.autocast("cpu", dtype=torch.bfloat16):
    loss = 1e-8 * model(torch.ones(1, 1)).float().sum()
loss.backward()
result = model.weight.grad
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, scaling


def check(program: Program) -> Iterator[Violation]:
    for backward in () if program.is_test else scaling.unscaled_fp16_backwards(program):
        yield Violation(
            backward,
            "this backward pass runs in float16 without loss scaling: gradients under 3e-8 become 0",
            "use torch.amp.GradScaler, or autocast to bfloat16",
            because=backward.args[0].mixed,
        )


RULE = Rule("FP301", "fp16-backward-without-scaler", __doc__, check)
