"""An `eps` that should keep a value off zero is itself zero in float16.

## What it does

Finds a constant under 2.98e-8 that is added to a float16 tensor or used as its lower bound, including the defaults of
`F.normalize` and `F.cosine_similarity`. bfloat16, `layer_norm` and operations that CUDA's autocast runs in float32
are left alone.

## Why it matters

float16's smallest positive value is 6e-8. A smaller guard rounds to 0, and the division or logarithm that it protects
gives NaN.

## Example

```python
import torch

x = torch.zeros(2, dtype=torch.float16)
result = x / (x.norm() + 1e-8)  # FP402
```

## Use instead

```python
import torch

x = torch.zeros(2, dtype=torch.float16)
result = x / (x.norm() + 1e-4)
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Violation
from fplint.lint.query.constants import ConstantUse, constants_in
from fplint.lint.query.seeds import is_seeded, is_seeded_without_data
from fplint.lint.symbolic.dtypes import FLOAT16

_DEFAULT_GUARDS = {"normalize": (3, 1e-12), "cosine_similarity": (3, 1e-8)}


def check(program: Program) -> Iterator[Violation]:
    for guard in _guards(program):
        precision = guard.at.precision
        is_of_activations = is_seeded(guard.at) or (precision is not None and precision.how == "loaded in")
        if is_seeded_without_data(guard.at) or (guard.source is None and is_of_activations):
            continue  # a learned scale or a whole row of activations is hardly ever exactly 0
        if precision and precision.dtype == FLOAT16 and 0 < guard.number <= precision.format.min_subnormal / 2:
            what = f"{guard.at.op}'s default eps of {guard.number:g}" if guard.source is None else f"{guard.number:g}"
            yield Violation(
                guard.at,
                f"{what} is 0 in float16, whose smallest value is 6e-8, so it guards nothing",
                "compute this in float32, or use at least torch.finfo(x.dtype).tiny",
                because=precision,
            )


def _guards(program: Program) -> Iterator[ConstantUse]:
    """Yields each small constant that is to keep a half-precision value off zero."""
    for use in constants_in(program):
        at = use.at
        if at.op in ("add", "maximum") or (at.op, use.keyword) == ("clamp", "min"):
            yield use
    for at in program.find(*_DEFAULT_GUARDS):
        index, default = _DEFAULT_GUARDS[at.op]
        given = at.argument(index, "eps")
        if at.half and (given is None or given.number is not None):
            yield ConstantUse(at, default if given is None else given.number or 0, given, index, "eps")


RULE = Rule("FP402", "eps-underflows-fp16", __doc__, check, sees=Sees.SCENARIOS)
