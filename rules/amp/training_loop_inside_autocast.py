"""Autocast stays open across optimizer steps.

## What it does

Finds an autocast region around a loop that runs a forward pass and steps an optimizer. `cache_enabled=False` and
inference are left alone.

## Why it matters

Autocast casts each weight once and keeps the copy until the outermost region ends. Every later forward pass uses the
first step's weights.

## Example

```python
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False)
nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with torch.autocast("cpu", dtype=torch.bfloat16):  # FP307
    for _ in range(20):
        optimizer.zero_grad()
        loss = model(torch.ones(1, 1)).square().sum()
        loss.backward()
        optimizer.step()
result = loss
```

## Use instead

```python
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False)
nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(20):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = model(torch.ones(1, 1)).square().sum()
    loss.backward()
    optimizer.step()
result = loss
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, scaling


def check(program: Program) -> Iterator[Violation]:
    for region, step in scaling.loops_inside_autocast(program):
        yield Violation(
            region,
            "autocast stays open across optimizer steps, so the forward pass keeps using its cached, stale weights",
            "enter autocast inside the loop, around the forward pass and the loss only",
            causes={"the weights change": step},
        )


RULE = Rule("FP307", "training-loop-inside-autocast", __doc__, check)
