"""A computed float is compared for exact equality.

## What it does

Finds `==`, `!=`, `torch.equal`, `array_equal` and `assertEqual` on:

- a computed float and a non-zero literal, or a different computation;
- a computed float and any value, if the match is used as an index;
- `.item()` and a literal that float32 cannot hold;
- Python's `sum` of some shares, and 1;
- anything and NaN.

Masks, labels, counts, settings, zero, infinities, `x != x`, a value against its own maximum, and tests that run the
same computation twice are left alone. So is an imported module's output against a formula, since the module may use
that very formula.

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

from fplint.lint import Program, Rule, Value, Violation, rewrites
from fplint.lint.query import comparisons, graph
from fplint.lint.query.patterns import library_function
from fplint.lint.stubs.factories import RANDOM
from fplint.lint.symbolic.events import Assertion
from fplint.lint.symbolic.values import Seq

_TOLERANCE = "compare with a tolerance: torch.isclose, torch.testing.assert_close or math.isclose"


def check(program: Program) -> Iterator[Violation]:
    for comparison in program.find("eq", "ne", "equal"):
        if len(comparison.args) < 2:
            continue
        if found := _check_side(program, comparison, 0) or _check_side(program, comparison, 1):
            yield found


def _check_side(program: Program, comparison: Value, index: int) -> Violation | None:
    value, other = comparison.args[index], comparison.args[1 - index]
    if math.isnan(graph.constant_of(other) or 0):
        return None if "equal_nan" in comparison.kwargs else _against_nan(comparison, index)
    tensor = value.args[0] if value.op == "item" and comparisons.is_inexact(other.number) else None
    if tensor and not graph.may_be_double(program, tensor) and not graph.is_whole(tensor):
        message = f"no float32 value is exactly {other.number}, so .item() never equals it"
        found = Violation(comparison, message, _TOLERANCE)
    elif value.op == "total" and other.number == 1 and _sums_shares(program, comparison, value.args[0], other):
        message = "shares that add up to 1 on paper need not as floats: sum([0.57, 0.35, 0.08]) is 0.9999999999999999"
        found = Violation(comparison, message, "compare with a tolerance: math.isclose(sum(shares), 1)")
    elif _depends_on_rounding(program, comparison, value, other):
        message = "a computed float is compared exactly: rounding in the last bit decides the outcome"
        source = graph.origin(value)
        causes = {} if rewrites.is_nested(comparison, source) else {"computed": source}
        found = Violation(comparison, message, _TOLERANCE, causes=causes)
    else:
        return None
    return None if comparisons.expects_difference(program, comparison) else found


def _sums_shares(program: Program, comparison: Value, items: Value, one: Value) -> bool:
    """Returns whether what Python's `sum` adds up are fractions, and not flags or counts."""
    if isinstance(items, Seq):
        return len(items.items) > 1 and any(comparisons.is_inexact(item.number) for item in items.items)
    if isinstance(one.number, float):
        return not graph.is_whole(items) and not program.is_test
    # Flags are nearly always listed where they are counted. A whole list that is handed in and checked holds shares.
    while (callee := library_function(items)) and len(items.args) == 2 and not callee.startswith("builtins."):
        items = items.args[1]  # as in `to_list(shares)`
    is_given = bool(items.option) or items.op == "attribute"
    is_check = comparison.op == "ne" or any(isinstance(user, Assertion) for user in program.users(comparison))
    return is_given and is_check and not program.is_test


def _depends_on_rounding(program: Program, comparison: Value, value: Value, other: Value) -> bool:
    expected, is_computed = comparisons.literals(other), comparisons.is_computed(value)
    if expected is None:
        if not is_computed or comparisons.picks_from(value, other):
            return False
        if _is_computed_differently(value, other):
            return not (program.is_test and comparison.op == "equal" and value.half)  # which tests bits on purpose
        return _is_used_as_index(program, comparison)
    if _is_worked_example(program, value, expected) or _is_an_end(value, expected):
        return False
    is_rounded = is_computed or (comparisons.is_arithmetic(value) and any(map(comparisons.is_inexact, expected)))
    return is_rounded and any(number and math.isfinite(number) for number in expected)


def _is_computed_differently(value: Value, other: Value) -> bool:
    """Returns whether both are seen to run different operations. A module from elsewhere may run any."""
    if graph.comes_from(value, "forward") != graph.comes_from(other, "forward"):
        return False
    return comparisons.is_computed(other) and not comparisons.is_same_computation(value, other)


def _is_worked_example(program: Program, value: Value, expected: list[float]) -> bool:
    """Returns whether a test expects a round number from a layer, and so has set its weights and inputs by hand."""
    if not program.is_test or any(map(comparisons.is_inexact, expected)):
        return False
    steps = graph.ancestors(value, comparisons.PICKS | comparisons.COMBINES)
    is_from_layer = any("layer" in each.kwargs for each in steps)
    return is_from_layer and not graph.comes_from(value, "softmax", "normalize", *RANDOM)


def _is_an_end(value: Value, expected: list[float]) -> bool:
    """Returns whether the expected value is an end of a range or of a saturated activation, which is exact."""
    source = graph.origin(value)
    if source.op in ("sigmoid", "tanh"):
        return expected in ([1], [-1])
    ends = source.args[: {"linspace": 2, "arange": 1}.get(source.op, 0)]
    return any([end.number] == expected for end in ends)


def _is_used_as_index(program: Program, match: Value) -> bool:
    return any(
        user.op in ("nonzero", "argwhere", "argmax") or (user.op == "index" and graph.origin(user.args[0]) is not match)
        for user in graph.consumers(program, match, graph.MOVES - {"index"})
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
