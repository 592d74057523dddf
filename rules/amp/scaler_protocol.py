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

from fplint.lint import Program, Rule, Value, Violation, rewrites
from fplint.lint.query.scaling import first, has_unseen_code, is_optimizer, may_be_scaled, timeline, until
from fplint.lint.symbolic import events
from fplint.lint.symbolic.values import Obj, items_of


def check(program: Program) -> Iterator[Violation]:
    steps = [step for step in program.events(events.ScalerStep) if _lacks_update(program, step)]
    for step in steps:
        is_last = step is steps[-1] and not program.has(events.ScalerUpdate)
        change = rewrites.line_after(step.node, "{0:atom}.update()", rewrites.receiver(step)) if is_last else None
        yield Violation(
            step,
            "no scaler.update() comes between two steps of this optimizer, so the second one raises",
            "call scaler.update() once in each iteration, after the last scaler.step",
            causes={"the scaler is made": step.scaler},
            fix=rewrites.rewrite("update the scaler", change),
        )
    for unscale in program.events(events.ScalerUnscale):
        if causes := _why_unscale_raises(program, unscale):
            message = "unscale_ raises here: it may run only once between updates, and before the step"
            yield Violation(unscale, message, "unscale once, just before clipping and scaler.step", causes=causes)
    yield from _unscaled_losses(program)


def _lacks_update(program: Program, step: events.ScalerStep) -> bool:
    before, after, _ = timeline(program, step)
    if has_unseen_code(before + after):
        return False
    for each in until(before, first(before, events.ScalerUpdate)):
        is_same = isinstance(each, events.ScalerStep) and (each.scaler, each.optimizer) == (step.scaler, step.optimizer)
        if is_same and each.node is not step.node and each.context.nests_with(step.context):
            return True
    backward = first(before, events.ScaledBackward)
    shared = [loop for loop in step.context.loops if backward and loop in backward.context.loops and loop.repeats]
    shared = [loop for loop in shared if loop.order > step.optimizer.order]  # not over the optimizers themselves
    if not shared:
        return not program.has(events.ScalerUpdate) and _is_local(program, step.scaler)
    return not first([each for each in before + after if shared[-1] in each.context.loops], events.ScalerUpdate)


def _is_local(program: Program, scaler: Value) -> bool:
    """Returns whether every use of the scaler is in this file."""
    result = scaler.context.root.result
    returned = (result, *(result.slots.values() if isinstance(result, Obj) else items_of(result)))
    return scaler.op == "scaler" and scaler not in returned and not has_unseen_code(program.users(scaler))


def _why_unscale_raises(program: Program, unscale: events.ScalerUnscale) -> dict[str, Value]:
    """Returns the call that has unscaled or stepped this optimizer since the last update, if there is one."""
    before, after, _ = timeline(program, unscale)
    context = unscale.context
    for each in until(before, first(before, events.ScalerUpdate, events.SkippedCall, events.Escape)):
        if not isinstance(each, events.ScalerUnscale | events.ScalerStep) or each.optimizer is not unscale.optimizer:
            continue
        if context.nests_with(each.context) and (each.node is not unscale.node or each.context.loops == context.loops):
            if isinstance(each, events.ScalerUnscale):
                return {"already unscaled": each}
            if program.has(events.ScalerUpdate):
                return {"already stepped": each}
    updates = [each for each in after if isinstance(each, events.ScalerUpdate)]
    if updates and context.loops and all(_runs_less_often(update, unscale) for update in updates):
        return {"updated only": updates[0]}
    return {}


def _runs_less_often(update: Value, unscale: Value) -> bool:
    """Returns whether the update runs once for several micro-batches, under `if step % n == 0`."""
    loop = unscale.context.loops[-1]
    if loop not in update.context.loops:
        return False
    extra = [test for test in update.context.path if test not in unscale.context.path]
    return update.context.implies(unscale.context) and any(_counts_steps(test) for test in extra)


def _counts_steps(test: object) -> bool:
    if not isinstance(test, tuple) or not test:
        return False
    if test[0] == "mod":
        return bool(test[-1] != ("const", 1))
    return any(map(_counts_steps, test[1:]))


def _unscaled_losses(program: Program) -> Iterator[Violation]:
    for backward in program.events(events.Backward):
        _, after, elsewhere = timeline(program, backward)
        step = first(after, events.OptimizerStep, events.ScalerStep)
        if not isinstance(step, events.ScalerStep) or not step.context.nests_with(backward.context):
            continue
        if backward.gradient or may_be_scaled(program, backward.loss) or first(elsewhere, events.ScaledBackward):
            continue
        if any(backward.order < each.order < step.order for each in program.near(backward, events.ZeroGrad)):
            continue  # its gradients are discarded
        if any(isinstance(each, events.OptimizerStep) and is_optimizer(program, each.optimizer) for each in after):
            continue  # they may be for that optimizer
        loss, scaler = rewrites.receiver(backward), rewrites.receiver(step)
        is_near = backward.context.call is step.context.call and backward.loss.op != "either"
        change = rewrites.replace(backward.node, "{0:atom}.scale({1}).backward()", scaler, loss) if is_near else None
        yield Violation(
            backward,
            "this loss is not scaled, yet scaler.step divides its gradients by the loss scale",
            "call scaler.scale(loss).backward()",
            causes={"stepped through the scaler": step},
            fix=rewrites.rewrite("scale the loss", change if rewrites.has_no_arguments(backward) else None),
        )


RULE = Rule("FP304", "scaler-protocol", __doc__, check)
