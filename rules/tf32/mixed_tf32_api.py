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

from fplint.lint import Program, Rule, Violation
from fplint.lint.query.tf32 import FlagAccess, access_pairs, disagree, flag_accesses


def check(program: Program) -> Iterator[Violation]:
    for first, second in access_pairs(program):
        if first.is_legacy == second.is_legacy or not (first.covers(second) or second.covers(first)):
            continue
        if second.value is None and second.is_legacy and _read_raises(program, first, second):
            message = f"reading {second} raises after {first}"
        elif disagree(first, second) and second.scope != "all":
            message = f"{second} disagrees with {first} across torch's two TF32 APIs, so reading the flags can raise"
        else:
            continue
        yield Violation(
            second.at,
            message,
            "use torch.set_float32_matmul_precision and allow_tf32 throughout",
            causes={"the other API is used": first.at},
        )


def _read_raises(program: Program, write: FlagAccess, read: FlagAccess) -> bool:
    """Returns whether the write contradicts the older flag's default, which is off for matmuls and on for cuDNN."""
    older = (each for each in flag_accesses(program) if each.is_legacy and each.value and each.scope == read.scope)
    return all(each.at.order > read.at.order for each in older) and write.tf32 is not (read.scope == "cudnn")


RULE = Rule("FP104", "mixed-tf32-api", __doc__, check)
