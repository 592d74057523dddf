"""A masked mean is 0/0 for a row that is masked whole.

## What it does

Finds `(x * mask).sum(dim) / mask.sum(dim)` with no floor under the count. A mean over a whole batch is left alone, as
a batch is seldom empty.

## Why it matters

A sample can have no valid element, as when truncation cuts off every label. Its mean is then NaN in any precision, and
one NaN spreads to the loss and all the weights.

Whether that happens depends on the data. This names the line at which a batch turns to NaN, even in FP64:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --train
```

## Example

```python
import torch

losses, labels = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([[7, 9], [-100, -100]])
mask = labels != -100
result = (losses * mask).sum(-1) / mask.sum(-1)  # FP712
```

## Use instead

```python
import torch

losses, labels = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([[7, 9], [-100, -100]])
mask = labels != -100
result = (losses * mask).sum(-1) / mask.sum(-1).clamp(min=1)
```

## Fix safety

No fix is offered: an empty row may need to be dropped rather than counted as 0.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation
from fplint.lint.query.graph import consumers, origin, same_value
from fplint.lint.symbolic.dtypes import BOOL
from fplint.lint.symbolic.values import Obj


def check(program: Program) -> Iterator[Violation]:
    for mean in program.find("div"):
        if len(mean.args) != 2 or mean.library == "numpy":
            continue
        total, count = map(origin, mean.args)
        if total.op == count.op == "sum" and count.argument(1, "dim", "axis") is not None:
            mask = origin(count.args[0])
            is_repaired = any(user.op in ("nan_to_num", "where", "masked_fill") for user in consumers(program, mean))
            if _may_be_a_mask(mask) and _is_masked_by(origin(total.args[0]), mask) and not is_repaired:
                yield Violation(
                    mean,
                    "this mean is 0/0 for a row in which the mask selects nothing",
                    "give the count a floor, as in .clamp(min=1)",
                    causes={"the mask": mask},
                )


def _may_be_a_mask(value: Value) -> bool:
    """Returns whether it is boolean or a caller's tensor, and not weights that were computed here."""
    return value.dtype == BOOL or (isinstance(value, Obj) and value.op != "call")


def _is_masked_by(terms: Value, mask: Value) -> bool:
    return terms.op in ("mul", "where") and any(same_value(origin(each), mask) for each in terms.args)


RULE = Rule("FP712", "empty-masked-mean", __doc__, check, default=False, in_tests=False)
