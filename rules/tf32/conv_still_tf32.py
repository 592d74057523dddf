"""TF32 is switched off for matmuls, but stays on for convolutions.

## What it does

Finds a file that switches TF32 off for matmuls, builds a convolution or a recurrent layer, and sets no cuDNN or
global TF32 flag.

## Why it matters

cuDNN has a flag of its own, which is on by default. Under `"highest"`, convolutions and RNNs still round their
operands to 11 significant bits.

## Example

```python
import torch
from torch import nn

torch.set_float32_matmul_precision("highest")  # FP106
model = nn.Conv2d(3, 8, 3)
result = torch.backends.cudnn.allow_tf32
```

## Use instead

```python
import torch
from torch import nn

torch.set_float32_matmul_precision("highest")
torch.backends.cudnn.allow_tf32 = False
model = nn.Conv2d(3, 8, 3)
result = torch.backends.cudnn.allow_tf32
```

## Fix safety

Unsafe: convolutions get slower.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, rewrites
from fplint.lint.query.scripts import convolution
from fplint.lint.query.tf32 import flag_accesses
from fplint.lint.symbolic.events import CudnnConfigured


def check(program: Program) -> Iterator[Violation]:
    writes = [access for access in flag_accesses(program) if access.value is not None]
    if not writes or any(each.scope != "matmul" or each.tf32 is not False for each in writes):
        return
    layer = convolution(program, recurrent=True)
    if layer is not None and not program.has(CudnnConfigured):
        flag = "allow_tf32 = False" if writes[0].is_legacy else 'fp32_precision = "ieee"'
        change = rewrites.line_after(writes[0].at.node, f"{{torch}}.backends.cudnn.{flag}")
        yield Violation(
            writes[0].at,
            "this switches TF32 off for matmuls only: cuDNN's convolutions and RNNs still use it",
            f"also set torch.backends.cudnn.{flag}",
            causes={"cuDNN runs the layer": layer},
            fix=rewrites.rewrite("switch TF32 off for cuDNN too", change),
        )


RULE = Rule("FP106", "conv-still-tf32", __doc__, check, in_tests=False)
