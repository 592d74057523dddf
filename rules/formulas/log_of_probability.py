"""The logarithm of a softmax or a sigmoid is infinite for confident inputs.

## What it does

Finds `log` of the output of a softmax or a sigmoid, or of one minus a sigmoid, through variables, helpers,
`nn.Sequential` and `forward`. A mixture of probabilities, an added `eps`, a clamp before or after the log, and
`p[p > 0]` are left alone.

## Why it matters

The probability underflows to 0 long before its logarithm is out of range. At a logit gap of 110, float32 gives `-inf`
instead of -110.

## Example

```python
import torch

logits = torch.tensor([110.0, 0.0])
result = torch.log(torch.softmax(logits, dim=0))  # FP501
```

## Use instead

```python
import torch

logits = torch.tensor([110.0, 0.0])
result = torch.log_softmax(logits, dim=0)
```

## Fix safety

Safe: the same function, computed more accurately. Offered when one call is nested directly in the other.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation, rewrites
from fplint.lint.query.bounds import bounds
from fplint.lint.query.formulas import handles_zero, probability_behind
from fplint.lint.query.graph import origin, other_operand

_SAFE_LOGIT = 15  # up to here, the log of a float32 probability is finite


def check(program: Program) -> Iterator[Violation]:
    for log in program.find("log", "log2", "log10", "log1p"):
        probability = _probability_under(log)
        if probability is None or bounds(probability.args[0]).magnitude <= _SAFE_LOGIT or handles_zero(program, log):
            continue
        better = "log_softmax" if probability.op == "softmax" else "logsigmoid"
        is_nested = log.op == "log" and rewrites.is_nested(log, probability)
        change = rewrites.replace_call(log, probability, f"{{functional}}.{better}") if is_nested else None
        yield Violation(
            log,
            f"the log of a {probability.op} is -inf once a probability rounds to 0",
            f"apply F.{better} to the logits",
            causes={} if is_nested else {probability.op: probability},
            fix=rewrites.rewrite(f"use {better}", change, safe=True),
        )


def _probability_under(log: Value) -> Value | None:
    """Returns the softmax or sigmoid `p` of `log(p)`, `log(1 - p)` or `log1p(-p)`."""
    inner = origin(log.args[0])
    if log.op != "log1p" and (direct := probability_behind(inner)):
        return direct
    is_complement = inner.op == "neg" if log.op == "log1p" else other_operand(inner, "sub", 1) == 1
    behind = probability_behind(inner.args[-1]) if is_complement else None
    return behind if behind and behind.op == "sigmoid" else None


RULE = Rule("FP501", "log-of-probability", __doc__, check, in_tests=False)
