"""A loss or a log-probability is computed in half precision.

## What it does

Finds torch's losses on half-precision operands; a `log_softmax` that is gathered, summed, ranked or passed to a loss;
and a `logsigmoid` or a `log` whose terms are summed. It reports the first in each function, and shows the others as
causes. What autocast runs in float32 is left alone.

## Why it matters

bfloat16 spaces the numbers between 8 and 16 by 0.06, so a log-probability there can be off by 3% of the probability. A
KL divergence or a preference loss is a small difference of such terms, and is then mostly rounding.

Whether that matters depends on the values. This gives the error of the gradient:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --train --formats bf16,fp16
```

## Example

```python
import torch
import torch.nn.functional as F

logits = torch.zeros(1, 50_000, dtype=torch.bfloat16)
log_probabilities = F.log_softmax(logits, -1)  # FP702
result = log_probabilities.gather(1, torch.tensor([[7]])).float()
```

## Use instead

```python
import torch
import torch.nn.functional as F

logits = torch.zeros(1, 50_000, dtype=torch.bfloat16)
log_probabilities = F.log_softmax(logits, -1, dtype=torch.float32)
result = log_probabilities.gather(1, torch.tensor([[7]]))
```

## Fix safety

No fix is offered.
"""

from collections import defaultdict
from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.graph import MOVES, consumers
from fplint.lint.stubs.table import LOSSES

_LOSSES = LOSSES | {"binary_cross_entropy"}
_TERMWISE = MOVES | {"add", "sub", "mul", "div", "neg", "masked_fill", "where", "either"}
_TOTALS = frozenset({"sum", "mean", "nansum"})
_TAKE_LOG_PROBABILITIES = _TOTALS | _LOSSES | {"gather", "take_along_dim", "topk", "ctc_loss"}


def check(program: Program) -> Iterator[Violation]:
    by_call = defaultdict(list)
    for at in program.find("log_softmax", "logsigmoid", "log", *_LOSSES):
        if at.half and at.library == "torch" and _is_part_of_a_loss(program, at):
            by_call[at.context.root, at.context.call].append(at)
    for first, *others in by_call.values():
        yield Violation(
            first,
            f"this {first.op} is computed in {first.dtype}, so the loss or score has only 2 or 3 correct digits",
            "cast its operands to float32 first",
            because=first.half,
            causes={f"{each.op} in {each.dtype} too": each for each in reversed(others)},
        )


def _is_part_of_a_loss(program: Program, at: Value) -> bool:
    if at.op in _LOSSES:
        return True
    ends = _TAKE_LOG_PROBABILITIES if at.op == "log_softmax" else _TOTALS
    return any(user.op in ends for user in consumers(program, at, _TERMWISE))


RULE = Rule("FP702", "loss-in-half", __doc__, check, default=False, in_tests=False, sees=Sees.GUESSES)
