"""Adam, RMSprop or Adagrad on float16 weights divides by zero.

## What it does

Finds float16 parameters that reach an optimizer of the Adam family, RMSprop or Adagrad. It replaces FP201, and has
the same exemptions. The optimizers of bitsandbytes and torchao compute in float32, and get FP201.

## Why it matters

These optimizers keep the squared gradient in the weights' dtype and divide by its root plus `eps`. In float16 both
the square of a small gradient and the default `eps` are 0, so weights become NaN or infinite on the first step. A
larger `eps` hides that, but the squares still vanish and the steps come out too large.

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

from fplint.lint import Program, Rule, Violation
from fplint.lint.query.optimizers import half_trainings


def check(program: Program) -> Iterator[Violation]:
    for training in half_trainings(program):
        if training.divides_by_zero and not training.scaler_refuses:  # that is FP306's
            yield Violation(
                training.optimizer,
                f"{training.optimizer.kind} updates float16 weights: small squared gradients and the default eps "
                "round to 0, and the weights become NaN",
                "keep the weights in float32 and run the forward pass under torch.autocast with a GradScaler",
                because=training.precision,
            )


RULE = Rule("FP202", "fp16-adaptive-optimizer", __doc__, check)
