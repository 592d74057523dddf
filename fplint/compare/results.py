"""Compare two results, which are tensors or nested dicts and lists of them."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fplint.compare.distance import pieces, ratio, tolerance, unequal
from fplint.compare.pair import DEFAULT_FORMATS, coarsest_of, dtype_name, held_in, judge_pair
from fplint.domain.comparisons import VERDICTS, Closeness, Comparison, PairResult
from fplint.domain.errors import FplintError
from fplint.domain.formats import FP32, FP64, Format
from fplint.numerics.magnitudes import norm
from fplint.numerics.tensors import as_tensor, dense
from fplint.ops.containers import named_leaves

DEFAULT_TERMS = 4096
_ZERO = 128 * FP32.roundoff  # of the other tensors' size: what FP32 leaves of a sum that should vanish
_ONLY_NOISE = "beside the other tensors, both are zero but for rounding noise"


def compare(
    a: Any, b: Any, reference: Any = None, terms: int | None = None, formats: Sequence[Format] | None = None
) -> Comparison:
    """Judge `a` against `b`. `formats` are those below FP32 that may have run; `terms` is the longest sum's length."""
    left, right = _named(a, "A"), _named(b, "B")
    right = _renamed_like(left, right, "B")
    untyped = _python_numbers(a) | _python_numbers(b)
    # A Python float, such as loss.item(), does not say what it was computed in. The tensors beside it do.
    ambient = coarsest_of(FP32, *map(held_in, [*left.values(), *right.values()]))

    def judged(name: str) -> PairResult:
        if name not in left or name not in right:
            return PairResult(name, "different", f"it is only in {'A' if name in left else 'B'}")
        x, y = left[name], right[name]
        entry = judge_pair(name, x, y, terms or DEFAULT_TERMS, formats, ambient if name in untyped else FP64)
        if name not in untyped and isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype != y.dtype:
            return replace(entry, dtypes=(dtype_name(x), dtype_name(y)))
        return entry

    entries = _excusing_zeros([judged(name) for name in left | right], left, right, stated=formats is not None)
    different = {entry.name: entry for entry in entries if entry.verdict == "different"}
    first = next((different[name] for name in (*_as_computed(left), *right) if name in different), None)
    entries.sort(key=severity, reverse=True)
    closeness = None
    if reference is not None:
        closeness = closeness_of(left, right, _renamed_like(left, _named(reference, "the reference"), "the reference"))
    measured = any(entry.distance for entry in entries)
    return Comparison(tuple(entries), _assumptions(terms, formats) if measured else (), closeness, first)


def _as_computed(named: Mapping[str, Any]) -> list[str]:
    """Return the names in the order of saving. Safetensors sorts them as text, which puts layer 10 before layer 2."""
    names = list(named)
    if names != sorted(names):
        return names
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(12), name))


def named_values(result: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a result holds, by name. Anything numeric, a list of floats too, comes as a plain CPU tensor."""
    for name, value in named_leaves(result, is_leaf=_is_vector):
        yield name, dense(as_tensor(value) if _is_vector(value) else value)


def _is_vector(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is float for item in value)


def _python_numbers(result: Any) -> set[str]:
    """Return the names of the entries that have no dtype of their own."""
    leaves = named_leaves(result, is_leaf=_is_vector)
    return {name for name, value in leaves if type(value) in (int, float) or _is_vector(value)}


def _named(result: Any, side: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in named_values(result):
        if name in found:
            raise FplintError(f"{side} has two entries that would both be called {name!r}: rename one")
        found[name] = value
    if not any(isinstance(value, Tensor) for value in found.values()):
        raise FplintError(f"{side} holds no tensor")
    return found


def _renamed_like(model: Mapping[str, Any], other: dict[str, Any], side: str) -> dict[str, Any]:
    """Return `other` under names that match `model`. Two lone tensors belong together whatever they are called."""
    if len(model) == len(other) == 1:
        return dict(zip(model, other.values(), strict=True))
    if not model.keys() & other.keys():
        ours, theirs = (
            ", ".join(repr(name) if name else "one unnamed tensor" for name in [*x][:3]) for x in (model, other)
        )
        raise FplintError(f"A and {side} have no key in common: A starts with {ours}, and {side} with {theirs}")
    return other


def _excusing_zeros(
    entries: list[PairResult], a: Mapping[str, Any], b: Mapping[str, Any], *, stated: bool
) -> list[PairResult]:
    """Count as rounding a tensor that is only noise, since its exact value is zero, like a key bias's gradient."""
    rounded = [entry.name for entry in entries if entry.verdict == "rounding"]
    if len(rounded) < 3 or all(entry.verdict != "different" for entry in entries):
        return entries
    typical = statistics.median(_peak(a[name]) for name in rounded)

    def excused(entry: PairResult) -> PairResult:
        if entry.verdict != "different" or not entry.distance or not (unit := entry.distance.unit):
            return entry
        sides = a[entry.name], b[entry.name]
        less, more = sorted(map(_peak, sides))
        noise = all(x.is_floating_point() and x.double().amin() < 0 < x.double().amax() for x in sides)
        if not (noise and less < _ZERO * typical and more < max(_ZERO, 16 * unit.roundoff) * typical):
            return entry
        entry = replace(entry, verdict="rounding", reason=_ONLY_NOISE, explained_by=unit)
        if not stated and unit.roundoff > coarsest_of(*map(held_in, sides)).roundoff:
            return replace(entry, only_if=unit.name)
        return replace(entry, tolerance=tolerance(*sides, unit, 0.0))

    return [excused(entry) for entry in entries]


def _peak(x: Tensor) -> float:
    return (x if x.is_complex() else x.double()).abs().amax().nan_to_num(math.inf).item()


def severity(entry: PairResult) -> tuple[int, bool, float, float, bool]:
    """Return a key that sorts entries from the best to the worst."""
    return (
        VERDICTS.index(entry.verdict),
        entry.only_if is not None,
        entry.explained_by.roundoff if entry.explained_by else 0.0,
        entry.distance.relative if entry.distance and entry.reason != _ONLY_NOISE else 0.0,
        entry.has_nan,
    )


def closeness_of(a: Mapping[str, Any], b: Mapping[str, Any], reference: Mapping[str, Any]) -> Closeness:
    """Return each side's error as the profiler counts it: each tensor over its own norm, as a root sum of squares."""
    errors = []
    for name, truth in reference.items():
        sides = a.get(name), b.get(name)
        if not (isinstance(truth, Tensor) and truth.numel() and all(isinstance(x, Tensor) for x in sides)):
            continue
        if a[name].shape == b[name].shape == truth.shape:
            errors.append([relative_error(x[name], truth) for x in (a, b)])
        elif a[name].shape == b[name].shape:
            shapes = f"{tuple(truth.shape)}, and A and B have {tuple(a[name].shape)}"
            raise FplintError(f"the reference{f' for {name!r}' if name else ''} has shape {shapes}")
    if not errors:
        raise FplintError("the reference has no tensor with the name and shape of one in both A and B")
    return Closeness(*(math.hypot(*side) for side in zip(*errors, strict=True)))


def relative_error(x: Tensor, truth: Tensor) -> float:
    if x.is_complex() or truth.is_complex():
        x, truth = (torch.view_as_real(side.to(torch.complex128)) for side in (x, truth))
    if (unequal(x, truth) & ~(x.double() - truth.double()).isfinite()).any():
        return math.inf
    sizes = [(norm(piece.a - piece.b), norm(piece.b)) for piece in pieces(x, truth)]
    apart, size = (math.hypot(*column) for column in zip(*sizes, strict=True))
    return ratio(apart, size or 1.0)


def _assumptions(terms: int | None, formats: Sequence[Format] | None) -> tuple[str, ...]:
    names = ", ".join(dict.fromkeys(fmt.name for fmt in (FP32, *(DEFAULT_FORMATS if formats is None else formats))))
    return (
        f"arithmetic in the files' own formats or in {names}"
        + (", but not FP8 (--formats)" if formats is None else ""),
        f"sums of up to {terms or DEFAULT_TERMS:,} terms{'' if terms else ' (--terms)'}, kept in FP32 or wider",
        "no heavy cancellation, which the results alone cannot show",
    )
