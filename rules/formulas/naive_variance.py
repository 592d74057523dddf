"""Variance is taken as the mean of squares minus the squared mean.

## What it does

Finds that formula on tensors, with means, sums over a count or running totals. float64 and moments that are summed
across ranks are left alone.

## Why it matters

The two terms are nearly equal when the mean is large, and their difference is rounding error. It can be negative, and
then its root is NaN.

## Example

```python
import torch

x = torch.tensor([9999.0, 10001.0])
result = (x**2).mean() - x.mean() ** 2  # FP505
```

## Use instead

```python
import torch

x = torch.tensor([9999.0, 10001.0])
result = torch.var(x, correction=0)
```

## Fix safety

Unsafe: the result changes, by design. Offered when the formula is one expression over two calls of `mean`.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rewrite, Rule, Value, Violation, formulas, graph, rewrites


def check(program: Program) -> Iterator[Violation]:
    for difference in () if program.is_test else program.find("sub"):
        data = formulas.variance_data(difference)
        if data is None or formulas.cannot_cancel(difference, data) or graph.may_be_double(program, difference):
            continue
        if not formulas.is_reduced_across_ranks(program, difference):
            yield Violation(
                difference,
                "the mean of squares minus the squared mean cancels: float32 gives 0 for variance 1 at mean 1e4",
                "use torch.var, or subtract the mean before squaring",
                fix=_fix(difference),
            )


def _fix(difference: Value) -> Rewrite | None:
    mean = difference.args[0]
    if mean.op != "mean" or len(mean.args) > 2 or not rewrites.is_nested(difference, mean, mean.args[0]):
        return None
    if graph.squared(difference.args[1]) is None or graph.squared(mean.args[0]) is None or "dtype" in mean.kwargs:
        return None
    change = rewrites.recall(difference, mean, "{torch}.var", rewrites.operand(mean.args[0], 0), extra="correction=0")
    return rewrites.rewrite("use torch.var", change)


RULE = Rule("FP505", "naive-variance", __doc__, check)
