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

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, scripts


def check(program: Program) -> Iterator[Violation]:
    use = scripts.first_gpu_use(program)
    layer = use and scripts.convolution(program, recurrent=False)
    if use and layer and not scripts.considers_benchmark(program):
        yield Violation(
            use,
            "this script trains convolutions on a GPU and never sets cudnn.benchmark",
            "set torch.backends.cudnn.benchmark = True if the input shapes are fixed, and False if they vary",
            causes={"convolution": layer},
        )


RULE = Rule("FP107", "cudnn-benchmark-unset", __doc__, check, default=False)
