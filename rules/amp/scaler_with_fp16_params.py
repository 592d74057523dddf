"""A scaler is used on float16 weights.

## What it does

Finds trainable float16 parameters that are stepped through a `GradScaler`, or a framework's. It replaces FP201 and
FP202, and has the same exemptions.

## Why it matters

A scaler unscales the gradients in place, which would underflow in float16. It refuses, with "Attempting to unscale
FP16 gradients".

## Example

```python
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False).half()
nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for _ in range(2):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(torch.ones(1, 1)).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # FP306
    scaler.update()
result = model.weight
```

## Use instead

```python
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False)
nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for _ in range(2):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(torch.ones(1, 1)).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
result = model.weight
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation
from fplint.lint.query.optimizers import half_trainings


def check(program: Program) -> Iterator[Violation]:
    for training in half_trainings(program):
        if training.scaler_refuses:
            yield Violation(
                training.step,
                'a scaler steps float16 weights, and raises "Attempting to unscale FP16 gradients"',
                "keep the trainable weights in float32: autocast casts them where it helps",
                because=training.precision,
                causes={"given to the optimizer": training.optimizer},
            )


RULE = Rule("FP306", "scaler-with-fp16-params", __doc__, check, sees=Sees.PROJECT)
