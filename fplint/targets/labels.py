"""Tell a batch's labels from the model's inputs, as where a DataLoader yields `(x, y)`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from fplint.profiler.subject import Batch, Subject
from fplint.targets.signatures import accepts, function_of

Split = Callable[[Batch], Batch]


def with_labels_apart(subject: Subject) -> Subject:
    """Return the subject with each batch split into as many inputs as the model can run on, and labels."""
    first = subject.batches[0] if subject.batches else Batch(())
    if len(first.args) + len(first.kwargs) < 2:
        return subject
    try:
        signature = inspect.signature(subject.function or function_of(subject.model))
    except (TypeError, ValueError):
        return subject
    fitting = [split for split in _splits(first, signature) if _binds(signature, split(first))]
    # An optional argument, such as a mask, may take the labels by mistake. Only a call shows that.
    running = (each for each in fitting if accepts(subject.model, subject.call, each(first), train=False))
    split = fitting[0] if len(fitting) == 1 else next(running, None)
    if split is None or not split(first).targets:
        return subject
    count = len(split(first).targets)
    keys = ", ".join(key for key in first.kwargs if key not in signature.parameters)
    items = "the last item" if count == 1 else f"the last {count} items"
    note = f"Of each batch, the model is not given {keys or items}, taken to be labels."
    return replace(subject, batches=tuple(map(split, subject.batches)), assumptions=(*subject.assumptions, note))


def _splits(first: Batch, signature: inspect.Signature) -> Iterator[Split]:
    """Yield the ways to read a batch, from the one that gives the model most."""
    yield lambda batch: batch
    for count in range(len(first.args) - 1, 0, -1):
        yield lambda batch, count=count: Batch(batch.args[:count], {}, batch.args[count:])  # type: ignore[misc]
    if first.args and isinstance(first.args[0], Mapping) and all(isinstance(key, str) for key in first.args[0]):
        yield lambda batch: Batch((), dict(batch.args[0]), batch.args[1:])  # a tokenizer's output, and labels
    known = [key for key in first.kwargs if key in signature.parameters]
    if 0 < len(known) < len(first.kwargs):
        yield lambda batch: Batch(
            (),
            {key: value for key, value in batch.kwargs.items() if key in known},
            tuple(value for key, value in batch.kwargs.items() if key not in known),
        )


def _binds(signature: inspect.Signature, batch: Batch) -> bool:
    with suppress(TypeError):
        given = signature.bind(*batch.args, **batch.kwargs).arguments
        flags = (value for name, value in given.items() if isinstance(signature.parameters[name].default, bool))
        # A label of one element would pass for a flag.
        return not any(isinstance(value, Tensor) and value.dtype != torch.bool for value in flags)
    return False
