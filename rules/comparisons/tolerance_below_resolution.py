"""A tolerance is finer than the dtype's spacing.

## What it does

Finds `allclose`, `isclose`, `assert_close` and `assert_allclose` whose relative and absolute tolerances are both
under the spacing of the dtype at 1, which includes the defaults of `allclose` on half precision. `rtol=0, atol=0`,
the defaults of `assert_close`, and the same computation run twice are left alone.

## Why it matters

Neighbouring values fail the test, so it is an exact comparison in disguise. It passes or fails with the kernel and
the hardware.

## Example

```python
import torch

x = torch.linspace(1, 2, 100).bfloat16()
result = torch.allclose(x / 3 * 5, x * 5 / 3)  # FP602
```

## Use instead

```python
import torch

x = torch.linspace(1, 2, 100).bfloat16()
result = torch.allclose(x / 3 * 5, x * 5 / 3, rtol=1.6e-2)
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, comparisons


def check(program: Program) -> Iterator[Violation]:
    for comparison, rtol, atol in comparisons.tolerances(program):
        precision = comparisons.resolution(program, *comparison.args[:2])
        if precision is None or not 0 < max(rtol, atol) < precision.format.epsilon:
            continue
        if comparisons.may_differ_by_rounding(*comparison.args[:2]) and not comparisons.expects_difference(
            program, comparison
        ):
            spacing = precision.format.epsilon
            yield Violation(
                comparison,
                f"rtol={rtol:g} and atol={atol:g} are under {precision.dtype}'s spacing of {spacing:.2g}, "
                "so neighbouring values fail",
                "use torch.testing.assert_close, whose defaults follow the dtype, or fplint.testing.assert_accurate",
                because=precision,
            )


RULE = Rule("FP602", "tolerance-below-resolution", __doc__, check)
