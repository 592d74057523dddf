"""`fp32_precision` is mixed with the older TF32 flags.

## What it does

Finds a write to an `fp32_precision` flag on a path that then reads `allow_tf32` or `get_float32_matmul_precision()`,
or that also writes one of the older flags to the opposite value. Branches that each choose one API are left alone.

## Why it matters

Once the two APIs disagree, reading an older flag raises a `RuntimeError`. Inductor still reads the older getter, so
prefer the older API throughout.

## Example

```python
import torch

torch.backends.cuda.matmul.fp32_precision = "tf32"
result = torch.get_float32_matmul_precision()  # FP104
```

## Use instead

```python
import torch

torch.set_float32_matmul_precision("high")
result = torch.get_float32_matmul_precision()
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, tf32


def check(program: Program) -> Iterator[Violation]:
    for first, second in tf32.mixed_apis(program):
        if second.value is None:
            message = f"reading {second} raises after {first}"
        else:
            message = f"{second} disagrees with {first} across torch's two TF32 APIs, so reading the flags can raise"
        yield Violation(
            second.at,
            message,
            "use torch.set_float32_matmul_precision and allow_tf32 throughout",
            causes={"the other API is used": first.at},
        )


RULE = Rule("FP104", "mixed-tf32-api", __doc__, check)
