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

from fplint.lint import Program, Rule, Violation
from fplint.lint.symbolic import events


def check(program: Program) -> Iterator[Violation]:
    restored = {event.scaler for event in program.events(events.ScalerRestored)}
    for step in program.events(events.ScalerStep):
        scaler, start = step.scaler, step.scaler.kwargs.get("init_scale")
        if scaler.op != "scaler" or scaler in restored or (start is not None and start.number is None):
            continue
        is_lazy = any(isinstance(test, tuple) and test[0] in ("is", "hasattr") for test in scaler.context.path)
        per_pass = any(loop.repeats and loop.order > step.optimizer.order for loop in scaler.context.loops)
        if not is_lazy and (per_pass or _serves_one_step(program, step)):
            yield Violation(
                scaler,
                "this scaler is built anew while its optimizer lives on, "
                "so it forgets its scale and skips steps each time",
                "build it once, beside the optimizer",
                causes={"the optimizer is made": step.optimizer},
            )


def _serves_one_step(program: Program, step: events.ScalerStep) -> bool:
    """Returns whether a function that another file calls builds the scaler and steps an older optimizer once."""
    made, optimizer = step.scaler.context, step.optimizer
    if made.call is None or made.call.site or made.call.name == "__init__" or made.root is not step.context.root:
        return False
    is_argument = optimizer.op in ("", "attribute", "item of") and optimizer.context.call is not None
    is_older = optimizer.order < made.call.order or is_argument
    return is_older and not any(user.context.loops for user in program.users(step.scaler))


RULE = Rule("FP305", "scaler-recreated", __doc__, check)
