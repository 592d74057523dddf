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

from fplint.lint import Program, Rewrite, Rule, Value, Violation, rewrites
from fplint.lint.query.graph import MOVES, may_be_double, origin, same_value, squared, unshaped
from fplint.lint.symbolic.dtypes import INT
from fplint.lint.symbolic.events import Collective


def check(program: Program) -> Iterator[Violation]:
    for difference in program.find("sub"):
        data = _variance_data(difference)
        if data is None or _cannot_cancel(difference, data) or may_be_double(program, difference):
            continue
        if not program.near(difference, Collective):  # totals across ranks have to be taken in one pass
            yield Violation(
                difference,
                "the mean of squares minus the squared mean cancels: float32 gives 0 for variance 1 at mean 1e4",
                "use torch.var, or subtract the mean before squaring",
                fix=_fix(difference),
            )


def _variance_data(difference: Value) -> Value | None:
    """Returns the `x` of `mean(x**2) - mean(x)**2`, or of the same with totals."""
    if len(difference.args) != 2:
        return None
    first, second = (origin(arg) for arg in difference.args)
    squares = _averaged(first) or _totalled(first)
    if squares is None:
        return None
    scaled = [origin(arg) for arg in second.args] if second.op in ("mul", "div") and not _averaged(first) else []
    for candidate in (second, *scaled):
        mean = squared(candidate)
        data = mean and (_averaged(mean) or _totalled(mean))
        for index, term in enumerate(_unweighted(squares)):
            base = squared(term)
            if base is None or data is None:
                continue
            # The mean may have weights only if the squares have.
            if any(same_value(base, each) for each in (_unweighted(data) if index else [data])):
                return base
    return None


def _averaged(value: Value) -> Value | None:
    """Returns the `x` of a mean of `x`: `x.mean()`, or a total of `x` over a count."""
    value = origin(value)
    if value.op in ("mean", "adaptive_avg_pool1d", "adaptive_avg_pool2d"):
        return value.args[0]
    if value.op in ("div", "mul") and len(value.args) == 2:
        return _totalled(value.args[0])
    return None


def _totalled(value: Value, depth: int = 3) -> Value | None:
    value = origin(value)
    if value.op in ("sum", "mean", "cumsum"):
        return value.args[0]
    if value.op in ("index_add", "scatter_add"):
        return value.argument(3, "source", "src")
    if value.op in ("add", "mul") and depth and len(value.args) == 2:  # a running total
        return _totalled(value.args[1 if value.op == "add" else 0], depth - 1)
    return None


def _unweighted(value: Value) -> list[Value]:
    value = unshaped(value)
    return [value, *map(unshaped, value.args)] if value.op == "mul" else [value]


def _cannot_cancel(difference: Value, data: Value) -> bool:
    """Returns whether the data are integers, which are exact, or centred as in `x - x.mean()` or `x - x[0]`."""
    if difference.dtype == INT:
        return True
    data = origin(data)
    if data.op != "sub" or len(data.args) != 2:
        return False
    return same_value(data.args[0], origin(data.args[1], MOVES | {"mean", "median", "min", "amin", "attribute"}))


def _fix(difference: Value) -> Rewrite | None:
    mean = difference.args[0]
    if mean.op != "mean" or len(mean.args) > 2 or not rewrites.is_nested(difference, mean, mean.args[0]):
        return None
    if squared(difference.args[1]) is None or squared(mean.args[0]) is None or "dtype" in mean.kwargs:
        return None
    change = rewrites.replace_call(
        difference, mean, "{torch}.var", rewrites.operand(mean.args[0], 0), extra="correction=0"
    )
    return rewrites.rewrite("use torch.var", change)


RULE = Rule("FP505", "naive-variance", __doc__, check, in_tests=False)
