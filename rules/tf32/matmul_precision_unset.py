"""A GPU training script never chooses whether matmuls may use TF32.

## What it does

Finds an entry point that trains or compiles a float32 model on a GPU, when neither it nor a first-party module that
it imports sets a TF32 policy through any of torch's APIs. `"highest"` is a policy too. Libraries, tests and code that
trains in half precision or under autocast are left alone. So is a script that loads a model in a dtype that is not
known, unless float32 layers are seen to run: Transformers 5 keeps a checkpoint's own dtype. TRL's `SFTConfig` counts as
bfloat16, which is its default.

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

Unsafe: it sets `"high"`, which rounds the operands of every float32 matmul to 11 significant bits. It is not
offered if the script factorises a matrix, solves a system or calls GPyTorch or BoTorch: an ill-conditioned matrix
magnifies that rounding, and can stop being positive definite.
"""

import re
from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation, rewrites
from fplint.lint.query.graph import consumers
from fplint.lint.query.imports import mentions
from fplint.lint.query.scripts import first_gpu_use
from fplint.lint.stubs.layers import has_weights
from fplint.lint.stubs.table import CONVOLUTIONS, MATMULS
from fplint.lint.symbolic import events
from fplint.lint.symbolic.dtypes import FLOAT32, FLOAT64, HALF, HALVES
from fplint.lint.symbolic.values import Const, Obj, Seq, Tensor

_CHOOSES_POLICY = re.compile(r"\b(?:set_float32_matmul_precision|allow_tf32|fp32_precision)\b|[(,]\s*tf32\s*=")
_LOWER_PRECISION = re.compile(r"\b(autocast|b?float16|half)\b")
_OVERRIDE = re.compile(r"environ.*(?:TF32_OVERRIDE|TF32_CUBLAS_OVERRIDE)")


def check(program: Program) -> Iterator[Violation]:
    use = first_gpu_use(program)
    if use is None or _fits_plain_tensors(program) or not _runs_in_float32(program):
        return
    if mentions(program, _CHOOSES_POLICY) or _OVERRIDE.search(program.source):
        return
    message = "this script runs float32 matmuls on a GPU and never chooses a TF32 policy, so the tensor cores stay idle"
    if program.has(events.Factorisation):
        advice = (
            'call torch.set_float32_matmul_precision("highest"): it factorises or solves, which magnifies the error '
            'of "high"; `fplint profile` measures by how much'
        )
        yield Violation(use, message, advice)
        return
    change = rewrites.after_imports(use.node, '{torch}.set_float32_matmul_precision("high")')
    yield Violation(
        use,
        message,
        'call torch.set_float32_matmul_precision("high"), or "highest" to keep float32; '
        "`fplint profile` measures the error",
        fix=rewrites.rewrite("allow TF32", change),
    )


def _runs_in_float32(program: Program) -> bool:
    """Returns whether the matmuls of training run in float32: some are seen to, or nothing suggests otherwise."""
    if program.has(events.ReducedPrecision, events.MasterWeights) or program.defaults_to_double:
        return False
    work = program.find("forward", "call", *MATMULS, *CONVOLUTIONS)
    usual = [each for each in work if each.context.root.entry and each.context.guard is None and not _is_optional(each)]
    trained = [each for each in usual if each.context.grad and program.has(*events.BACKWARDS)] or usual
    states = {each.context.autocast.enabled for each in trained}
    if True in states or (None in states and mentions(program, _LOWER_PRECISION)):
        return False
    dtypes = {each.dtype for each in (*trained, *program.find(events.OptimizerWeights))}
    last = max((each.order for each in trained), default=0)
    casts = [each for each in program.find(events.ModuleCast) if each.order < last and not _is_optional(each)]
    dtypes |= {each.dtype for each in casts if each.half and each.context.guard is None}
    if not program.has(*events.BACKWARDS):
        dtypes |= {each.dtype for each in program.find(events.Compile)}
    dtypes |= {HALF for load in program.events(events.ReducedLoad) if not _is_widened(program, load.model)}
    layers = [each for each in trained if "layer" in each.kwargs or each.op == "forward"]
    has_float32_layers = any(each.dtype == FLOAT32 for each in layers)
    return has_float32_layers or not dtypes & {*HALVES, FLOAT64}


def _is_widened(program: Program, model: Value) -> bool:
    return any(user.op == "cast" and user.dtype == FLOAT32 for user in consumers(program, model, {"clone"}))


def _fits_plain_tensors(program: Program) -> bool:
    """Returns whether only a few tensors are optimized, such as a pose or an image, with no layer or matmul."""
    has_layers = any(isinstance(each, Obj) and has_weights(each) for each in program.find("layer"))
    if has_layers or program.has("zoo", *MATMULS, *CONVOLUTIONS):
        return False
    given = [each.argument(0, "params") for each in program.find("optimizer")]
    tensors = [item for each in given if isinstance(each, Seq) for item in each.items if isinstance(item, Tensor)]
    return any(each.args for each in program.find("parameter")) or any(each.owner is None for each in tensors)


def _is_optional(step: Value) -> bool:
    """Returns whether the step is behind an option that is off by default."""
    return any(isinstance(test, Const) and bool(test.value) != outcome for test, outcome in step.context.path.items())


RULE = Rule("FP101", "matmul-precision-unset", __doc__, check)
