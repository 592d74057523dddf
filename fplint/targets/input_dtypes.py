"""Cast inputs whose dtype is only a default, NumPy's FP64 or `--input`'s FP32, for a model that fails on it."""

from contextlib import suppress
from dataclasses import replace

import torch

from fplint.numerics.rounding import format_of
from fplint.ops.state import seeded
from fplint.profiler.isolation import isolated
from fplint.profiler.subject import Subject
from fplint.targets.request import Request


def with_inputs_fitted(subject: Subject, request: Request) -> Subject:
    """Cast those inputs to the weights' dtype. A model that runs on them keeps them, since it may need their digits."""
    weight = next((each for each in subject.model.parameters() if each.is_floating_point()), None)
    default = torch.float64 if request.inputs_file else torch.float32
    if weight is None or weight.dtype == default or not (request.inputs_file or request.input_specs):
        return subject
    (batch,) = subject.batches
    if all(x.dtype != default for x in batch.tensors()):
        return subject
    with suppress(Exception), isolated(subject.model, train=False) as twin, seeded():
        subject.call(twin, batch.copy(device=weight.device))
        return subject
    fitted = batch.map(lambda x: x.to(weight.dtype) if x.dtype == default else x)
    given, own = str(default).removeprefix("torch."), format_of(weight.dtype).name
    note = f"The {given} inputs were rounded to {own}, like the weights, and are taken as exact."
    return replace(subject, batches=(fitted,), assumptions=(*subject.assumptions, note))
