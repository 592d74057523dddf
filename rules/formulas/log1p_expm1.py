"""`log(1 + x)` or `exp(x) - 1` loses a small `x`.

## What it does

Finds `log(1 + x)` and `exp(x) - 1` on tensors. Python floats, NumPy arrays, whole numbers and tests are left
alone, and so is a softplus, such as `log(1 + exp(-x.abs()))`, which a loss adds to larger terms.

## Why it matters

`1 + x` is rounded before the logarithm sees it. In float32, `x = 1e-8` gives 0 instead of 1e-8, and `x = 1e-6` is
5% off.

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

Safe: the same function, computed more accurately. Offered when the formula is written as one expression.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation, formulas, graph, rewrites


def check(program: Program) -> Iterator[Violation]:
    if program.is_test:
        return
    for log in program.find("log"):
        total = graph.origin(log.args[0], {"view", "reshape", "squeeze", "unsqueeze"})
        index = graph.beside(total, "add", 1)
        if index is None or log.library != "torch" or not formulas.may_be_tiny(total.args[index]):
            continue
        if not formulas.is_loss_term(total.args[index]):
            yield _violation(log, total, index, "log(1 + x)", "log1p")
    for difference in program.find("sub") if program.has("exp") else ():
        exp = graph.unshaped(difference.args[0])
        if exp.op != "exp" or exp.library != "torch" or graph.beside(difference, "sub", 1) != 0:
            continue
        # A ratio that is used as such too is a quantity of its own, not a step of this formula.
        is_step = len({user.node for user in program.users(exp)}) == 1
        if is_step and formulas.may_be_tiny(exp.args[0]) and not formulas.leaves_log_space(program, exp, difference):
            yield _violation(difference, exp, 0, "exp(x) - 1", "expm1")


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


RULE = Rule("FP503", "log1p-expm1", __doc__, check)
