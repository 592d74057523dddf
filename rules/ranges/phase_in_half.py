"""A phase is accumulated in half precision.

## What it does

Finds a half-precision `cumsum` whose result goes into `sin`, `cos` or `polar`, as in an oscillator or a vocoder's
source. Counts of a mask are left alone.

## Why it matters

A phase grows without limit, and its spacing grows with it. A 440 Hz tone passes 2,048 radians within a second. From
there float16 is spaced by 2 radians and bfloat16 by 16, and the sine is noise.

## Example

```python
import torch

steps = torch.full((16_001,), 0.125, dtype=torch.bfloat16)
phase = steps.cumsum(0)  # FP409
result = torch.sin(phase)
```

## Use instead

```python
import torch

steps = torch.full((16_001,), 0.125, dtype=torch.bfloat16)
phase = steps.cumsum(0, dtype=torch.float32)
result = torch.sin(phase).bfloat16()
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation
from fplint.lint.query.graph import MOVES, consumers, is_whole

_KEEP_PHASE = MOVES | {"add", "sub", "mul", "div", "neg", "mod", "interpolate", "pad", "either"}


def check(program: Program) -> Iterator[Violation]:
    for cumsum in program.find("cumsum"):
        if (precision := cumsum.half) is None or is_whole(cumsum.args[0]):
            continue
        users = consumers(program, cumsum, _KEEP_PHASE)
        if wave := next((user for user in users if user.op in ("sin", "cos", "polar")), None):
            yield Violation(
                cumsum,
                f"this phase is accumulated in {precision.dtype}: "
                f"once it passes {precision.exact_integers:,}, it is rounded to steps of 2",
                "use cumsum(dim, dtype=torch.float32), and cast only after the sine",
                because=precision,
                causes={"used as an angle": wave},
            )


RULE = Rule("FP409", "phase-in-half", __doc__, check, in_tests=False, sees=Sees.SCENARIOS)
