"""A formula overflows in `exp` although its result is in range.

## What it does

Finds `log(sum(exp(x)))`, `exp(x) / sum(exp(x))`, `log(1 + exp(x))` and `1 / (1 + exp(-x))` on tensors and float32
arrays. Inputs that have had their maximum subtracted, or that are bounded, as cosine similarities are, are left
alone. So are float64, a product of parameters, and a gain times `x @ x.T`, which is taken for cosines unless a layer in
sight made `x`.

## Why it matters

`exp` overflows float32 above 88.7 and float16 above 11. `log(sum(exp([89, 89])))` is `inf` instead of 89.69. The
hand-written sigmoid has the right value, but a NaN gradient.

## Example

```python
import torch

x = torch.tensor([89.0, 89.0])
result = torch.log(torch.exp(x).sum(dim=0))  # FP502
```

## Use instead

```python
import torch

x = torch.tensor([89.0, 89.0])
result = torch.logsumexp(x, dim=0)
```

## Fix safety

Offered when the formula is one expression. Safe for `logsumexp` and `sigmoid`. Unsafe for `softplus`, which returns
`x` itself above 20.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rewrite, Rule, Violation, formulas, rewrites


def check(program: Program) -> Iterator[Violation]:
    for found in formulas.unshifted_exps(program):
        harm = "its gradient is NaN" if found.kind == "sigmoid" else "the result is inf or NaN"
        is_nested = rewrites.is_nested(*found.chain)
        yield Violation(
            found.at,
            f"exp overflows float32 above 88.7 in this hand-written {found.kind}, and {harm}",
            f"use {'F' if found.kind == 'softplus' else 'torch'}.{found.kind}",
            causes={} if is_nested else {"exp": found.chain[-1]},
            fix=_fix(found) if is_nested and found.at.library == "torch" else None,
        )


def _fix(found: formulas.Unshifted) -> Rewrite | None:
    at, middle, exp = found.at, found.chain[1], found.chain[-1]
    exponent, change = rewrites.operand(exp, 0), None
    adds_plain_one = middle is exp or any(arg.number == 1 for arg in middle.args)
    if found.kind == "logsumexp" and middle.op == "sum" and middle.argument(1, "dim") and "dtype" not in middle.kwargs:
        change = rewrites.recall(at, middle, "{torch}.logsumexp", exponent)
    elif found.kind == "softplus" and adds_plain_one:
        change = rewrites.replace(at.node, "{functional}.softplus({0})", exponent)
    elif found.kind == "sigmoid" and adds_plain_one and at.args[0].number == 1 and rewrites.is_nested(exp, exp.args[0]):
        negated = rewrites.operand(exp.args[0], 0) if exp.args[0].op == "neg" else None
        change = rewrites.replace(at.node, "{torch}.sigmoid({0})", negated)
    return rewrites.rewrite(f"use {found.kind}", change, safe=found.kind != "softplus")


RULE = Rule("FP502", "unshifted-exp", __doc__, check)
