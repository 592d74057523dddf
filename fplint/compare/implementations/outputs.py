"""Pair the outputs of two implementations, whatever containers they come in."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fplint.domain.errors import FplintError
from fplint.domain.wording import some
from fplint.numerics.tensors import dense
from fplint.ops.containers import named_leaves

_MOST_LISTED = 4


def outputs_of(returned: Any, label: str, like: Mapping[str, Tensor] | None) -> tuple[dict[str, Tensor], list[str]]:
    """Return a side's outputs as tensors, and the names of those that are not numbers.

    `like` holds A's outputs, whose names and order B's then get.
    """
    leaves = {name or "output": value for name, value in named_leaves(returned) if value is not None}
    values = {name: value if isinstance(value, Tensor) else dense(value) for name, value in leaves.items()}
    found = {name: value for name, value in values.items() if isinstance(value, Tensor)}
    if not found:
        raise FplintError(f"{label} returns {'None' if returned is None else type(returned).__name__}, with no tensor")
    others = [f"{label}'s {name} ({type(value).__name__})" for name, value in values.items() if name not in found]
    return found if like is None else _paired(like, found), others


def padding_of(inputs: Any) -> Tensor | None:
    """Return where an input called `attention_mask` marks padding, at which implementations may return anything."""
    named = {name: x for name, x in named_leaves(inputs) if isinstance(x, Tensor)}
    masks = [x for name, x in named.items() if name.endswith("attention_mask") and x.dim() == 2]
    # A decoder's outputs follow another sequence, and a mask of other numbers is one that is added.
    if len(masks) != 1 or any("decoder" in name or "labels" in name for name in named):
        return None
    padding = masks[0] == 0
    return padding if padding.any() and (masks[0] == 1).equal(~padding) and not padding.all() else None


def without_padding(tensor: Tensor, padding: Tensor | None) -> Tensor:
    if padding is None or tensor.dim() != 3 or tensor.shape[:2] != padding.shape:
        return tensor
    return tensor.masked_fill(padding[..., None].to(tensor.device), 0)


def _paired(a: Mapping[str, Tensor], b: dict[str, Tensor]) -> dict[str, Tensor]:
    by_position = len(a) == 1 or any(all(name.startswith("[") for name in side) for side in (a, b))
    if a.keys() == b.keys():
        paired = {name: b[name] for name in a}
    elif by_position and len(a) == len(b):
        paired = dict(zip(a, b.values(), strict=True))
    else:
        raise _mismatch("structure", a, b)
    if any(a[name].shape != paired[name].shape for name in a):
        raise _mismatch("shape", a, b)
    return paired


def _mismatch(what: str, a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> FplintError:
    def described(side: Mapping[str, Tensor]) -> str:
        return some((f"{name} of shape {tuple(value.shape)}" for name, value in side.items()), _MOST_LISTED)

    return FplintError(
        f"the outputs differ in {what}.\n  A returns {described(a)}\n  B returns {described(b)}\n"
        "Wrap a side in a function that returns the same tensors as the other."
    )
