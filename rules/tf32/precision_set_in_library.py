"""Library code changes the TF32 policy of the whole process.

## What it does

Finds a TF32 flag set by a module's `__init__` or `forward`, or on import of a file that defines things and has no
entry point. Entry points, tests, `conftest.py`, set-up functions and code that restores the flag are left alone.

## Why it matters

The flags are global. Importing or building this model changes the results of every other model in the process, and
overrides what the caller chose.

## Example

```python
import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.set_float32_matmul_precision("high")  # FP105
        self.project = nn.Linear(8, 8)


encoder = Encoder()
result = torch.get_float32_matmul_precision()
```

## Use instead

```python
import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)


encoder = Encoder()
result = torch.get_float32_matmul_precision()
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, tf32


def check(program: Program) -> Iterator[Violation]:
    for setting in () if program.is_test else tf32.settings(program):
        if setting.value is None or tf32.is_restored(program, setting):
            continue
        method = tf32.module_method(setting)
        if method or tf32.runs_on_import(program, setting):
            when = f"this module's {method}" if method else "importing this file"
            yield Violation(
                setting.at,
                f"{when} changes the TF32 policy of every model in the process",
                "leave the choice to the entry point, or restore the flag afterwards",
            )


RULE = Rule("FP105", "precision-set-in-library", __doc__, check)
