"""Gradients are clipped while they are still scaled.

## What it does

Finds `clip_grad_norm_` or `clip_grad_value_` between a scaled backward pass and `scaler.step`, with no `unscale_`
before it. Since `scaler.step` shows that the gradients are scaled, the backward pass may also be in a branch or, if the
file never calls `unscale_`, in a caller. A threshold that is multiplied by `get_scale()`, and a framework's own
clipping, are left alone.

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

import math
from collections.abc import Iterator, Sequence

from fplint.lint import Program, Rule, Sees, Value, Violation, rewrites
from fplint.lint.query.graph import comes_from
from fplint.lint.query.scaling import first, has_unseen_code, rescales_by_hand, timeline, until
from fplint.lint.stubs.optimizers import owners_of
from fplint.lint.symbolic import events
from fplint.lint.symbolic.dtypes import FLOAT16

_MESSAGE = "gradients are clipped while still scaled, so the real threshold is up to 65,536 times smaller"


def check(program: Program) -> Iterator[Violation]:
    fixed = set()
    for clip in program.events(events.Clip):
        before, after, _ = timeline(program, clip)
        backward = first(before, events.ScaledBackward, events.FrameworkBackward)
        if clip.limit.number == math.inf or comes_from(clip.limit, "get_scale"):
            continue
        between = until(before, backward)
        if has_unseen_code(between) or first(between, events.FrameworkUnscale) or rescales_by_hand(program, clip):
            continue
        if isinstance(backward, events.FrameworkBackward):
            has_stepped = first(between, events.OptimizerStep, events.ScalerStep)
            if backward.dtype == FLOAT16 and not has_stepped and not program.has(events.MasterWeights):
                advice = "use the framework's own clipping, which unscales first"
                yield Violation(clip, _MESSAGE, advice, causes={"scaled": backward})
            continue
        steps = [each for each in after if isinstance(each, events.ScalerStep)]
        step = next((each for each in steps if not _is_for_others(each.optimizer, clip)), None)
        if step is None or _is_unscaled(between, clip):
            continue
        follows = backward and (clip.context.implies(backward.context) or step.context.implies(backward.context))
        if follows or _step_shows_scaling(program, clip, step, [*between, *until(after, step)], backward):
            change = None
            # One `unscale_` serves every clip before a step, and it has to run exactly when the step does.
            if step not in fixed and step.context.call is clip.context.call and clip.context.implies(step.context):
                fixed.add(step)
                names = rewrites.receiver(step), rewrites.argument(step, 0, "optimizer")
                change = rewrites.line_before(clip.node, "{0:atom}.unscale_({1})", *names)
            fix = rewrites.rewrite("unscale before clipping", change)
            advice = "call scaler.unscale_(optimizer) first"
            causes: dict[str, Value] = {"scaled": backward} if backward else {"unscaled only": step}
            yield Violation(clip, _MESSAGE, advice, causes=causes, fix=fix)


def _step_shows_scaling(
    program: Program, clip: events.Clip, step: Value, around: Sequence[Value], backward: Value | None
) -> bool:
    """Returns whether the step, which needs scaled gradients, is sure to take those that were clipped."""
    if backward is None and program.has(events.ScalerUnscale):
        return False  # a hook or another method may run first
    around = [each for each in around if each.context.may_accompany(step.context)]
    # That there is a limit to clip to says nothing of whether the scaler is in use.
    path = {test: outcome for test, outcome in clip.context.path.items() if not _is_about(test, clip.limit)}
    return clip.context._replace(path=path).nests_with(step.context) and not first(
        around, *events.BACKWARDS, events.OptimizerStep
    )


def _is_about(test: object, value: Value) -> bool:
    return test is value or (isinstance(test, tuple) and test[0] in ("is", "gt", "eq") and test[1] is value)


def _is_unscaled(between: Sequence[Value], clip: events.Clip) -> bool:
    """Returns whether a plain backward pass, or an unscale for the clipped model, comes after the scaled pass."""
    if any(isinstance(each, events.Backward) and clip.context.implies(each.context) for each in between):
        return True
    unscales = (each for each in between if isinstance(each, events.ScalerUnscale | events.ScalerStep))
    return any(not _is_for_others(each.optimizer, clip) for each in unscales)


def _is_for_others(optimizer: Value, clip: events.Clip) -> bool:
    """Returns whether the optimizer is known to update another model than the one that is clipped."""
    updated = set(owners_of(optimizer.argument(0, "params"))) if optimizer.op == "optimizer" else set()
    if not updated or not clip.modules or not updated.isdisjoint(clip.modules):
        return False
    both = updated.union(clip.modules)
    return all(module.parent is None and both.isdisjoint(module.slots.values()) for module in both)


RULE = Rule("FP302", "clip-before-unscale", __doc__, check, sees=Sees.PROJECT)
