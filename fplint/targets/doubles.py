"""Fit a file's FP64 inputs, which are NumPy's default, to a model that cannot take them."""

from contextlib import suppress
from dataclasses import replace

import torch

from fplint.numerics.rounding import format_of
from fplint.ops.state import seeded
from fplint.profiler.isolation import isolated
from fplint.profiler.subject import Subject


def with_doubles_narrowed(subject: Subject) -> Subject:
    """Cast FP64 inputs to the weights' dtype, unless the model runs on them: it may need their digits."""
    weight = next((each for each in subject.model.parameters() if each.is_floating_point()), None)
    (batch,) = subject.batches
    if weight is None or weight.dtype == torch.float64 or all(x.dtype != torch.float64 for x in batch.tensors()):
        return subject
    with suppress(Exception), isolated(subject.model, train=False) as twin, seeded():
        subject.call(twin, batch.copy(device=weight.device))
        return subject
    narrowed = batch.map(lambda x: x.to(weight.dtype) if x.dtype == torch.float64 else x)
    note = (
        f"The float64 inputs were rounded to {format_of(weight.dtype).name}, like the weights, and are taken as exact."
    )
    return replace(subject, batches=(narrowed,), assumptions=(*subject.assumptions, note))
