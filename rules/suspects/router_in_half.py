"""A router picks its experts from half-precision scores.

## What it does

Finds a half-precision `softmax` or `sigmoid` that goes into `topk`, and a `topk` of a layer's half-precision scores
whose winners are then normalised. Sampling, and picking many candidates out of a flattened map, are left alone.

## Why it matters

bfloat16 spaces the numbers between 0.5 and 1 by 0.004. Experts whose scores are closer than that tie, and the token
goes to whichever `topk` meets first. That changes the whole output of the layer, and not only its last digits.

Whether that happens depends on the values. This reports the choices that flip:

```console
$ fplint profile model.py --weights model.pt --inputs batch.pt --formats bf16,fp16
```

## Example

```python
import torch

logits = torch.tensor([[7.0, 8.0, 9.0], [9.0, 8.0, 7.0]], dtype=torch.bfloat16)
scores = logits.sigmoid()  # FP703
result = scores.topk(1).indices
```

## Use instead

```python
import torch

logits = torch.tensor([[7.0, 8.0, 9.0], [9.0, 8.0, 7.0]], dtype=torch.bfloat16)
scores = logits.float().sigmoid()
result = scores.topk(1).indices
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.graph import MOVES, ancestors, consumers
from fplint.lint.stubs.table import MATMULS

_ADJUSTS = MOVES | {"add", "mul", "div", "masked_fill", "either"}
_GATES = ("softmax", "sigmoid")
_MAX_EXPERTS_PICKED = 16


def check(program: Program) -> Iterator[Violation]:
    for topk in program.find("topk"):
        if (at := _half_scores(program, topk)) and _picks_experts(program, topk):
            yield Violation(
                at,
                f"the scores that topk ranks are in {at.dtype}, where close ones tie and the choice can flip",
                "cast the router's logits to float32 first",
                because=at.half,
                causes={"ranked": topk},
            )


def _half_scores(program: Program, topk: Value) -> Value | None:
    steps = list(ancestors(topk.args[0], _ADJUSTS))
    if gates := [step for step in steps if step.op in _GATES]:
        return next((gate for gate in gates if gate.half), None)
    is_of_a_layer = any(step.op in MATMULS or step.op == "forward" for step in steps)
    is_weighted = any(user.op in _GATES for user in consumers(program, topk, MOVES | {"scatter"}))
    return topk if topk.half and is_of_a_layer and is_weighted else None


def _picks_experts(program: Program, topk: Value) -> bool:
    count = topk.argument(1, "k")
    if count is not None and (count.number or 0) > _MAX_EXPERTS_PICKED:
        return False
    results = [each for each in program.users(topk.args[0]) if each.site is topk.site]  # the values and the indices
    users = (user for each in results for user in consumers(program, each, MOVES | {"div", "scatter", *_GATES}))
    # Indices into a flattened map are taken apart again, and a classifier's best guesses leave torch.
    return not any(user.op in ("multinomial", "floor_divide", "numpy") for user in users)


RULE = Rule("FP703", "router-in-half", __doc__, check, default=False, in_tests=False, sees=Sees.GUESSES)
