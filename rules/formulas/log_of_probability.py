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

from fplint.lint import Program, Rule, Violation, formulas, rewrites


def check(program: Program) -> Iterator[Violation]:
    for log in () if program.is_test else program.find("log", "log2", "log10", "log1p"):
        probability = formulas.probability_under(log)
        if probability is None or not formulas.may_underflow(probability) or formulas.handles_zero(program, log):
            continue
        better = "log_softmax" if probability.op == "softmax" else "logsigmoid"
        is_nested = log.op == "log" and rewrites.is_nested(log, probability)
        change = rewrites.recall(log, probability, f"{{functional}}.{better}") if is_nested else None
        yield Violation(
            log,
            f"the log of a {probability.op} is -inf once a probability rounds to 0",
            f"apply F.{better} to the logits",
            causes={} if is_nested else {probability.op: probability},
            fix=rewrites.rewrite(f"use {better}", change, safe=True),
        )


RULE = Rule("FP501", "log-of-probability", __doc__, check)
