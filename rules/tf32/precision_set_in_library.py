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

import re
from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation
from fplint.lint.query.scripts import is_entry_point
from fplint.lint.query.tf32 import FlagAccess, flag_accesses, is_restored


def check(program: Program) -> Iterator[Violation]:
    for access in flag_accesses(program):
        if access.value is None or is_restored(program, access):
            continue
        method = _module_method(access)
        if method or _runs_on_import(program, access):
            when = f"this module's {method}" if method else "importing this file"
            yield Violation(
                access.at,
                f"{when} changes the TF32 policy of every model in the process",
                "leave the choice to the entry point, or restore the flag afterwards",
            )


def _module_method(access: FlagAccess) -> str | None:
    """Returns "__init__" or "forward", if that method of a module leads to this access."""
    for call in access.at.context.stack():
        if call.name in ("__init__", "forward") and call.receiver and call.receiver.role == "module":
            return call.name
    return None


def _runs_on_import(program: Program, access: FlagAccess) -> bool:
    """Returns whether the access is at the top level of a file that others import for what it defines."""
    defines = re.search(r"^(?:class|def) ", program.source, re.MULTILINE)
    return access.at.context.root.order == 0 and defines is not None and not is_entry_point(program)


RULE = Rule("FP105", "precision-set-in-library", __doc__, check, in_tests=False)
