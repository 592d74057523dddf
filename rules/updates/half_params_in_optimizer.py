"""An optimizer updates half-precision weights in place.

## What it does

Finds bfloat16 or float16 parameters that reach an optimizer known to round to nearest: through a cast before or after
the optimizer is built, `from_pretrained(dtype=...)`, or a trainer's "true half" mode. FSDP is no remedy: it steps each
weight in its own dtype.

The optimizers known are torch's, bitsandbytes', torchao's low-bit ones without `bf16_stochastic_round`, Transformers'
`AdamW` and `Adafactor`, lion-pytorch's, and those of them that the Trainer's `optim` names. A subclass of the Trainer
counts unless it builds its own optimizer. If the file never builds the subclass, it is taken to train with the default
settings.

Master copies, frozen weights, optimizers from elsewhere (which may compensate), DeepSpeed, FSDP through Accelerate or
Transformers (which upcast first under mixed precision), autocast alone and a cast after training are left alone.
So is an optimizer that the file never steps and passes to imported code, which may wrap it and keep master weights.

## Why it matters

A step smaller than half the gap between two neighbouring values is rounded away, every time. In bfloat16 that holds
for any step under 1/512 of the weight: 1,000 steps of 1e-4 from 1.0 end at 1.0, not 0.9. `fplint updates` compares
the remedies.

## Example

```python
import torch
from torch import nn

model = nn.RMSNorm(1).to(torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)  # FP201
for _ in range(1000):
    optimizer.zero_grad()
    model.weight.sum().backward()
    optimizer.step()
result = model.weight
```

## Use instead

```python
import torch
from torch import nn

model = nn.RMSNorm(1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for _ in range(1000):
    optimizer.zero_grad()
    model.weight.sum().backward()
    optimizer.step()
result = model.weight
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation
from fplint.lint.query.optimizers import half_trainings


def check(program: Program) -> Iterator[Violation]:
    for training in half_trainings(program):
        if not training.scaler_refuses and not training.divides_by_zero:  # those are FP306's and FP202's
            precision = training.precision
            yield Violation(
                training.optimizer,
                f"{training.optimizer.kind} updates {precision.dtype} weights: "
                f"a step under {precision.lost_fraction} of a weight is always lost",
                "keep the weights in float32 and run the forward pass under torch.autocast",
                because=precision,
            )


RULE = Rule("FP201", "half-params-in-optimizer", __doc__, check, sees=Sees.PROJECT)
