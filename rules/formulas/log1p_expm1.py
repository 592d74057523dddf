"""`log(1 + x)` or `exp(x) - 1` loses a small `x`.

## What it does

Finds `log(1 + x)` and `exp(x) - 1` on tensors. Python floats, NumPy arrays, whole numbers and tests are left
alone, and so is a softplus, such as `log(1 + exp(-x.abs()))`, which a loss adds to larger terms.

## Why it matters

`1 + x` is rounded before the logarithm sees it. In float32, `x = 1e-8` gives 0 instead of 1e-8, and `x = 1e-6` is
5% off. An inverse softplus, `log(exp(x) - 1)`, also overflows, and `log(expm1(x))` is still infinite at 100: write
`x + log(-expm1(-x))`.

## Example

```python
import torch

energy = torch.tensor([1e-8])
result = torch.log(1 + energy)  # FP503
```

## Use instead

```python
import torch

energy = torch.tensor([1e-8])
result = torch.log1p(energy)
```

## Fix safety

Safe: the same function, computed more accurately. Offered when the formula is written as one expression, and
not for an inverse softplus.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation, rewrites
from fplint.lint.query.bounds import bounds
from fplint.lint.query.formulas import exp_in, may_overflow
from fplint.lint.query.graph import MOVES, ancestors, consumers, is_whole, origin, other_operand, unshaped


def check(program: Program) -> Iterator[Violation]:
    for log in program.find("log"):
        total = origin(log.args[0], {"view", "reshape", "squeeze", "unsqueeze"})
        index = other_operand(total, "add", 1)
        if index is None or log.library != "torch" or not _may_be_tiny(total.args[index]):
            continue
        if not _is_loss_term(total.args[index]):
            yield _violation(log, total, index, "log(1 + x)", "log1p")
    if not program.has("exp"):
        return
    for difference in program.find("sub"):
        exp = unshaped(difference.args[0])
        if exp.op != "exp" or exp.library != "torch" or other_operand(difference, "sub", 1) != 0:
            continue
        # A ratio that is used as such too is a quantity of its own, not a step of this formula.
        is_step = len({user.node for user in program.users(exp)}) == 1
        if not is_step or not _may_be_tiny(exp.args[0]) or _leaves_log_space(program, exp, difference):
            continue
        if _is_a_difference_of_logs(exp.args[0]):
            continue
        if any(user.op == "log" for user in consumers(program, difference)):
            message = "log(exp(x) - 1) loses a small x, and in float32 it is infinite above x = 88.7"
            yield Violation(difference, message, "use x + torch.log(-torch.expm1(-x))")
        else:
            yield _violation(difference, exp, 0, "exp(x) - 1", "expm1")


def _may_be_tiny(value: Value) -> bool:
    """Returns whether it may be close to 0 without being 0. What has to be cast to float first is usually a count."""
    is_count = value.op == "cast" and value.args[0].dtype is None
    return not is_count and not is_whole(value) and bounds(value).low < 0.01


def _is_a_difference_of_logs(value: Value) -> bool:
    """Returns whether it is a log-ratio, as an ODE solver's step is. A tiny one has lost its digits already."""
    steps = [each.op for each in ancestors(value, MOVES | {"neg", "mul", "sub"})]
    return "sub" in steps and steps.count("log") >= 2


def _is_loss_term(value: Value) -> bool:
    """Returns whether `log(1 + value)` is a softplus. Losses add those up, so only their absolute error counts."""
    value = origin(value)
    exp = exp_in(value.args[0]) if value.op == "sum" else value
    return exp.op == "exp" and (exp is value or not may_overflow(exp))


def _leaves_log_space(program: Program, exp: Value, difference: Value) -> bool:
    """Returns whether `exp(x) - 1` turns a model's prediction of `log(1 + n)` back into a count."""
    is_rounded = any(is_whole(user) for user in consumers(program, difference, {"clamp"}))
    return is_rounded or origin(exp.args[0]).op in ("call", "forward")


def _violation(outer: Value, inner: Value, index: int, formula: str, better: str) -> Violation:
    change = rewrites.replace(outer.node, f"{{torch}}.{better}({{0}})", rewrites.operand(inner, index))
    # A tensor of ones may broadcast x or widen it.
    is_plain = rewrites.is_nested(outer, inner) and any(arg.number == 1 for arg in (*outer.args, *inner.args))
    return Violation(
        outer,
        f"{formula} loses a small x: in float32 it is 0 for x = 1e-8",
        f"use torch.{better}(x)",
        fix=rewrites.rewrite(f"use torch.{better}", change, safe=True) if is_plain else None,
    )


RULE = Rule("FP503", "log1p-expm1", __doc__, check, in_tests=False)
