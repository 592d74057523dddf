"""A new scaler is built for each step or epoch.

## What it does

Finds a `GradScaler` that is built inside a loop, or in a function that takes one step, while its optimizer lives on.
One scaler for each fold or trial, and one whose state is restored, are left alone.

## Why it matters

A scaler starts too high, and skips steps until it has halved its way down. A new one forgets that. If it is new at
every step, every step may be skipped.

## Example

```python
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False)
nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(20):
    scaler = torch.amp.GradScaler("cpu")  # FP305
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(torch.ones(1, 1)).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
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
scaler = torch.amp.GradScaler("cpu")
for _ in range(20):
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

from fplint.lint import Program, Rule, Violation, scaling


def check(program: Program) -> Iterator[Violation]:
    for scaler, step in scaling.recreated_scalers(program):
        yield Violation(
            scaler,
            "this scaler is built anew while its optimizer lives on, so it forgets its scale and skips steps each time",
            "build it once, beside the optimizer",
            causes={"the optimizer is made": step.args[1]},
        )


RULE = Rule("FP305", "scaler-recreated", __doc__, check)
