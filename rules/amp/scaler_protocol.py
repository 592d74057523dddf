"""A scaler's calls are missing or out of order.

## What it does

Finds `scaler.step` with no `update()` before the next one, `unscale_` twice for one step, and a backward pass that is
not scaled before `scaler.step`. One update for several optimizers, gradient accumulation and a scaler that other code
can reach are left alone.

## Why it matters

The first two raise on a later iteration. The third raises or, beside a scaled loss, divides its gradients by the
scale and so silently drops them.

## Example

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
    scaler.step(optimizer)  # FP304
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

Unsafe: it adds the missing `update()` or `scale()`, which changes what training does.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, rewrites, scaling


def check(program: Program) -> Iterator[Violation]:
    steps = list(scaling.steps_without_update(program))
    for step in steps:
        is_last = step is steps[-1] and not program.has("scaler.update")
        change = rewrites.line_after(step.node, "{0:atom}.update()", rewrites.receiver(step)) if is_last else None
        yield Violation(
            step,
            "no scaler.update() comes between two steps of this optimizer, so the second one raises",
            "call scaler.update() once in each iteration, after the last scaler.step",
            causes={"the scaler is made": step.args[0]},
            fix=rewrites.rewrite("update the scaler", change),
        )
    for unscale, other in scaling.repeated_unscales(program):
        done = {"scaler.unscale": "already unscaled", "scaler.step": "already stepped"}.get(other.op, "updated only")
        yield Violation(
            unscale,
            "unscale_ raises here: it may run only once between updates, and before the step",
            "unscale once, just before clipping and scaler.step",
            causes={done: other},
        )
    for backward, step in scaling.unscaled_before_step(program):
        loss, scaler = rewrites.receiver(backward), rewrites.receiver(step)
        is_near = backward.context.call is step.context.call and backward.args[0].op != "either"
        change = rewrites.replace(backward.node, "{0:atom}.scale({1}).backward()", scaler, loss) if is_near else None
        yield Violation(
            backward,
            "this loss is not scaled, yet scaler.step divides its gradients by the loss scale",
            "call scaler.scale(loss).backward()",
            causes={"stepped through the scaler": step},
            fix=rewrites.rewrite("scale the loss", change if rewrites.has_no_arguments(backward) else None),
        )


RULE = Rule("FP304", "scaler-protocol", __doc__, check)
