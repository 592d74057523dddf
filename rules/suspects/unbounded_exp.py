"""An exponential has nothing to keep it finite.

## What it does

Finds the KL estimate `exp(r) - r - 1` of a log-ratio `r` that is not clamped, and the float16 `exp` of a learned
logarithm, such as a state-space layer's decay rate.

## Why it matters

`exp` is infinite above 88.7 in float32, and above 11.1 in float16. One token that a policy has come to rule out gives
such a log-ratio, and a mask does not remove it: infinity times 0 is NaN.

Whether that happens depends on the values. This reports an overflow on the line, if there is one:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --train --formats fp16,bf16
```

## Example

```python
import torch

policy, reference = torch.tensor([-1.0, -100.0]), torch.tensor([-1.0, -2.0])
log_ratio = reference - policy
result = torch.exp(log_ratio) - log_ratio - 1  # FP707
```

## Use instead

```python
import torch

policy, reference = torch.tensor([-1.0, -100.0]), torch.tensor([-1.0, -2.0])
log_ratio = (reference - policy).clamp(-20, 20)
result = torch.exp(log_ratio) - log_ratio - 1
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.bounds import bounds
from fplint.lint.query.formulas import largest_exponent
from fplint.lint.query.graph import consumers, origin, same_value
from fplint.lint.symbolic.dtypes import FLOAT16, FLOAT64


def check(program: Program) -> Iterator[Violation]:
    for exp in program.find("exp"):
        if exp.library != "torch" or exp.dtype == FLOAT64:
            continue
        exponent = origin(exp.args[0])
        if exp.dtype == FLOAT16 and exponent.op == "parameter" and _is_a_rate(program, exp):
            message = "this exp of a parameter is computed in float16, and is infinite above 11.1"
            yield Violation(exp, message, "cast the parameter to float32 first", because=exp.half)
        elif exponent.op == "sub" and _estimates_kl(program, exp) and bounds(exponent).high > largest_exponent(exp):
            message = "this log-ratio is not clamped, so one unlikely token makes the KL estimate infinite"
            yield Violation(exp, message, "clamp the log-ratio first, say to 20", causes={"log-ratio": exponent})


def _is_a_rate(program: Program, exp: Value) -> bool:
    """Returns whether it is negated, as a decay rate is. A learned gain stays near 1."""
    return any(user.op == "neg" for user in consumers(program, exp))


def _estimates_kl(program: Program, exp: Value) -> bool:
    users = [user for user in consumers(program, exp, {"sub"}) if len(user.args) == 2]
    if any(user.op == "div" and not user.args[1].is_scalar for user in users):
        return False  # a remainder of exp's series, as in an ODE solver's step
    return any(user.op == "sub" and same_value(user.args[1], exp.args[0]) for user in users)


RULE = Rule("FP707", "unbounded-exp", __doc__, check, default=False, in_tests=False, sees=Sees.GUESSES)
