"""`optimizer.step()` follows a scaled backward pass.

## What it does

Finds an optimizer that is stepped directly after `scaler.scale(loss).backward()`. The branch without mixed precision
and a scheduler's `step()` are left alone.

## Why it matters

Only `scaler.step` divides the gradients by the scale and skips a step that overflowed. A direct step applies
gradients 65,536 times too large or, after `scaler.step`, applies them twice, infinities included.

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
    optimizer.step()  # FP303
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

Unsafe: it changes the size of every step. Offered when the scaler steps nothing else.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation, rewrites
from fplint.lint.query.scaling import first, has_unseen_code, is_optimizer, rescales_by_hand, timeline, until
from fplint.lint.symbolic import events


def check(program: Program) -> Iterator[Violation]:
    steps = program.events(events.OptimizerStep)
    found = [(step, backward) for step in steps if (backward := _bypassed_backward(program, step))]
    for step, backward in found:
        fix = None
        if len(found) == 1 and not program.has(events.ScalerStep) and step.context.call is backward.context.call:
            scaler = rewrites.receiver(backward.loss) if backward.loss.op == "scale" else None
            changes = [rewrites.replace(step.node, "{0:atom}.step({1})", scaler, rewrites.receiver(step))]
            if not program.has(events.ScalerUpdate):
                changes.append(rewrites.line_after(step.node, "{0:atom}.update()", scaler))
            fix = rewrites.rewrite("step through the scaler", *changes)
        yield Violation(
            step,
            "this step bypasses the scaler, which alone unscales the gradients and skips those that overflowed",
            "step once, with scaler.step(optimizer), and then call scaler.update()",
            causes={"scaled": backward},
            fix=fix,
        )


def _bypassed_backward(program: Program, step: events.OptimizerStep) -> events.ScaledBackward | None:
    """Returns the scaled backward pass whose gradients this step applies as they are."""
    before, _, elsewhere = timeline(program, step)
    backward = first(before, events.ScaledBackward)
    if backward is None or not step.context.nests_with(backward.context) or not is_optimizer(program, step.optimizer):
        return None
    before = [each for each in before if each.context.may_accompany(backward.context)]
    own_steps = (each for each in before if isinstance(each, events.OptimizerStep) and each.optimizer is step.optimizer)
    if first(until(before, next(own_steps, None)), events.Backward) or first(elsewhere, events.ScalerStep):
        return None
    between = until(before, backward)
    unscale = first(between, events.ScalerUnscale)
    checks_by_hand = unscale is not None and not unscale.context.implies(step.context)
    return None if checks_by_hand or has_unseen_code(between) or rescales_by_hand(program, step) else backward


RULE = Rule("FP303", "scaler-step-bypassed", __doc__, check, sees=Sees.PROJECT)
