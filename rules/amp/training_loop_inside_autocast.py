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

from fplint.lint import Program, Rule, Violation
from fplint.lint.query.scaling import is_optimizer
from fplint.lint.symbolic import events


def check(program: Program) -> Iterator[Violation]:
    if program.has(events.AutocastCacheCleared):
        return
    for step in program.events(events.OptimizerStep, events.ScalerStep):
        region = step.context.autocast.outermost
        if region is None or not region.caches_weights or not is_optimizer(program, step.optimizer):
            continue
        loop = next((loop for loop in step.context.loops if loop.repeats and loop.order > region.order), None)
        passes = [each for each in program.near(step, *events.BACKWARDS) if loop in each.context.loops]
        if any(isinstance(each, events.Backward | events.ScaledBackward) and each.loss.mixed for each in passes):
            yield Violation(
                region,
                "autocast stays open across optimizer steps, so the forward pass keeps using its cached, stale weights",
                "enter autocast inside the loop, around the forward pass and the loss only",
                causes={"the weights change": step},
            )


RULE = Rule("FP307", "training-loop-inside-autocast", __doc__, check)
