"""Sum a tensor's bits exactly, to find a weight's values in another order or inside another weight."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CHUNK = 1 << 20
_SHORTEST_ROW = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)


def chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    """Split the tensor along its first axis, so that a converted copy of one part takes little memory."""
    x = torch.atleast_1d(tensor.detach())
    return (*x.split(max(1, _CHUNK * len(x) // x.numel())),)


def _bits(tensor: Tensor, dtype: torch.dtype) -> NDArray[Any]:
    return tensor.to("cpu", dtype).contiguous().view(torch.int16 if dtype.itemsize == 2 else torch.int32).numpy()


def checksum(tensor: Tensor, dtype: torch.dtype) -> int:
    """Return a number that does not depend on the order of the values, and adds up when tensors are joined.

    Zeros count for nothing, since they may be padding, or stand for a bias that a layer lacks.
    """
    bits = (_bits(chunk, dtype) for chunk in chunks(tensor))
    return sum(int(each.sum(dtype=np.int64)) + (int(np.count_nonzero(each)) << 80) for each in bits)


def contents(tensor: Tensor, dtype: torch.dtype) -> bytes | None:
    """Return a small tensor's sorted values, since the checksums of small tensors often agree by chance."""
    return np.sort(tensor.detach().to(dtype).double().cpu().numpy(), None).tobytes() if tensor.numel() <= 8192 else None


def fusions(
    wholes: Mapping[str, int], parts: Mapping[str, int], shapes: Mapping[str, torch.Size]
) -> Iterator[tuple[str, list[str]]]:
    """Yield each of `wholes` with the `parts` whose checksums add up to its own, as q, k and v do to a fused weight.

    The parts must be used one after another, among the tensors of their rank or of their shape.
    """
    runs: dict[Any, list[str]] = defaultdict(list)
    for key in parts:
        for kind in (len(shapes[key]), shapes[key]):
            runs[kind].append(key)
    for keys in runs.values():
        ends = {total: end for end, total in enumerate(accumulate((parts[key] for key in keys), initial=0))}
        for whole, wanted in wholes.items():
            yield from (
                (whole, keys[start : ends[total + wanted]]) for total, start in ends.items() if total + wanted in ends
            )


def row_hashes(tensor: Tensor, dtype: torch.dtype) -> list[set[int]]:
    """Return the hashes of a tensor's rows, and those of its columns. Zeros, which may be padding, have none."""
    x = torch.atleast_2d(tensor.detach())
    found = []
    for view in (x, x.mT):
        hashes = set[int]()
        if view.shape[-1] >= _SHORTEST_ROW:
            for chunk in chunks(view):
                mixed = _bits(chunk, dtype).astype(np.uint64) * _ODD
                hashes.update(((mixed ^ (mixed >> np.uint64(29))) * _ODD).sum(-1).ravel().tolist())
        found.append(hashes - {0})
    return found
