"""The subject in true FP32, which every recipe starts from, and a record of what it was before."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from fplint.domain.wording import some
from fplint.numerics.rounding import format_of
from fplint.ops.flags import exact_host
from fplint.ops.higher_order import written_out
from fplint.ops.state import seeded
from fplint.profiler.isolation import isolated
from fplint.profiler.subject import Subject, Today, stored_tensors, widen_weights
from fplint.runtime.emulate.halves import HALVES


@contextmanager
def at_full_precision(subject: Subject, train: bool) -> Iterator[Subject]:
    """Yield the subject in true FP32, whatever mode torch and the model are in and however narrow the weights."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        exact_host(),
        written_out(),
        seeded(),
        isolated(subject.model, train=train) as model,
    ):
        today = subject.today or Today()
        inputs = tuple(tensor.dtype for tensor in subject.batches[0].tensors())
        today = replace(today, weights={**today.weights, **widen_weights(model)}, inputs=inputs)
        if today.is_narrow:
            batches = tuple(batch.map(_widened) for batch in subject.batches)
            subject = replace(subject, batches=batches, today=today)
        if today.weights:
            subject = replace(subject, warnings=(*subject.warnings, _about_weights(subject, today, train)))
        elif today.is_narrow:
            note = "The 16-bit inputs were widened to FP32, and are taken as exact."
            subject = replace(subject, assumptions=(*subject.assumptions, note))
        yield _on_its_device(subject)


def _about_weights(subject: Subject, today: Today, train: bool) -> str:
    names = list(today.weights)
    formats = " and ".join(sorted({format_of(dtype).name for dtype in today.weights.values()}))
    which = "The weights are"
    if 2 * len(names) < sum(each.is_floating_point() for each in stored_tensors(subject.model).values()):
        which = f"{some(names)} {'is' if len(names) == 1 else 'are'}"
    state = " The same goes for an optimizer's state that is loaded later." if train else ""
    return (
        f"{which} stored in {formats}, and taken as exact: fplint cannot see what a load, a merge or a cast has "
        f"already rounded away.{state}"
    )


def _on_its_device(subject: Subject) -> Subject:
    """Move the batches to the model's device. Inputs from the command line are on the CPU."""
    devices = {weight.device for weight in subject.model.parameters()}
    if len(devices) != 1 or not all(tensor.is_cpu for batch in subject.batches for tensor in batch.tensors()):
        return subject
    (device,) = devices
    return replace(subject, batches=tuple(batch.map(lambda tensor: tensor.to(device)) for batch in subject.batches))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if tensor.dtype in HALVES else tensor
