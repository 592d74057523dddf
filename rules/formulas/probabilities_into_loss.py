"""A loss is given probabilities where it should have logits.

## What it does

Finds a sigmoid's output passed to binary cross-entropy, with or without logits, and a softmax's passed to
cross-entropy or `nll_loss`. Probabilities of unknown origin and probabilities as the target are left alone.

## Why it matters

A float32 sigmoid is exactly 1 above 17, so a confidently wrong prediction gets gradient 0 instead of 1, and CUDA's
autocast rejects `BCELoss` outright. The losses that take logits apply the sigmoid or softmax a second time, which
flattens the gradient.

## Example

```python
import torch
import torch.nn.functional as F

logits = torch.tensor([20.0], requires_grad=True)
F.binary_cross_entropy(torch.sigmoid(logits), torch.zeros(1)).backward()  # FP504
result = logits.grad
```

## Use instead

```python
import torch
import torch.nn.functional as F

logits = torch.tensor([20.0], requires_grad=True)
F.binary_cross_entropy_with_logits(logits, torch.zeros(1)).backward()
result = logits.grad
```

## Fix safety

Unsafe: the loss and its gradient change. Offered when the activation is written inside the call of a functional loss.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Violation, rewrites
from fplint.lint.query.formulas import probability_behind

_TWICE = "applies {0} itself, so it is applied twice and the gradient flattens"
# For each loss: the activation that must not precede it, the harm, and the loss to give the logits to.
_LOSSES = {
    "binary_cross_entropy": ("sigmoid", "gets no gradient once the {0} saturates", "binary_cross_entropy_with_logits"),
    "binary_cross_entropy_with_logits": ("sigmoid", _TWICE, "binary_cross_entropy_with_logits"),
    "cross_entropy": ("softmax", _TWICE, "cross_entropy"),
    "nll_loss": ("softmax", "expects log-probabilities, not a {0}", "cross_entropy"),
}


def check(program: Program) -> Iterator[Violation]:
    for loss in program.find(*_LOSSES):
        activation, harm, better = _LOSSES[loss.op]
        probability = probability_behind(loss.args[0])
        if probability is None or probability.op != activation:
            continue
        is_nested = rewrites.is_nested(loss, probability)
        change = rewrites.replace_call(loss, loss, f"{{functional}}.{better}", rewrites.operand(probability, 0))
        yield Violation(
            loss,
            f"{loss.op} {harm.format(activation)}",
            f"pass the logits to {better}",
            causes={} if is_nested else {activation: probability},
            fix=rewrites.rewrite("pass the logits", change if is_nested else None),
        )


RULE = Rule("FP504", "probabilities-into-loss", __doc__, check, in_tests=False)
