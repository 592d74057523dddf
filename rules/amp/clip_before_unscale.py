"""Gradients are clipped while they are still scaled.

## What it does

Finds `clip_grad_norm_` or `clip_grad_value_` between a scaled backward pass and `scaler.step`, with no `unscale_`
before it. A threshold that is multiplied by `get_scale()`, and a framework's own clipping, are left alone.

## Why it matters

The gradients are clipped at the threshold and then divided by the scale, 65,536 by default. Every step is that much
too small.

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
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)  # FP302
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
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
for _ in range(2):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(torch.ones(1, 1)).float().sum()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    scaler.step(optimizer)
    scaler.update()
result = model.weight
```

## Fix safety

Unsafe: steps get much larger, and the learning rate may have been tuned to the bug.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, rewrites, scaling


def check(program: Program) -> Iterator[Violation]:
    fixed = set()
    for clip, backward, step in scaling.clips_while_scaled(program):
        change = None
        # One `unscale_` serves every clip before a step, and it has to run exactly when the step does.
        if step and step not in fixed and step.context.call is clip.context.call and clip.context.implies(step.context):
            fixed.add(step)
            names = rewrites.receiver(step), rewrites.argument(step, 0, "optimizer")
            change = rewrites.line_before(clip.node, "{0:atom}.unscale_({1})", *names)
        yield Violation(
            clip,
            "gradients are clipped while still scaled, so the real threshold is up to 65,536 times smaller",
            "call scaler.unscale_(optimizer) first"
            if step
            else "use the framework's own clipping, which unscales first",
            causes={"scaled": backward},
            fix=rewrites.rewrite("unscale before clipping", change),
        )


RULE = Rule("FP302", "clip-before-unscale", __doc__, check)
