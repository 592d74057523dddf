"""`where` hides a singularity from the result but not from the gradient.

## What it does

Finds `torch.where` whose condition keeps a tensor away from a `log`, `sqrt`, `exp` or division in one of its
branches. Clamped operands and a second, inner `where` are left alone. So is code that nothing differentiates: under
`no_grad`, on tensors that need no gradient, with a result that is only detached, compared or used to pick an index, or
with NaN as the other branch, which is how a metric says "undefined". In a file of 60 lines or more, code outside
a module's `forward` is reported only if the file mentions gradients or defines a loss.

## Why it matters

Both branches are differentiated. The one that is not taken contributes 0 times an infinite derivative, which is NaN.

## Example

```python
import torch

x = torch.zeros(1, requires_grad=True)
torch.where(x > 0, torch.sqrt(x), 0.0).backward()  # FP506
result = x.grad
```

## Use instead

```python
import torch

x = torch.zeros(1, requires_grad=True)
safe = torch.where(x > 0, x, 1.0)
torch.where(x > 0, torch.sqrt(safe), 0.0).backward()
result = x.grad
```

## Fix safety

No fix is offered.
"""

import math
import re
from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation
from fplint.lint.query.bounds import bounds
from fplint.lint.query.formulas import ARITHMETIC, is_in_a_forward, largest_exponent, needs_gradient, without_guard
from fplint.lint.query.graph import MOVES, ancestors, constant_of, origin, same_value, squared, unshaped
from fplint.lint.stubs.table import COMPARISONS
from fplint.lint.symbolic.dtypes import BOOL, INT
from fplint.lint.symbolic.values import Tensor, items_of

_SINGULAR = ("div", "reciprocal", "log", "log2", "log10", "sqrt", "rsqrt", "exp", "expm1", "acos", "asin")
_MAX_USES = 100
_SHORT_FILE = 60  # lines, too few to tell what the code is for
_OF_GRADIENTS = re.compile(r"(?i)requires_grad|differentia|backward\(|def \w*(loss|log_prob)|class \w*loss")


def check(program: Program) -> Iterator[Violation]:
    for where in program.find("where"):
        step = _guarded_singularity(where) if where.library == "torch" else None
        if step and _may_be_differentiated(program, where):
            name = "division" if step.op == "div" else step.op
            yield Violation(
                where,
                f"where hides this {name}'s bad inputs from the result only: their gradient is NaN",
                f"make the operand safe before the {name}, with a clamp or a second where",
                causes={name: step},
            )


def _may_be_differentiated(program: Program, where: Value) -> bool:
    """Returns whether the result can be part of a loss: it is not NaN by design, and some use keeps its gradient."""
    if not where.context.grad or any(math.isnan(constant_of(branch) or 0) for branch in where.args[1:]):
        return False
    if not (_is_for_training(program, where) or program.source.count("\n") < _SHORT_FILE):
        return False
    result = where.context.root.result
    returned = {result, *items_of(result)}
    pending = [where]
    for value in pending:
        if value.op in ("detach", "item", "numpy") or value.dtype in (INT, BOOL):
            continue
        users = program.users(value)
        if not users or not isinstance(value, Tensor) or value.is_stored or value in returned:
            return True
        pending += [user for user in users if user not in pending]
        if len(pending) > _MAX_USES:
            return True
    return False


def _is_for_training(program: Program, where: Value) -> bool:
    return is_in_a_forward(where) or _OF_GRADIENTS.search(program.source) is not None


def _guarded_singularity(where: Value) -> Value | None:
    """Returns an operation in a branch of `where` that is not finite for the inputs that the condition excludes."""
    if len(where.args) != 3:
        return None
    joins = {"bitwise_and", "bitwise_or", "bitwise_not", "logical_and", "logical_or", "logical_not"} | MOVES
    tests = [each for each in ancestors(where.args[0], joins) if each.op in COMPARISONS]
    subjects = [arg for test in tests for arg in test.args if constant_of(arg) is None and not arg.is_scalar]
    subjects += [unshaped(each).args[0] for each in subjects if unshaped(each).op == "abs"]
    subjects = [each for each in subjects if needs_gradient(each)]
    if not subjects:
        return None

    def is_open(value: Value) -> bool:
        return value.op in ARITHMETIC and not any(same_value(value, subject) for subject in subjects)

    for branch in where.args[1:]:
        for step in ancestors(branch, is_open):
            risky = _risky_operand(step) if is_open(step) else None
            if risky and any(_depends_only_on(risky, each) for each in subjects) and _can_fail(step, risky, tests):
                return step
    return None


def _risky_operand(step: Value) -> Value | None:
    """Returns what decides whether the step is finite."""
    is_root = step.op == "pow" and len(step.args) == 2 and (step.args[1].number or 1) < 1
    if not (is_root or step.op in _SINGULAR):
        return None
    return step.args[-1] if step.op == "div" else step.args[0]


def _depends_only_on(operand: Value, subject: Value) -> bool:
    """Returns whether the operand is the subject `x` itself, or `-x`, `2 * x` or `x ** 2`."""
    operand = unshaped(operand)
    tensors = [arg for arg in operand.args if not arg.is_scalar]
    scaled = tensors[0] if operand.op in ("neg", "mul") and len(tensors) == 1 else None
    return any(same_value(each, subject) for each in (operand, squared(operand), scaled) if each)


def _can_fail(step: Value, operand: Value, tests: list[Value]) -> bool:
    if step.op in ("exp", "expm1"):
        return bounds(step.args[0]).high > largest_exponent(step)
    if step.op in ("acos", "asin"):
        return bounds(operand).magnitude >= 1
    limits = [constant_of(arg) for test in tests for arg in test.args]
    guards_zero = all(limit is None or abs(limit) <= 1 for limit in limits)
    is_masked = unshaped(operand).op in ("where", "clamp", "masked_fill")
    return guards_zero and not is_masked and without_guard(operand) is origin(operand) and bounds(operand).low <= 0


RULE = Rule("FP506", "nan-gradient-through-where", __doc__, check, in_tests=False)
