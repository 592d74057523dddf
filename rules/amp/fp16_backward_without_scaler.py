"""A loss from float16 autocast is backpropagated without a scaler.

## What it does

Finds a plain `backward()` on a loss whose forward pass ran under float16 autocast, the default on CUDA, MPS and XPU.
bfloat16, a dtype that is not known, manual scaling, frameworks that scale for you, and features that are detached or
frozen are left alone.

## Why it matters

The backward pass runs in float16 too, where a gradient under 3e-8 is 0. Training goes on, with part of the gradient
missing.

## Example

```python
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False)
with torch.autocast("cpu", dtype=torch.float16):
    loss = 1e-8 * model(torch.ones(1, 1)).float().sum()
loss.backward()  # FP301
result = model.weight.grad
```

## Use instead

```python
import torch
from torch import nn

model = nn.Linear(1, 1, bias=False)
with torch.autocast("cpu", dtype=torch.bfloat16):
    loss = 1e-8 * model(torch.ones(1, 1)).float().sum()
loss.backward()
result = model.weight.grad
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.graph import ancestors
from fplint.lint.query.program import operands
from fplint.lint.query.scaling import first, has_unseen_code, may_be_scaled, rescales_by_hand, timeline
from fplint.lint.stubs.modules import TRAINABLE
from fplint.lint.stubs.table import AUTOCAST_NARROWS
from fplint.lint.symbolic import events
from fplint.lint.symbolic.dtypes import FLOAT16
from fplint.lint.symbolic.values import Obj


def check(program: Program) -> Iterator[Violation]:
    if program.has(events.MasterWeights):
        return
    for backward in program.events(events.Backward):
        loss = backward.loss
        is_from_float16 = loss.mixed is not None and loss.mixed.dtype == FLOAT16
        if not is_from_float16 or backward.gradient or not _returns_through_autocast(loss):
            continue
        before, after, elsewhere = timeline(program, backward)
        if first(elsewhere, events.ScaledBackward, events.FrameworkBackward) or first(after, events.ScalerStep):
            continue
        if not may_be_scaled(program, loss) and not rescales_by_hand(program, backward) and not has_unseen_code(before):
            yield Violation(
                backward,
                "this backward pass runs in float16 without loss scaling: gradients under 3e-8 become 0",
                "use torch.amp.GradScaler, or autocast to bfloat16",
                because=loss.mixed,
            )


def _returns_through_autocast(loss: Value) -> bool:
    """Returns False for features that were detached, made under `no_grad`, or frozen under a float32 head."""
    steps = list(ancestors(loss, _carries_autocast_gradient))
    has_wide_head = any(
        each.mixed and _layer_of(each) and each.context.autocast.enabled is False for each in steps if each is not loss
    )
    return any(_starts_autocast_gradient(each) and not (has_wide_head and _is_frozen(each)) for each in steps)


def _layer_of(step: Value) -> Value | None:
    if step.op == "forward":
        return step.args[0]
    return step.kwargs.get("layer") if step.op in AUTOCAST_NARROWS else None


def _is_frozen(step: Value) -> bool:
    layer = _layer_of(step)
    return isinstance(layer, Obj) and TRAINABLE in layer.slots and layer.slots[TRAINABLE].number == 0


def _carries_autocast_gradient(value: Value) -> bool:
    return value.mixed is not None and value.context.grad and value.op != "detach"


def _starts_autocast_gradient(value: Value) -> bool:
    """Returns whether autocast narrowed this step itself, and recorded it for the backward pass."""
    is_narrowed = value.context.autocast.enabled and value.op in ("call", "forward", *AUTOCAST_NARROWS)
    return _carries_autocast_gradient(value) and bool(is_narrowed or not any(arg.mixed for arg in operands(value)))


RULE = Rule("FP301", "fp16-backward-without-scaler", __doc__, check, in_tests=False, sees=Sees.PROJECT)
