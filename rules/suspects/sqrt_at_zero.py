"""A square root's gradient is NaN where its operand is exactly 0.

## What it does

Finds `sqrt` or `** 0.5` of a sum of squares, a variance, a squared error, or a value that is clamped at 0, where a
gradient may flow: under a module's `forward`, or on the way to `backward`. An `eps` under the root silences it. One
that is added after the root does not help. The root of a `relu` is left alone: its backward pass writes zeros over the
infinities.

## Why it matters

The derivative of `sqrt` is infinite at 0, and the chain rule multiplies that by 0. Padding, silence, a flat patch or a
pair of equal points is enough, and one NaN reaches every weight in a step.

Whether that happens depends on the values. Run this on a batch that has such zeros, and see whether the gradient is
finite:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --train
```

## Example

```python
import torch

x = torch.zeros(2, requires_grad=True)
length = torch.sqrt(x.square().sum())  # FP706
length.backward()
result = x.grad
```

## Use instead

```python
import torch

x = torch.zeros(2, requires_grad=True)
length = torch.sqrt(x.square().sum() + 1e-8)
length.backward()
result = x.grad
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation
from fplint.lint.query.formulas import ARITHMETIC, is_in_a_forward, needs_gradient
from fplint.lint.query.graph import MOVES, consumers, origin, selecting_test, squared
from fplint.lint.query.patterns import is_clamped_at_zero, scaled, square_roots
from fplint.lint.symbolic.events import BACKWARDS

_KEEP_ZERO = MOVES | {"sum", "mean"}


def check(program: Program) -> Iterator[Violation]:
    for root in square_roots(program):
        source = _source_of_zero(root.args[0])
        if source and root.context.grad and needs_gradient(root) and _is_differentiated(program, root):
            yield Violation(
                root,
                "the gradient of this root is infinite or NaN where its operand is exactly 0",
                "add an eps under the root, or use torch.linalg.vector_norm",
                causes={} if source.node is root.args[0].node else {"can be 0": source},
            )


def _source_of_zero(value: Value, depth: int = 4) -> Value | None:
    """Returns an operation that makes zeros of ordinary data, if nothing after it lifts them."""
    if value.is_scalar or selecting_test(value) or not depth:
        return None
    value = origin(value, _KEEP_ZERO)
    if parts := scaled(value):
        return value if squared(value) else _source_of_zero(parts[0], depth - 1)
    if value.op == "add" and len(value.args) == 2:
        first, second = (_source_of_zero(arg, depth - 1) for arg in value.args)
        return first if second else None
    if value.op == "mse_loss" or is_clamped_at_zero(value):
        return value
    data = value.args[0] if value.op == "var" else squared(value)
    return value if data and origin(data).op not in ("parameter", "exp", "softplus", "sigmoid") else None


def _is_differentiated(program: Program, root: Value) -> bool:
    if any(user.op in ("detach", "item") for user in program.users(root)):
        return False
    users = consumers(program, root, ARITHMETIC | {"sum", "mean", "scale"})
    return (is_in_a_forward(root) and root.library == "torch") or any(isinstance(user, BACKWARDS) for user in users)


RULE = Rule("FP706", "sqrt-at-zero", __doc__, check, default=False, in_tests=False, defers_to=("FP506",))
