"""A spectrum is computed or filtered in half precision.

## What it does

Finds `torch.stft` or a transform of `torch.fft` on a half-precision signal, and a matmul, such as a mel filterbank,
that a cast or autocast runs in half precision on a spectrum's magnitude or power.

## Why it matters

A power spectrum spans more than float16 does: loud bins overflow and quiet ones become 0, whose logarithm is `-inf`.
The transforms themselves refuse bfloat16, and take float16 only on a GPU and in sizes that are powers of two.

Whether that happens depends on the values. This reports an overflow or an underflow on the line, if there is one:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --formats fp16,bf16
```

## Example

```python
import torch

power = torch.fft.rfft(torch.ones(512)).abs().square()
with torch.autocast("cpu", dtype=torch.float16):
    result = power[None] @ torch.full((257, 1), 0.5)  # FP704
```

## Use instead

```python
import torch

power = torch.fft.rfft(torch.ones(512)).abs().square()
with torch.autocast("cpu", enabled=False):
    result = power[None] @ torch.full((257, 1), 0.5)
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.graph import MOVES, ancestors
from fplint.lint.query.patterns import is_fourier_transform, library_function
from fplint.lint.stubs.table import MATMULS

_MAGNITUDES = frozenset({"abs", "pow", "square", "norm"})
_KEEP_SPECTRUM = MOVES | _MAGNITUDES | {"sum", "sqrt", "add", "mul", "clamp", "either", "attribute"}
_HELP = "cast the signal to float32, and compute the features with autocast disabled"


def check(program: Program) -> Iterator[Violation]:
    filtered = set()
    for matmul in program.find(*MATMULS):
        if matmul.half and "layer" not in matmul.kwargs and (transform := _transform_behind(matmul)):
            filtered.add(transform)
            message = f"a spectrum is filtered in {matmul.dtype}, which loses its loudest or its quietest bins"
            yield Violation(matmul, message, _HELP, because=matmul.half, causes={"transformed": transform})
    for transform in program.find("fft", "call"):
        if not is_fourier_transform(transform) or transform in filtered:
            continue
        signal = transform.argument(1 if transform.op == "call" else 0)
        if signal and signal.half:
            message = f"this transform gets a {signal.dtype} signal, which it refuses or computes with 3 digits"
            yield Violation(transform, message, _HELP, because=signal.half)


def _transform_behind(matmul: Value) -> Value | None:
    for operand in matmul.args:
        steps = list(ancestors(operand, _keeps_spectrum))
        if any(step.op in _MAGNITUDES for step in steps) and (found := next(filter(is_fourier_transform, steps), None)):
            return found
    return None


def _keeps_spectrum(step: Value) -> bool:
    return step.op in _KEEP_SPECTRUM or library_function(step) == "torch.view_as_real"


RULE = Rule("FP704", "spectrum-in-half", __doc__, check, default=False, in_tests=False, sees=Sees.GUESSES)
