"""Whole numbers, such as positions, that a format cannot hold."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fplint.domain.formats import BF16, Format
from fplint.numerics.rounding import format_of, round_to
from fplint.ops.events import OpEvent
from fplint.ops.sites import Site
from fplint.runtime.emulate.halves import HALVES


@dataclass(frozen=True)
class Integers:
    largest: float
    changed: float  # the share that the format cannot hold


def are_large_integers(values: Tensor, largest: float) -> bool:
    """Whether these are whole numbers that bf16 cannot hold. Past 2^24 every float is whole, which says nothing."""
    return 2 / BF16.epsilon < largest <= 2**24 and bool(values.eq(values.round()).all())


def note_rounding(found: dict[tuple[Site, Format], Integers], site: Site, fmt: Format, values: Tensor) -> None:
    changed = float(round_to(values, fmt).ne(values).double().mean())
    if changed > found.get((site, fmt), Integers(0, 0)).changed:
        found[site, fmt] = Integers(float(values.abs().max()), changed)


@dataclass
class Casts:
    """Observes a real run: the graph has no casts, and no say in which dtype an `arange` gets."""

    found: dict[tuple[Site, Format], Integers] = field(default_factory=dict)

    def __call__(self, event: OpEvent) -> None:
        if event.name not in ("_to_copy", "arange") or event.result.dtype not in HALVES:
            return
        if event.name == "arange":
            values = event.op(*event.args, **event.kwargs | {"dtype": torch.float32})
        else:
            values = event.args[0].detach()
        # One look rules out weights and activations. Masks are negative.
        if values.layout == torch.strided and values.numel() and float(values[(-1,) * values.dim()]).is_integer():
            values = values.float()
            if values.min() >= 0 and are_large_integers(values, float(values.max())):
                note_rounding(self.found, event.site, format_of(event.result.dtype), values)
