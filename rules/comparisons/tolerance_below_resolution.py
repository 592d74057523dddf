"""A tolerance is finer than the dtype's spacing.

## What it does

Finds `allclose`, `isclose`, `assert_close` and `assert_allclose` whose relative and absolute tolerances are both
under the gap between 1 and the dtype's next value, as the defaults of `allclose` are on half precision.
`rtol=0, atol=0`, the defaults of `assert_close`, whole numbers and the same computation run twice are left alone.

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

from collections.abc import Iterator, Sequence

from fplint.lint import Program, Rule, Value, Violation
from fplint.lint.query import comparisons
from fplint.lint.query.graph import MOVES, ancestors, consumers, is_whole, origin
from fplint.lint.symbolic.dtypes import FLOAT, FLOATS, DTypeInfo
from fplint.lint.symbolic.events import Assertion
from fplint.lint.symbolic.values import Const, Tensor

_DEFAULT_TOLERANCES = {
    "allclose": (1e-5, 1e-8),
    "isclose": (1e-5, 1e-8),
    "assert_allclose": (1e-7, 0.0),
    "assert_close": (None, None),  # they follow the dtype
}


def check(program: Program) -> Iterator[Violation]:
    for comparison, sides, rtol, atol in _tolerances(program):
        precision = _resolution(program, *sides)
        if precision is None or not 0 < rtol + atol < precision.format.epsilon:
            continue
        if (rtol, atol) != _DEFAULT_TOLERANCES.get(comparison.op) and _is_a_parity_test(*sides):
            continue
        if _may_differ_by_rounding(*sides) and not comparisons.expects_difference(program, comparison):
            spacing = precision.format.epsilon
            yield Violation(
                comparison,
                f"rtol={rtol:g} and atol={atol:g} are under {precision.dtype}'s spacing of {spacing:.2g}, "
                "so neighbouring values fail",
                "use torch.testing.assert_close, whose defaults follow the dtype, or fplint.testing.assert_accurate",
                because=precision,
            )


def _tolerances(program: Program) -> Iterator[tuple[Value, Sequence[Value], float, float]]:
    """Yields each approximate comparison whose `rtol` and `atol` are known."""
    for comparison in program.find(*_DEFAULT_TOLERANCES):
        given = comparison.argument(2, "rtol"), comparison.argument(3, "atol")
        rtol, atol = (
            default if each is None else each.number
            for each, default in zip(given, _DEFAULT_TOLERANCES[comparison.op], strict=True)
        )
        if rtol is not None and atol is not None and len(comparison.args) >= 2:
            yield comparison, comparison.args[:2], rtol, atol
    for comparison in program.find("lt", "le"):  # `assert (a - b).abs().max() < 1e-9`
        error = origin(comparison.args[0], MOVES | {"max", "amax"})
        limit = comparison.args[-1].number
        if error.op != "abs" or limit is None or (difference := origin(error.args[0])).op != "sub":
            continue
        is_asserted = any(isinstance(user, Assertion) for user in consumers(program, comparison, {"all", "item"}))
        if is_asserted and (other := difference.argument(1, "other")):
            yield comparison, (difference.args[0], other), 0, limit


def _resolution(program: Program, *sides: Value) -> DTypeInfo | None:
    """Returns the coarsest dtype that the sides of a comparison were computed in."""
    found = []
    for side in sides:
        for step in ancestors(side, MOVES):
            precision = step.precision
            if precision and precision.dtype in FLOATS - {FLOAT} and not program.may_override(precision):
                found.append(precision)
    return max(found, key=lambda each: each.format.epsilon, default=None)


def _may_differ_by_rounding(a: Value, b: Value) -> bool:
    """Returns whether two results are expected to agree only up to rounding."""
    is_result = any(
        comparisons.is_computed(side) or comparisons.is_arithmetic(side) or _is_output(side) for side in (a, b)
    )
    both_known = all(isinstance(origin(side, comparisons.UNCHANGED), Tensor) for side in (a, b))
    is_repeat = both_known and comparisons.is_same_computation(a, b) and _dtypes_of(a) == _dtypes_of(b)
    return (
        is_result
        and not is_repeat
        and not (_is_exact(a) and _is_exact(b))
        and not all(n == 0 for n in comparisons.literals(b) or [1])
        and not isinstance(a, Const)
    )


def _is_a_parity_test(*sides: Value) -> bool:
    """Returns whether two models run in one 16-bit dtype. A tolerance chosen for them expects the same kernels."""
    sources = [origin(side) for side in sides]
    is_alike = len({each.dtype for each in sources} - {None}) == 1 and not any(map(comparisons.is_arithmetic, sources))
    return is_alike and any(each.op == "forward" and each.half for each in sources)


def _is_exact(value: Value) -> bool:
    """Returns whether it holds whole numbers, or is what a function from elsewhere makes of whole numbers alone."""
    source = origin(value)
    given = [arg for arg in source.args if arg.library] if source.op == "call" else []
    return all(map(is_whole, given or [value]))


def _is_output(value: Value) -> bool:
    """Returns whether it is the output of a model or of a function of tensors, and not, say, a loaded file."""
    source = origin(value)
    return source.op == "forward" or (source.op == "call" and any(arg.library for arg in source.args))


def _dtypes_of(value: Value) -> set[str | None]:
    return {each.dtype for each in ancestors(value, MOVES)}


RULE = Rule("FP602", "tolerance-below-resolution", __doc__, check)
