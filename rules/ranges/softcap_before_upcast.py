"""Logits are softcapped in half precision, and widened only afterwards.

## What it does

Finds `cap * tanh(x / cap)` in half precision whose result is then cast to float32.

## Why it matters

The cast shows that the digits matter, but the cap has already rounded three times. Near 1, bfloat16 spaces `tanh` by
1/256, so with a cap of 15 the logits from 44 to 51 all give the same result.

## Example

```python
import torch

logits = torch.tensor([50.0, 60.0], dtype=torch.bfloat16)
capped = 15 * torch.tanh(logits / 15)  # FP407
result = capped.float()
```

## Use instead

```python
import torch

logits = torch.tensor([50.0, 60.0], dtype=torch.bfloat16)
result = 15 * torch.tanh(logits.float() / 15)
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.graph import MOVES, consumers, same_value
from fplint.lint.query.patterns import scaled
from fplint.lint.symbolic.dtypes import FLOAT32, FLOAT64


def check(program: Program) -> Iterator[Violation]:
    for tanh in program.find("tanh"):
        inner = scaled(tanh.args[0]) if tanh.args[0].op == "div" else None
        if inner is None or (precision := inner[0].half) is None:
            continue
        if upcast := _upcast_after_cap(program, tanh, inner[1]):
            yield Violation(
                tanh,
                f"this softcap is computed in {precision.dtype}, so the cast after it cannot restore its digits",
                "cast to float32 before the softcap",
                because=precision,
                causes={"widened only": upcast},
            )


def _upcast_after_cap(program: Program, tanh: Value, cap: Value) -> Value | None:
    for product in program.users(tanh):
        if product.op == "mul" and any(same_value(arg, cap) for arg in product.args):
            users = consumers(program, product, MOVES | {"either"})
            return next((each for each in users if each.op == "cast" and each.dtype in (FLOAT32, FLOAT64)), None)
    return None


RULE = Rule("FP407", "softcap-before-upcast", __doc__, check, in_tests=False, sees=Sees.SCENARIOS)
