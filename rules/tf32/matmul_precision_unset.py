"""A GPU training script never chooses whether matmuls may use TF32.

## What it does

Finds an entry point that trains or compiles a float32 model on a GPU, when neither it nor a first-party module that
it imports sets a TF32 policy through any of torch's APIs. `"highest"` is a policy too. Libraries, tests and code that
trains in half precision or under autocast are left alone.

## Why it matters

This is about speed, not accuracy. By default float32 matmuls do not use the tensor cores of Ampere and later GPUs,
whose peak rate on an A100 is 8 times higher. `fplint profile` measures what TF32 would do to your model's results.

## Example

```python
import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Linear(64, 64).to(device)  # FP101
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(8, 64, device=device)).sum().backward()
optimizer.step()
result = torch.get_float32_matmul_precision()
```

## Use instead

```python
import torch
from torch import nn

torch.set_float32_matmul_precision("high")
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Linear(64, 64).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(8, 64, device=device)).sum().backward()
optimizer.step()
result = torch.get_float32_matmul_precision()
```

## Fix safety

Unsafe: it sets `"high"`, which rounds the operands of every float32 matmul to 11 significant bits.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, rewrites, scripts


def check(program: Program) -> Iterator[Violation]:
    use = scripts.first_gpu_use(program)
    if use is not None and scripts.runs_in_float32(program) and not scripts.chooses_policy(program):
        change = rewrites.after_imports(use.node, '{torch}.set_float32_matmul_precision("high")')
        yield Violation(
            use,
            "this script runs float32 matmuls on a GPU and never chooses a TF32 policy, so the tensor cores stay idle",
            'call torch.set_float32_matmul_precision("high"), or "highest" to keep float32; '
            "`fplint profile` measures the error",
            fix=rewrites.rewrite("allow TF32", change),
        )


RULE = Rule("FP101", "matmul-precision-unset", __doc__, check)
