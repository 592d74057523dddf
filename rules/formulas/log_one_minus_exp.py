"""`log(1 - exp(x))` is infinite for an `x` near 0.

## What it does

Finds `log(1 - exp(x))` on tensors, as in the log-odds of a log-probability. An `x` that is clamped below 0, an added
`eps`, and a result whose infinities are replaced are left alone.

## Why it matters

`exp(x)` rounds to 1 long before `x` reaches 0: from -3e-8 in float32, and from -0.002 in bfloat16. The difference is
then 0 and its logarithm `-inf`, for the very samples that the model is most sure of. `log1p(-exp(x))` is more accurate
for a very negative `x`, and fails near 0 in the same way.

## Example

```python
import torch

log_probability = torch.tensor([-1e-8])
result = torch.log(1 - torch.exp(log_probability))  # FP509
```

## Use instead

```python
import torch

log_probability = torch.tensor([-1e-8])
result = torch.log(-torch.expm1(log_probability))
```

## Fix safety

Safe: the same function, computed more accurately. Offered when the formula is written as one expression.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, rewrites
from fplint.lint.query.bounds import bounds
from fplint.lint.query.formulas import handles_zero
from fplint.lint.query.graph import origin, other_operand

_ROUNDS_TO_ONE = -(2.0**-25)  # from here up to 0, in float32


def check(program: Program) -> Iterator[Violation]:
    for log in program.find("log"):
        difference = origin(log.args[0])
        if other_operand(difference, "sub", 1) != 1 or (exp := origin(difference.args[1])).op != "exp":
            continue
        if log.library != "torch" or bounds(exp.args[0]).high < _ROUNDS_TO_ONE or handles_zero(program, log):
            continue
        is_nested = rewrites.is_nested(log, difference) and rewrites.is_nested(difference, exp)
        change = rewrites.replace(log.node, "{torch}.log(-{torch}.expm1({0}))", rewrites.operand(exp, 0))
        is_plain = is_nested and difference.args[0].number == 1  # a tensor of ones may broadcast x or widen it
        yield Violation(
            log,
            "log(1 - exp(x)) is -inf once exp(x) rounds to 1: from x = -3e-8 in float32, and -0.002 in bfloat16",
            "use torch.log(-torch.expm1(x))",
            causes={} if is_nested else {"exp": exp},
            fix=rewrites.rewrite("use torch.expm1", change, safe=True) if is_plain else None,
        )


RULE = Rule("FP509", "log-one-minus-exp", __doc__, check, in_tests=False)
