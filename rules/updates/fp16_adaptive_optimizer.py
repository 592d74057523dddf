"""Adam, RMSprop or Adagrad on float16 weights divides by zero, or by too little.

## What it does

Finds float16 parameters that reach an optimizer of the Adam family, RMSprop or Adagrad. It replaces FP201, and has
the same exemptions. The optimizers of bitsandbytes and torchao compute in float32, and get FP201.

## Why it matters

These optimizers keep the squared gradient in the weights' dtype and divide by its root plus `eps`. In float16 both
the square of a small gradient and the default `eps` are 0, so weights become NaN or infinite on the first step. A
larger `eps` hides that, but the squares still vanish and the steps come out too large. So does `fused=True`, the
default of Transformers' Trainer, which works out each step in float32 and stays finite.

## Example

```python
import torch
from torch import nn

model = nn.RMSNorm(1).half()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)  # FP202
(1e-3 * model.weight).sum().backward()
optimizer.step()
result = model.weight
```

## Use instead

```python
import torch
from torch import nn

model = nn.RMSNorm(1)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
(1e-3 * model.weight).sum().backward()
optimizer.step()
result = model.weight
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.optimizers import half_trainings
from fplint.lint.symbolic.values import Const


def check(program: Program) -> Iterator[Violation]:
    for training in half_trainings(program):
        if training.divides_by_zero and not training.scaler_refuses:  # that is FP306's
            effect = "small squared gradients and the default eps round to 0, and the weights become NaN"
            if _may_be_fused(training.optimizer):
                effect = "small squared gradients are stored as 0, so the steps are too large"
            yield Violation(
                training.optimizer,
                f"{training.optimizer.kind} updates float16 weights: {effect}",
                "keep the weights in float32 and run the forward pass under torch.autocast with a GradScaler",
                because=training.precision,
            )


def _may_be_fused(optimizer: Value) -> bool:
    fused = optimizer.kwargs.get("fused", Const(False))
    return not isinstance(fused, Const) or bool(fused.value)


RULE = Rule("FP202", "fp16-adaptive-optimizer", __doc__, check, sees=Sees.PROJECT)
