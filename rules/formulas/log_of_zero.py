"""The logarithm of an energy or of a rectified value is infinite where that is exactly 0.

## What it does

Finds `log` of a square, of a sum or mean of squares, of a spectrum's magnitude, or of a value that was cut off at 0 by
`relu` or `clamp`, with no `eps` added. A result that is clamped or masked is left alone, and so is the square of a
value that has a floor or is computed from parameters. So is a squared difference: its logarithm is meant to be infinite
for equal inputs, as in a PSNR.

## Why it matters

Digital silence, padding and dead units give exactly 0. Its logarithm is `-inf`, and the next mean, norm or gradient is
NaN. Real data can run for hours before it meets one.

## Example

```python
import torch

frames = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
result = torch.log(frames.square().sum(-1)).mean()  # FP508
```

## Use instead

```python
import torch

frames = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
result = torch.log(frames.square().sum(-1) + 1e-10).mean()
```

## Fix safety

No fix is offered: the floor sets the range of the result, and only you know the range that you need.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation
from fplint.lint.query.formulas import handles_zero
from fplint.lint.query.graph import MOVES, comes_from, origin, squared
from fplint.lint.query.patterns import is_clamped_at_zero, is_fourier_transform

_KEEP_ZERO = MOVES | {"sum", "mean", "sqrt"}


def check(program: Program) -> Iterator[Violation]:
    for log in program.find("log", "log2", "log10"):
        if log.library != "torch" or (found := _source_of_zero(log.args[0])) is None or handles_zero(program, log):
            continue
        source, what = found
        yield Violation(
            log,
            f"the log of {what} is -inf where that is exactly 0",
            "add a small floor first, as in x + 1e-10 or x.clamp(min=1e-10)",
            causes={} if source.node is log.args[0].node else {"can be 0": source},
        )


def _source_of_zero(value: Value) -> tuple[Value, str] | None:
    """Returns the operation that makes zeros of ordinary data, and what to call its result."""
    value = origin(value, _KEEP_ZERO)
    if value.op == "relu" or is_clamped_at_zero(value):
        return value, "a value that is cut off at 0"
    if value.op in ("abs", "norm") and is_fourier_transform(origin(value.args[0])):
        return value, "a spectrum's magnitude"
    if base := squared(value):
        is_shifted = origin(base, _KEEP_ZERO).op in ("sub", "add", "clamp", "maximum", "exp", "softplus")
        return None if is_shifted or comes_from(base, "parameter") else (value, "an energy")
    return _source_of_zero(value.args[0]) if value.op == "pow" and not value.args[0].is_scalar else None


RULE = Rule("FP508", "log-of-zero", __doc__, check, in_tests=False)
