"""Stochastic rounding is biased, or has nothing left to round.

## What it does

Finds rounding to bfloat16 by adding random bits to a float's own, when the value has already been rounded to half
precision, when the generator gets the same seed on every call, or when there are fewer than 16 random bits. It
recognises only this one way of writing it and has not been measured on real code, so it is off by default.

## Why it matters

Stochastic rounding is right on average only if the noise is fresh and covers all the bits that are dropped. Otherwise
the same elements round down every time.

## Example

```python
import torch


def round_stochastically(x):
    noise = torch.randint(0, 1 << 8, x.shape, dtype=torch.int32)
    bits = x.view(torch.int32) + noise  # FP206
    return (bits & -65536).view(torch.float32).bfloat16()


result = round_stochastically(torch.full((100_000,), 1.002)).float().mean()
```

## Use instead

```python
import torch


def round_stochastically(x):
    noise = torch.randint(0, 1 << 16, x.shape, dtype=torch.int32)
    bits = x.view(torch.int32) + noise
    return (bits & -65536).view(torch.float32).bfloat16()


result = round_stochastically(torch.full((100_000,), 1.002)).float().mean()
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation
from fplint.lint.query.bounds import bounds
from fplint.lint.query.graph import origin
from fplint.lint.symbolic.events import ManualSeed


def check(program: Program) -> Iterator[Violation]:
    if not program.has("bits"):
        return
    constant_seeds = [each for each in program.events(ManualSeed) if each.seed and each.seed.number is not None]
    for at in program.find("add"):  # of random bits to a float's own
        sides = {origin(arg).op: origin(arg) for arg in at.args}
        if "bits" not in sides or "randint" not in sides:
            continue
        noise, call = sides["randint"], at.context.call
        seed = next((each for each in constant_seeds if call and each.context.call is call), None)
        rounded = origin(sides["bits"].args[0], {"clone", "contiguous", "detach"})
        if rounded.op == "cast" and (precision := rounded.args[0].half):
            message = f"this value is already {precision.dtype}, so there is nothing left to round"
            yield Violation(at, message, "compute the value in float32", because=precision)
        elif seed is not None:
            message = "the noise is the same on every call, so the same elements always round down"
            yield Violation(at, message, "seed once, or from the step", causes={"seeded with a constant": seed})
        elif (high := bounds(noise).high) < 2**16 - 1:
            message = f"noise below {high:.0f} does not cover the 16 bits that are dropped, so rounding is biased"
            yield Violation(at, message, "draw from 0 up to 1 << 16", causes={"drawn": noise})


RULE = Rule("FP206", "stochastic-rounding-misuse", __doc__, check, default=False)
