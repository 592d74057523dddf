"""A value is widened after its digits are already lost.

## What it does

Finds inexact values that are built in float32, or narrowed to it, and then cast to float64; and `.sum().float()` on
float16. Whole numbers, literals that float32 holds exactly, and random values are left alone.

## Why it matters

A cast cannot bring digits back. `torch.tensor(0.1).double()` is 0.10000000149, and a float16 sum has overflowed
before `.float()` sees it.

## Example

```python
import torch

result = torch.tensor([0.1]).double()  # FP405
```

## Use instead

```python
import torch

result = torch.tensor([0.1], dtype=torch.float64)
```

## Fix safety

Unsafe: it builds or sums the value in the wider dtype, which other users of it may not expect. Offered when the cast
is applied directly.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation, rewrites
from fplint.lint.query.casting import casts, widens_a_total
from fplint.lint.query.comparisons import has_inexact_steps, is_inexact, literals
from fplint.lint.query.graph import MOVES, ancestors, comes_from, data_of, is_whole, origin, same_value
from fplint.lint.symbolic.dtypes import FLOAT32, FLOAT64
from fplint.lint.symbolic.values import Const, Obj, Seq, Tensor


def check(program: Program) -> Iterator[Violation]:
    for cast in casts(program):
        operand = cast.args[0]
        is_direct = rewrites.receiver(cast) is operand.node
        if cast.dtype == FLOAT64 and (step := _rounded_before(program, cast)):
            is_fixable = is_direct and step is operand and step.op != "cast"
            change = rewrites.with_dtype(step, "float64") if is_fixable else None
            yield Violation(
                cast,
                "this value was rounded to float32 first, so float64 holds only 7 correct digits of it",
                "build it in float64, and keep it there",
                causes={"rounded to float32": step},
                fix=rewrites.rewrite("build it in float64", change),
            )
        elif widens_a_total(program, cast):
            yield Violation(
                cast,
                "the sum is rounded to float16 before this cast, and is infinite above 65,504",
                "use sum(dtype=torch.float32)",
                because=operand.precision,
                fix=rewrites.rewrite("sum in float32", rewrites.with_dtype(operand, "float32") if is_direct else None),
            )


def _rounded_before(program: Program, widening: Value) -> Value | None:
    """Returns the step at which the operand of a cast to float64 had already lost its digits to float32."""
    value = widening.args[0]
    if value.dtype != FLOAT32 or (value.precision and program.may_override(value.precision)):
        return None
    passes = MOVES | {"add", "sub", "mul", "div", "neg", "cat", "stack"}
    for step in ancestors(value, lambda each: each.op in passes and each.dtype == FLOAT32):
        if step.dtype != FLOAT32 or not isinstance(step, Tensor):
            continue
        if step.op == "cast" and step.args[0].dtype == FLOAT64 and not is_whole(step.args[0]):
            others = (arg for user in program.users(widening) for arg in user.args if arg is not widening)
            is_measured = any(same_value(arg, step.args[0]) for arg in others)
            is_of_a_model = comes_from(step, "forward", "call")  # whose output never had more digits
            return None if is_measured or is_of_a_model else step
        if _is_built_inexactly(step) and _is_constant(value):
            return step
        if _narrows_data(step) and step in ancestors(value, MOVES):
            return step
    return None


def _narrows_data(step: Value) -> bool:
    """Returns whether Python's or NumPy's numbers, which are float64, are read in as float32 on request."""
    made = step.args[0] if step.op == "cast" else step
    is_requested = step.op == "cast" or "dtype" in step.kwargs
    return made.op == "tensor" and is_requested and isinstance(data_of(made), Obj) and (made is step or not made.dtype)


def _is_constant(value: Value) -> bool:
    made = ("tensor", "full", "linspace", "logspace", "arange")
    steps = ancestors(value, lambda each: each.op not in made and each.op != "slice")
    return not any(each.op in ("input", "parameter", "forward", "rand", "randn", "call") for each in steps)


def _is_built_inexactly(step: Value) -> bool:
    if step.op in ("arange", "linspace", "logspace"):
        return has_inexact_steps(step)
    if step.op == "div" and is_whole(step.args[0]) and origin(step.args[0]).op == "arange":
        divisor = step.args[-1].number
        return divisor is None or (divisor != 0 and is_inexact(1 / divisor))
    data = data_of(step)
    return data is not None and _has_fractions(data)


def _has_fractions(data: Value, depth: int = 4) -> bool:
    if isinstance(data, Seq):
        return bool(depth) and any(_has_fractions(item, depth - 1) for item in data.items[:16])
    if isinstance(data, Const):
        return any(map(is_inexact, literals(data) or ()))
    return not data.library and data.op in ("div", "sqrt", "sin", "cos", "exp", "log")


RULE = Rule("FP405", "upcast-too-late", __doc__, check, sees=Sees.SCENARIOS)
