"""Choose what `--train` minimises for a Transformers model, which comes without labels or an optimizer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fplint.ops.containers import tensors_in
from fplint.ops.promotion import widened
from fplint.profiler.subject import Batch, Subject, Training

_LEARNING_RATE = 5e-5  # the default of Transformers' Trainer
_MASKED_SHARE = 0.15
_IGNORED = -100


def with_training(subject: Subject, mask_token: Callable[[], int | None]) -> Subject:
    model, batches = subject.model, subject.batches
    kind = type(model).__name__
    predicts_tokens = getattr(model, "get_output_embeddings", lambda: None)() is not None
    takes_tokens = not batches[0].tensors()[0].is_floating_point()
    loss: Callable[[Any, Batch], Tensor] = _token_loss
    if predicts_tokens and batches[0].targets:
        what = "the cross-entropy of the decoder's next token"
    elif predicts_tokens and takes_tokens and "Masked" in kind and (mask := mask_token()) is not None:
        what, batches = "the cross-entropy of masked tokens", tuple(_masked(batch, mask) for batch in batches)
    elif predicts_tokens and takes_tokens and model.can_generate():  # type: ignore[operator]
        what, batches = "the cross-entropy of the next token", tuple(map(_shifted, batches))
    else:
        what, loss = "a stand-in with random labels", _stand_in_loss
        batches = tuple(replace(batch, targets=(seed,)) for seed, batch in enumerate(batches))
    note = f"The loss is {what}, and the optimizer AdamW at {_LEARNING_RATE:g}."
    return replace(
        subject, batches=batches, training=Training(loss, _optimizer), assumptions=(*subject.assumptions, note)
    )


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE, weight_decay=0)


def _ids(batch: Batch) -> Tensor:
    return batch.kwargs.get("input_ids", batch.tensors()[0])  # type: ignore[no-any-return]


def _shifted(batch: Batch) -> Batch:
    return replace(batch, targets=(functional.pad(_ids(batch)[:, 1:].long(), (0, 1), value=_IGNORED),))


def _masked(batch: Batch, mask: int) -> Batch:
    ids = _ids(batch)
    draws = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0))
    hidden = draws <= draws.quantile(_MASKED_SHARE, dim=1, keepdim=True)
    masked = batch.map(lambda tensor: ids.masked_fill(hidden, mask) if tensor is ids else tensor)
    return replace(masked, targets=(ids.long().masked_fill(~hidden, _IGNORED),))


def _token_loss(output: Any, batch: Batch) -> Tensor:
    logits = widened(output["logits"], torch.float32)
    return functional.cross_entropy(logits.flatten(0, -2), batch.targets[0].flatten())


def _stand_in_loss(output: Any, batch: Batch) -> Tensor:
    """Return cross-entropy for an output that has classes, and otherwise the squared distance to a random vector."""
    logits = [output[key] for key in output if key.endswith("logits") and output[key].shape[-1] > 1]
    first = widened((logits or [each for each in tensors_in(output) if each.is_floating_point()])[0], torch.float32)
    # Each batch gets labels of its own, and the same ones in every run.
    generator = torch.Generator().manual_seed(batch.targets[0])
    if not logits:
        return functional.mse_loss(first, torch.randn(first.shape, generator=generator).to(first))
    rows = first.flatten(0, -2)
    labels = torch.randint(rows.shape[1], rows.shape[:1], generator=generator)
    return functional.cross_entropy(rows, labels.to(rows.device))
