"""An upper bound of `1 - eps` rounds to 1.

## What it does

Finds a clamp, a minimum or `logit(eps=...)` whose bound is closer to 1 than the dtype can tell: under 3e-8 in
float32, 2.4e-4 in float16 and 2e-3 in bfloat16. A tensor of unknown dtype counts as float32 unless the code may make it
float64. It also finds such an `eps` that is added to 1 before the tensor is met, as in `x / (1 + eps - p)` or
`cosine < -1 + eps`. `1 - p + eps` is fine.

## Why it matters

The bound is exactly 1, so a saturated probability passes, and `log(1 - p)` is `-inf`.

## Example

```python
import torch

p = torch.sigmoid(torch.tensor([20.0]))
result = torch.log1p(-p.clamp(max=1 - 1e-8))  # FP403
```

## Use instead

```python
import torch

p = torch.sigmoid(torch.tensor([20.0]))
result = torch.log1p(-p.clamp(max=1 - 1e-6))
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.graph import MOVES, ancestors, constant_of, consumers, is_whole, may_be_double
from fplint.lint.symbolic.dtypes import DEFAULT_FLOAT


def check(program: Program) -> Iterator[Violation]:
    yield from _absorbed(program)
    for at in program.find("clamp", "minimum", "logit", "min"):
        gap = _gap_below_one(at)
        if gap is None or not 0 < gap < 0.01:
            continue
        if at.half is None and (may_be_double(program, at) or is_whole(at)):
            continue
        precision = at.half or DEFAULT_FLOAT
        if gap <= precision.format.roundoff / 2:
            yield Violation(
                at,
                f"1 - {gap:.3g} is exactly 1 in {precision.dtype}, so this bound keeps nothing below 1",
                "use 1 - torch.finfo(x.dtype).eps" + (", or compute this in float32" if at.half else ""),
                because=at.half,
            )


def _absorbed(program: Program) -> Iterator[Violation]:
    """Finds `x / (1 + eps - p)` and `cosine < -1 + eps`, whose constant is rounded as it meets the tensor."""
    for at in program.find("sub", "lt", "gt"):
        if len(at.args) != 2 or at.library == "numpy" or at.is_scalar or may_be_double(program, at):
            continue
        constant, other = at.args if at.op == "sub" else at.args[::-1]
        number = constant.number or 0
        gap = abs(abs(number) - 1)
        precision = other.half or DEFAULT_FLOAT
        if not 0 < gap <= precision.format.roundoff / 2 or other.library != "torch":
            continue
        if at.op != "sub":
            is_guard = abs(number) < 1 and (at.op == "gt") == (number > 0)
        else:
            uses = consumers(program, at, MOVES | {"add"})
            is_guard = any(each.op == "log" or (each.op == "div" and at in ancestors(each.args[-1])) for each in uses)
        if is_guard:
            yield Violation(
                at,
                f"{gap:.3g} is lost beside 1 in {precision.dtype}, so it guards nothing",
                "add the eps last, as in (1 - p) + eps" if at.op == "sub" else "use torch.finfo(x.dtype).eps",
                because=other.half,
            )


def _gap_below_one(at: Value) -> float | None:
    """Returns how far under 1 the operation caps its operand."""
    cap = at.argument(2, "max", "a_max") if at.op == "clamp" else at.argument(1, "other", "eps")
    if cap is None or (at.args[0].op == "rand" and not at.half):  # which is under 1 already
        return None
    number = constant_of(cap)
    if at.op == "logit":
        return number
    if cap.op == "sub" and len(cap.args) == 2 and constant_of(cap.args[0]) == 1:
        return constant_of(cap.args[1])
    return None if number is None else 1 - number


RULE = Rule("FP403", "one-minus-eps-is-one", __doc__, check, sees=Sees.SCENARIOS)
