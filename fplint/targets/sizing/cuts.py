"""Find a batch's samples in each of its tensors, so that some can be kept and the rest dropped."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

import torch
from torch import nn

from fplint.ops.containers import tensors_in
from fplint.profiler.subject import Batch

_MOST_TRIES = 12


@dataclass(frozen=True)
class _SampleAxis:
    """Dimension `dim` holds `repeats` runs of all the samples: flattened time-major labels have one run a step."""

    dim: int
    repeats: bool = False


@dataclass(frozen=True)
class Cut:
    dim: int  # of the first input
    places: tuple[_SampleAxis | None, ...]  # for each tensor of the inputs and then of the targets

    def samples(self, batch: Batch) -> int:
        return lead(batch).shape[self.dim]

    def suits(self, batch: Batch) -> bool:
        options = _options(batch, self.dim)
        return len(options) == len(self.places) and all(map(list.__contains__, options, self.places))

    def keep(self, batch: Batch, rows: slice) -> Batch:
        samples, steps = self.samples(batch), lead(batch).shape[0]
        places = iter(self.places)

        def kept(tensor: torch.Tensor) -> torch.Tensor:
            place = next(places)
            if place is None:
                return tensor
            split: torch.Tensor = tensor.unflatten(place.dim, (steps if place.repeats else 1, samples, -1))
            part = split[(*[slice(None)] * (place.dim + 1), rows)].flatten(place.dim, place.dim + 2)
            return part.detach().clone(memory_format=torch.contiguous_format).requires_grad_(tensor.requires_grad)

        def listed(value: Any) -> Any:
            return value[rows] if type(value) is list and len(value) == samples and not tensors_in(value) else value

        cut = batch.map(kept)
        return Batch(tuple(map(listed, cut.args)), {key: listed(item) for key, item in cut.kwargs.items()}, cut.targets)


def lead(batch: Batch) -> torch.Tensor:
    """Return the input whose shape says how many samples there are."""
    return next((tensor for tensor in batch.tensors() if _can_cut(tensor)), torch.empty(1))


def _can_cut(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 0 and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def is_sequence_first(model: nn.Module) -> bool:
    return any(
        isinstance(part, nn.RNNBase | nn.MultiheadAttention) and not part.batch_first for part in model.modules()
    )


def cuts_along(batch: Batch, dim: int) -> Iterator[Cut]:
    """Yield the ways to cut the other tensors along with the first input's `dim`, the likeliest first."""
    for places in islice(product(*_options(batch, dim)), _MOST_TRIES):
        yield Cut(dim, places)


def _options(batch: Batch, dim: int) -> list[list[_SampleAxis | None]]:
    first = lead(batch)
    if first.dim() <= dim:
        return []
    samples = first.shape[dim]
    whole = samples * (first.shape[0] if dim else 1)

    def options(tensor: torch.Tensor, is_target: bool) -> list[_SampleAxis | None]:
        if tensor is first or not _can_cut(tensor):
            return [_SampleAxis(dim) if tensor is first else None]
        dims = sorted(range(tensor.dim()), key=lambda other: other != dim)
        exact = [_SampleAxis(other) for other in dims if tensor.shape[other] == samples]
        flattened = (
            [_SampleAxis(0, repeats=dim > 0)] if tensor.shape[0] % whole == 0 and _SampleAxis(0) not in exact else []
        )
        return [*exact, *flattened, None] if is_target else [*exact, None, *flattened]

    return [
        *(options(tensor, False) for tensor in batch.tensors()),
        *(options(tensor, True) for tensor in tensors_in(batch.targets)),
    ]
