"""A script trains convolutions without deciding on `cudnn.benchmark`.

## What it does

Finds an entry point that trains convolutions on a GPU, never sets `torch.backends.cudnn.benchmark` and does not ask
for determinism.

## Why it matters

With the flag on, cuDNN times its algorithms once for each shape and keeps the fastest. That helps when shapes are
fixed and hurts when they vary, which the source rarely shows, so the rule is off by default.

## Example

```python
import torch
from torch import nn

torch.set_float32_matmul_precision("high")
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Conv2d(3, 8, 3).to(device)  # FP107
model(torch.randn(2, 3, 8, 8, device=device)).sum().backward()
result = torch.backends.cudnn.benchmark
```

## Use instead

```python
import torch
from torch import nn

torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Conv2d(3, 8, 3).to(device)
model(torch.randn(2, 3, 8, 8, device=device)).sum().backward()
result = torch.backends.cudnn.benchmark
```

## Fix safety

No fix is offered.
"""

import re
from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation
from fplint.lint.query.imports import mentions
from fplint.lint.query.scripts import convolution, first_gpu_use
from fplint.lint.stubs.flags import BENCHMARK, DETERMINISTIC
from fplint.lint.symbolic.events import FlagWrite

_CONSIDERS_BENCHMARK = re.compile(r"\b(?:benchmark|deterministic)\s*=|use_deterministic_algorithms")


def check(program: Program) -> Iterator[Violation]:
    use = first_gpu_use(program)
    layer = use and convolution(program, recurrent=False)
    is_set = any(write.flag in (BENCHMARK, DETERMINISTIC) for write in program.events(FlagWrite))
    if use and layer and not is_set and not mentions(program, _CONSIDERS_BENCHMARK):
        yield Violation(
            use,
            "this script trains convolutions on a GPU and never sets cudnn.benchmark",
            "set torch.backends.cudnn.benchmark = True if the input shapes are fixed, and False if they vary",
            causes={"convolution": layer},
        )


RULE = Rule("FP107", "cudnn-benchmark-unset", __doc__, check, default=False)
