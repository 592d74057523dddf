"""Identify an FP64 tensor by a few numbers that ignore its layout, so that two sides' values can be matched."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fplint.compare.implementations.patterns import as_fp64, unmasked
from fplint.ops.table import MASK_VALUE

EXACT_TOLERANCE = 1e-12
Floats = NDArray[np.float64]


class Fingerprints:
    """Holds the L2 norm and the sum of the positive elements of each tensor, and of each of its rows.

    Rows match where one side computes them one call at a time. All are kept in a few arrays, since thousands of small
    tensors would pin the freed activations between them in memory.
    """

    def __init__(self) -> None:
        self.totals, self._sums, self._rows, self._lengths = array("d"), array("d"), array("d"), array("q")

    def add(self, tensor: Tensor) -> int:
        """Return the number of the new fingerprint."""
        x = as_fp64(tensor).flatten(-2) if tensor.is_complex() and tensor.dim() else as_fp64(tensor)
        if not x.dim() or x.shape[-1] < 4:
            x = x.reshape(-1, 1) if x.dim() and x.shape[-1] == 1 else x.reshape(1, -1)
        norms = torch.linalg.vector_norm(x, dim=-1).cpu().numpy().ravel()
        if not norms.max() < -MASK_VALUE / 2:
            x = unmasked(x)
            norms = torch.linalg.vector_norm(x, dim=-1).cpu().numpy().ravel()
        sums = x.relu().sum(-1).cpu().numpy().ravel()
        with np.errstate(over="ignore"):
            self.totals.append(np.sqrt(norms @ norms) + sums.sum() / 64)
        self._sums.append(sums.sum())
        self._rows.frombytes((norms + sums / 8).tobytes())
        self._lengths.append(len(norms))
        return len(self.totals) - 1

    def matches(self, other: "Fingerprints", tolerance: float) -> list[int]:
        """Return for each fingerprint the number of an equal one in `other`, or else -1.

        If `other` has all its rows but in several tensors, the last of those counts.
        """
        if not self.totals or not other.totals:
            return [-1] * len(self.totals)
        totals = np.array(self.totals)
        found, gaps = _nearest(totals, np.array(other.totals))
        found[np.maximum(gaps, _gaps(np.array(self._sums), np.array(other._sums)[found]) / 8) > tolerance] = -1
        if tolerance <= EXACT_TOLERANCE:  # or some row would match by chance
            rows, row_gaps = _nearest(np.array(self._rows), np.array(other._rows))
            starts = np.cumsum(self._lengths) - self._lengths
            owners = np.repeat(np.arange(len(other.totals)), other._lengths)
            has_rows = (found < 0) & (np.maximum.reduceat(row_gaps, starts) <= tolerance)
            found = np.where(has_rows, np.maximum.reduceat(owners[rows], starts), found)
        else:  # one huge row, such as a language model's first token, can hide a change in all the others
            ours, theirs = self._each_ones_rows(), other._each_ones_rows()
            for index in np.flatnonzero(found >= 0):
                a, b = np.sort(ours[index]), np.sort(theirs[found[index]])
                if len(a) == len(b) and np.median(_gaps(a, b)) > 8 * tolerance:
                    found[index] = -1
        return [*map(int, np.where(totals > 0, found, -1))]

    def _each_ones_rows(self) -> list[Floats]:
        return np.split(np.array(self._rows), np.cumsum(self._lengths)[:-1])

    def include(self, tensor: Tensor) -> bool:
        """Whether one of these is the tensor's fingerprint."""
        own = Fingerprints()
        own.add(tensor)
        return own.matches(self, EXACT_TOLERANCE) != [-1]

    def drift(self, later: "Fingerprints") -> float:
        """Return how far the fingerprints of one side usually move between two runs."""
        before, after = np.array(self.totals), np.array(later.totals)
        gaps = _gaps(before, after) if len(before) == len(after) else _nearest(after, before)[1]
        moved = gaps[(gaps > EXACT_TOLERANCE) & np.isfinite(gaps)]
        return float(np.quantile(moved, 0.9)) if len(moved) else 0.0


def _gaps(keys: Floats, others: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(others - keys) / keys, nan=0.0, posinf=np.inf)


def _nearest(keys: Floats, known: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Return the place in `known` of the number nearest each key, and their relative distance."""
    order = known.argsort(kind="stable")
    above = np.searchsorted(known[order], keys)
    low, high = order[(above - 1).clip(min=0)], order[above.clip(max=len(known) - 1)]
    places = np.where(_gaps(keys, known[low]) < _gaps(keys, known[high]), low, high)
    return places, _gaps(keys, known[places])
