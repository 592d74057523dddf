"""A formula overflows in `exp` although its result is in range.

## What it does

Finds `log(sum(exp(x)))`, `exp(x) / sum(exp(x))`, `log(1 + exp(x))` and `1 / (1 + exp(-x))` on tensors and float32
arrays. Inputs that have had their maximum subtracted, or that are bounded, as cosine similarities are, are left
alone. So are float64 and a product of parameters. Two kinds of score that a function is given are assumed to be cosine
similarities: `x @ x.T` times a factor, and whatever is divided by a temperature of at most 0.1.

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
from typing import Literal, NamedTuple

from fplint.lint import Program, Rewrite, Rule, Value, Violation, rewrites
from fplint.lint.query.formulas import ARITHMETIC, exp_in, largest_exponent, may_overflow, needs_gradient, without_guard
from fplint.lint.query.graph import consumers, origin, other_operand, same_value
from fplint.lint.symbolic.values import Obj


class _Formula(NamedTuple):
    kind: Literal["logsumexp", "softmax", "softplus", "sigmoid"]  # the function that it spells out
    chain: tuple[Value, ...]  # from its last operation down to the exp


def check(program: Program) -> Iterator[Violation]:
    if not program.has("exp"):
        return
    for at in program.find("log", "log1p", "div", "reciprocal"):
        found = _formula_at(at)
        # Where a `where` picks another branch for large inputs, only the gradient is wrong, and FP506 says so.
        if found is None or any(user.op == "where" for user in consumers(program, at, ARITHMETIC)):
            continue
        harm = "its gradient is NaN" if found.kind == "sigmoid" else "the result is inf or NaN"
        is_nested = rewrites.is_nested(*found.chain)
        yield Violation(
            at,
            f"exp overflows float32 above 88.7 in this hand-written {found.kind}, and {harm}",
            f"use {'F' if found.kind == 'softplus' else 'torch'}.{found.kind}",
            causes={} if is_nested else {"exp": found.chain[-1]},
            fix=_fix(found) if is_nested and at.library == "torch" else None,
        )


def _formula_at(at: Value) -> _Formula | None:
    if at.op == "log1p":
        return _Formula("softplus", (at, exp)) if may_overflow(exp := origin(at.args[0])) else None
    inner = without_guard(at.args[-1])
    if exp_of_one := _one_plus_exp(inner):
        if at.op == "log":
            return _Formula("softplus", (at, inner, exp_of_one))
        has_gradient = at.context.grad and at.library == "torch" and needs_gradient(exp_of_one)
        overflows_too = at.op == "div" and same_value(at.args[0], exp_of_one)
        return _Formula("sigmoid", (at, inner, exp_of_one)) if overflows_too or has_gradient else None
    summed = _summed_exp(inner)
    if summed is None or _fits_as_cosines(summed):
        return None
    if at.op == "log":
        return _Formula("logsumexp", (at, inner, summed))
    if at.op == "div":
        above = origin(at.args[0])
        if exp_in(above.args[0] if above.op == "sum" else above).op == "exp":
            return _Formula("softmax", (at, inner, summed))
    return None


def _one_plus_exp(value: Value) -> Value | None:
    index = other_operand(value, "add", 1)
    return exp if index is not None and may_overflow(exp := origin(value.args[index])) else None


def _summed_exp(total: Value) -> Value | None:
    """Returns an exp that overflows in `sum(exp(x))` or `exp(a) + exp(b)`."""
    if total.op in ("sum", "mean", "index_add", "scatter_add"):
        exp = exp_in(total.argument(3, "source", "src") or total.args[0])
        return exp if may_overflow(exp, any_shift=True) else None
    terms = [origin(arg) for arg in total.args] if total.op == "add" else []
    exps = [exp_in(term.args[0] if term.op == "sum" else term) for term in terms]
    return exps[0] if exps and all(may_overflow(exp, any_shift=True) for exp in exps) else None


def _fits_as_cosines(exp: Value) -> bool:
    """Returns whether a caller's scores over a low temperature are safe. Only cosines are sharpened tenfold or more."""
    exponent = origin(exp.args[0])
    if exponent.op != "div":
        return False
    scores, temperature = origin(exponent.args[0]), exponent.args[-1].number or 0
    return (isinstance(scores, Obj) or scores.op == "input") and 1 / largest_exponent(exp) <= temperature <= 0.1


def _fix(found: _Formula) -> Rewrite | None:
    at, middle, exp = found.chain[0], found.chain[1], found.chain[-1]
    exponent, change = rewrites.operand(exp, 0), None
    adds_plain_one = middle is exp or any(arg.number == 1 for arg in middle.args)
    if found.kind == "logsumexp" and middle.op == "sum" and middle.argument(1, "dim") and "dtype" not in middle.kwargs:
        change = rewrites.replace_call(at, middle, "{torch}.logsumexp", exponent)
    elif found.kind == "softplus" and adds_plain_one:
        change = rewrites.replace(at.node, "{functional}.softplus({0})", exponent)
    elif found.kind == "sigmoid" and adds_plain_one and at.args[0].number == 1 and rewrites.is_nested(exp, exp.args[0]):
        negated = rewrites.operand(exp.args[0], 0) if exp.args[0].op == "neg" else None
        change = rewrites.replace(at.node, "{torch}.sigmoid({0})", negated)
    return rewrites.rewrite(f"use {found.kind}", change, safe=found.kind != "softplus")


RULE = Rule("FP502", "unshifted-exp", __doc__, check, in_tests=False)
