"""The logarithm of a mix of probabilities has no floor.

## What it does

Finds `log` of a sum, a mean or a blend of softmaxes or sigmoids, with no `eps` added. The log of a single one is
FP501's. A result that is clamped or masked is left alone.

## Why it matters

A class that every part of the mix rules out has probability exactly 0: in float32 once its logit is 104 below the
largest, and in float16 once it is 18 below. Its logarithm is `-inf`, and an entropy or a divergence is then NaN.

Whether that happens depends on the values. This reports an underflow, if there is one:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --train --formats fp16,bf16
```

## Example

```python
import torch

a, b = torch.tensor([0.0, -110.0]), torch.tensor([0.0, -120.0])
mixture = (a.softmax(0) + b.softmax(0)) / 2
result = mixture.log()  # FP709
```

## Use instead

```python
import torch

a, b = torch.tensor([0.0, -110.0]), torch.tensor([0.0, -120.0])
result = torch.logaddexp(a.log_softmax(0), b.log_softmax(0)) - torch.tensor(2.0).log()
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation
from fplint.lint.query.formulas import handles_zero, probability_behind
from fplint.lint.query.graph import MOVES, origin
from fplint.lint.query.patterns import scaled


def check(program: Program) -> Iterator[Violation]:
    for log in program.find("log", "log2", "log10"):
        if probability_behind(log.args[0]):
            continue
        parts = [part for part in _parts(log.args[0]) or () if part.op != "one_hot"]
        if parts and not handles_zero(program, log):
            yield Violation(
                log,
                "the log of this mix of probabilities is -inf once all of them round to 0",
                "mix the log-probabilities with torch.logsumexp, or clamp the mix to a small floor",
                causes={parts[0].op: parts[0]},
            )


def _parts(value: Value, depth: int = 5) -> list[Value] | None:
    """Returns the probabilities that are mixed, or None if anything else is added in."""
    value = origin(value, MOVES | {"sum", "mean"})
    if value.op == "one_hot":
        return [value]
    if part := probability_behind(value):
        return [part]
    if not depth:
        return None
    if value.op == "add" and len(value.args) == 2:
        first, second = (_parts(arg, depth - 1) for arg in value.args)
        return first + second if first and second else None
    share = scaled(value)
    return _parts(share[0], depth - 1) if share else None


RULE = Rule("FP709", "log-of-mixture", __doc__, check, default=False, in_tests=False)
