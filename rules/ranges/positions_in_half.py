"""Positions, timesteps or rotary frequencies are held in half precision.

## What it does

Finds ranges, timesteps and frequencies that become half precision before their sine and cosine are taken, through a
cast, a `dtype=`, autocast, or a module's cast, which takes float buffers along. Lengths up to 256 in bfloat16 or
2,048 in float16, and a cast after the sine and cosine, are fine.

## Why it matters

bfloat16 has 897 distinct values for the first 8,192 positions. Neighbours get the same encoding, and angles are off
by whole radians.

## Example

```python
import torch

positions = torch.arange(8192, dtype=torch.bfloat16)  # FP404
result = torch.sin(0.5 * positions).bfloat16()
```

## Use instead

```python
import torch

positions = torch.arange(8192, dtype=torch.float32)
result = torch.sin(0.5 * positions).bfloat16()
```

## Fix safety

Unsafe: what is computed from them becomes float32 too, and may need a cast back.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, positions, rewrites


def check(program: Program) -> Iterator[Violation]:
    for at, what in positions.half_positions(program):
        if (precision := at.half) is None:
            continue
        if what == "positions":
            harm = f"above {precision.exact_integers:,}, neighbours round to the same value"
        else:
            harm = f"by position {precision.exact_integers:,}, angles can be off by most of a radian"
        is_written = at.op in ("cast", "arange", "linspace")
        yield Violation(
            at,
            f"{what} are held in {precision.dtype}: {harm}",
            "keep them in float32, and out of float buffers, until after the sine and cosine",
            because=precision,
            fix=rewrites.rewrite("use float32", rewrites.with_dtype(at, "float32") if is_written else None),
        )


RULE = Rule("FP404", "positions-in-half", __doc__, check)
