"""The root of an expanded squared distance is NaN for points that are close.

## What it does

Finds `|a|^2 + |b|^2 - 2 * a @ b` on its way into `sqrt`, with no `clamp` or `eps` in between. float64 is left alone.

## Why it matters

For equal or nearby points the terms cancel, and what is left is their rounding error. That is negative about as often
as not, and its root is NaN. The diagonal of a matrix of pairwise distances is all such points.

## Example

```python
import torch

a, b = torch.tensor([[4097.0]]), torch.tensor([[4097.25]])
squares = a.square().sum(1) + b.square().sum(1) - 2 * a @ b.T
result = squares.sqrt()  # FP510
```

## Use instead

```python
import torch

a, b = torch.tensor([[4097.0]]), torch.tensor([[4097.25]])
result = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation
from fplint.lint.query.graph import MOVES, consumers, is_whole, may_be_double, origin, squared
from fplint.lint.query.patterns import scaled, square_roots
from fplint.lint.stubs.table import MATMULS


def check(program: Program) -> Iterator[Violation]:
    for root in square_roots(program):
        total = origin(root.args[0])
        total = origin(parts[0]) if (parts := scaled(total)) else total
        if not _is_expanded_distance(total) or may_be_double(program, total) or is_whole(total):
            continue
        if not any(user.op in ("nan_to_num", "isnan") for user in consumers(program, root, MOVES)):
            yield Violation(
                root,
                "this squared distance cancels for nearby points, and can be negative: its root is then NaN",
                "use torch.cdist, or clamp(min=0) before the root",
                causes={"expanded": total},
            )


def _terms(value: Value, sign: float = 1, depth: int = 4) -> Iterator[tuple[float, Value]]:
    """Yields the terms of a sum, each with its constant factor."""
    value = origin(value)
    parts = scaled(value) if value.op == "mul" else None
    if depth and value.op in ("add", "sub") and len(value.args) == 2:
        yield from _terms(value.args[0], sign, depth - 1)
        yield from _terms(value.args[1], sign if value.op == "add" else -sign, depth - 1)
    elif depth and parts and (factor := parts[1].number) is not None:
        yield from _terms(parts[0], sign * factor, depth - 1)
    elif value.op in MATMULS and len(value.args) == 2:  # `2 * a @ b` scales `a`
        yield sign * next(_terms(value.args[0], 1, 1))[0], value
    else:
        yield sign, value


def _is_expanded_distance(total: Value) -> bool:
    terms = list(_terms(total))
    lengths = [term for factor, term in terms if factor == 1 and _is_squared_length(term)]
    products = [term for factor, term in terms if factor == -2 and (term.op in MATMULS or term.op in ("sum", "dot"))]
    return (len(terms), len(lengths), len(products)) == (3, 2, 1)


def _is_squared_length(term: Value) -> bool:
    if term.op == "sum":
        return squared(origin(term.args[0])) is not None
    base = squared(term)
    return base is not None and origin(base).op in ("norm", "vector_norm")


RULE = Rule("FP510", "expanded-distance", __doc__, check, in_tests=False)
