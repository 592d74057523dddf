"""A computed float is compared for exact equality.

## What it does

Finds `==`, `!=`, `torch.equal`, `array_equal` and `assertEqual` between a computed float and a non-zero literal or a
different computation, or any value when the match is used as an index; `.item()` against a literal that float32
cannot hold; and any comparison with NaN.

Masks, labels, settings, zero, infinities, `x != x`, a value against its own maximum, and tests that run the same
computation twice are left alone.

## Why it matters

Rounding depends on the order of operations, which depends on shapes, kernels and hardware. Many rows of a softmax do
not sum to exactly 1. Nothing equals NaN.

## Example

```python
import torch

torch.manual_seed(0)
probabilities = torch.randn(100, 50).softmax(dim=-1)
result = (probabilities.sum(dim=-1) == 1).all()  # FP601
```

## Use instead

```python
import torch

torch.manual_seed(0)
probabilities = torch.randn(100, 50).softmax(dim=-1)
result = torch.allclose(probabilities.sum(dim=-1), torch.ones(100))
```

## Fix safety

Unsafe, and for NaN only: a test that was always false starts to work.
"""

import math
from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation, comparisons, graph, rewrites

_TOLERANCE = "compare with a tolerance: torch.isclose, torch.testing.assert_close or math.isclose"


def check(program: Program) -> Iterator[Violation]:
    for comparison in program.find("eq", "ne", "equal"):
        if len(comparison.args) >= 2:
            found = _one_way(program, comparison, 0) or _one_way(program, comparison, 1)
            yield from filter(None, [found])


def _one_way(program: Program, comparison: Value, index: int) -> Violation | None:
    value, other = comparison.args[index], comparison.args[1 - index]
    if comparisons.is_nan(other):
        return None if comparisons.accepts_nan(comparison) else _against_nan(comparison, index)
    if comparisons.expects_difference(program, comparison):
        return None
    literals = comparisons.literals(other)
    if value.op == "item" and comparisons.is_inexact(other.number) and comparisons.is_narrow(program, value.args[0]):
        return Violation(
            comparison, f"no float32 value is exactly {other.number}, so .item() never equals it", _TOLERANCE
        )
    if literals is not None:
        if comparisons.is_worked_example(program, value, literals) or comparisons.is_an_end(value, literals):
            return None
        is_rounded = comparisons.is_computed(value) or (
            comparisons.is_arithmetic(value) and any(map(comparisons.is_inexact, literals))
        )
        is_exact_test = is_rounded and any(number and math.isfinite(number) for number in literals)
    elif comparisons.is_computed(value) and not comparisons.picks_from(value, other):
        is_exact_test = comparisons.is_used_as_index(program, comparison) or (
            comparisons.is_computed(other) and not comparisons.is_same_computation(value, other)
        )
    else:
        return None
    if not is_exact_test:
        return None
    source = graph.origin(value)
    return Violation(
        comparison,
        "a computed float is compared exactly: rounding in the last bit decides the outcome",
        _TOLERANCE,
        causes={} if rewrites.is_nested(comparison, source) else {"computed": source},
    )


def _against_nan(comparison: Value, index: int) -> Violation:
    value, negated = comparison.args[index], comparison.op == "ne"
    template = f"{'~' if negated else ''}{{torch}}.isnan({{0}})"
    is_fixable = value.library == "torch" and comparison.op != "equal" and rewrites.is_operator(comparison)
    change = rewrites.replace(comparison.node, template, rewrites.operand(comparison, index)) if is_fixable else None
    return Violation(
        comparison,
        f"nothing equals NaN, so this is always {str(negated).lower()}",
        "use torch.isnan, numpy.isnan or math.isnan",
        fix=rewrites.rewrite("use isnan", change),
    )


RULE = Rule("FP601", "exact-float-comparison", __doc__, check)
