"""Compare two results, which are tensors or nested dicts and lists of them."""

import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fplint.compare.difference import Difference
from fplint.compare.distance import measure, norm, pieces, ratio, tolerance, unequal
from fplint.compare.verdict import Assumptions, Objection, classify
from fplint.domain.comparisons import VERDICTS, Closeness, Comparison, PairResult
from fplint.domain.errors import FplintError
from fplint.domain.formats import BF16, FP16, FP32, FP64, TF32, Format
from fplint.numerics.rounding import format_of, round_to, spacing
from fplint.numerics.tensors import as_tensor, dense
from fplint.ops.containers import named_leaves

DEFAULT_TERMS = 4096
_DEFAULT_FORMATS = (TF32, FP16, BF16)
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
    ambient = _coarsest(FP32, *map(held_in, [*left.values(), *right.values()]))

    def judged(name: str) -> PairResult:
        if name not in left or name not in right:
            return PairResult(name, "different", f"it is only in {'A' if name in left else 'B'}")
        x, y = left[name], right[name]
        entry = _entry(name, x, y, terms or DEFAULT_TERMS, formats, ambient if name in untyped else FP64)
        if name not in untyped and isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype != y.dtype:
            return replace(entry, dtypes=(_dtype_name(x), _dtype_name(y)))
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


def _dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def held_in(value: Any) -> Format:
    """Return the format of a tensor's dtype. Anything that is not floating counts as exact."""
    is_inexact = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
    return format_of(value.dtype.to_real()) if is_inexact else FP64


def _coarsest(*formats: Format) -> Format:
    return min(formats, key=lambda fmt: (fmt.fraction_bits, fmt.bytes))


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


def _entry(name: str, a: Any, b: Any, terms: int, formats: Sequence[Format] | None, known: Format) -> PairResult:
    """Judge one pair of values. `known` is a format that they went through, whatever their dtypes say."""
    if not isinstance(a, Tensor) or not isinstance(b, Tensor):
        if type(a) is type(b) and a == b:
            return PairResult(name, "identical", "the values are equal")
        first, second = ("a tensor" if isinstance(x, Tensor) else f"{x!r:.60}" for x in (a, b))
        return PairResult(name, "different", f"it is {first} in A and {second} in B")
    if a.shape != b.shape:
        return PairResult(name, "different", f"the shapes differ: {tuple(a.shape)} in A and {tuple(b.shape)} in B")
    if a.is_complex() or b.is_complex():
        a, b = (torch.view_as_real(x) if x.is_complex() else torch.stack([x, x * 0], dim=-1) for x in (a, b))
    differs = unequal(a, b)
    if not differs.any():
        return PairResult(name, "identical", _sameness(a, b))
    if not a.is_floating_point() and not b.is_floating_point():
        reason = "the values are integers, which rounding cannot change"
        return PairResult(name, "different", reason, distance=measure(a, b, None, differs))
    allowed = _DEFAULT_FORMATS if formats is None else formats
    stored = _stored_in(a, allowed), _stored_in(b, allowed)
    assumed = _assumed(stored, terms, formats)
    held = _coarsest(held_in(a), held_in(b), known)
    found: Format | Objection | None = not_finite(a, b, differs, assumed.stored)
    assumes_more = formats is None and assumed.coarsest.roundoff > held.roundoff
    if not found and assumes_more:
        # First see whether the dtypes explain it, with nothing assumed.
        by_dtype = (_coarsest(held_in(a), known), _coarsest(held_in(b), known))
        plain = Assumptions(held, (held,), terms, declared=False)
        if isinstance(_classify_pieces(a, b, by_dtype, plain), Format):
            assumes_more = False
            assumed = assumed if assumed.stored.roundoff <= held.roundoff else plain
            found = assumed.stored
    found = found or _classify_pieces(a, b, stored, assumed)
    if isinstance(found, Objection):
        return PairResult(name, "different", found.reason, distance=measure(a, b, assumed.stored, found.suspects))
    distance = measure(a, b, assumed.stored)
    if assumes_more:
        found = next(fmt for fmt in (found, *assumed.candidates) if fmt.roundoff > held.roundoff)
        reason = f"{_explanation(found, a, b)}. {_condition(found, held, assumed.stored)}"
        return PairResult(name, "rounding", reason, found, distance, only_if=found.name)
    advice = tolerance(a, b, assumed.stored, distance.relative)
    return PairResult(name, "rounding", _explanation(found, a, b), found, distance, advice)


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
        if not stated and unit.roundoff > _coarsest(*map(held_in, sides)).roundoff:
            return replace(entry, only_if=unit.name)
        return replace(entry, tolerance=tolerance(*sides, unit, 0.0))

    return [excused(entry) for entry in entries]


def _peak(x: Tensor) -> float:
    return (x if x.is_complex() else x.double()).abs().amax().nan_to_num(math.inf).item()


def _sameness(a: Tensor, b: Tensor) -> str:
    if a.numel() == 0:
        return "both are empty"
    nans = int((a != a).count_nonzero())
    return (
        "every element is equal"
        + (f", though A is {a.dtype} and B is {b.dtype}" if a.dtype != b.dtype else "")
        + (f"; both are NaN in the same {nans:,} of {a.numel():,} places" if nans else "")
    )


def _stored_in(x: Tensor, allowed: Sequence[Format]) -> Format:
    """Return the format of the dtype, or a narrower one that the values were plainly rounded to."""
    if not x.is_floating_point():
        return FP64
    held = format_of(x.dtype)
    sample = x.flatten()[:: x.numel() // 4096 + 1].double()
    sample = sample[sample.isfinite() & (sample != 0)].unique()
    for fmt in sorted([*allowed, FP32], key=lambda fmt: (fmt.fraction_bits, fmt.bytes)):
        if fmt.fraction_bits < held.fraction_bits and len(sample) >= 4 and round_to(sample, fmt).equal(sample):
            # Small whole numbers fit any format too, but unlike rounded values they seldom use its last bit.
            return fmt if (sample / spacing(sample, fmt) % 2).mean() > 0.2 else held
    return held


def _assumed(stored: tuple[Format, Format], terms: int, formats: Sequence[Format] | None) -> Assumptions:
    coarser = _coarsest(*stored)
    declared = formats is not None and len({*formats} - {FP32, FP64}) == 1
    if formats is None:
        formats = () if coarser == FP16 else _DEFAULT_FORMATS  # a computation uses one 16-bit format, not both
    beyond = {fmt for fmt in (FP32, *formats) if fmt.fraction_bits < coarser.fraction_bits}
    return Assumptions(coarser, (coarser, *sorted(beyond, key=lambda fmt: (fmt.roundoff, -fmt.bytes))), terms, declared)


def not_finite(a: Tensor, b: Tensor, differs: Tensor, stored: Format) -> Objection | None:
    finite = [(x.float() if x.itemsize == 1 else x).isfinite() for x in (a, b)]
    suspects = differs & ~(finite[0] & finite[1])
    if not suspects.any():
        return None
    where = "A" if finite[1][suspects].all() else "B" if finite[0][suspects].all() else "one side"
    reason = f"{where} has NaN or infinity where the other does not, in {int(suspects.sum()):,} of {a.numel():,} places"
    others = torch.cat([x.double()[suspects & ok] for x, ok in zip((a, b), finite, strict=True)])
    if len(others) and others.abs().amin() > stored.max * (1 - 8 * stored.roundoff):
        reason += f". That is overflow: {stored.name} ends at {stored.max:.5g}"
    return Objection(reason, suspects)


def _classify_pieces(a: Tensor, b: Tensor, stored: tuple[Format, Format], assumed: Assumptions) -> Format | Objection:
    coarsest = assumed.stored
    for piece in pieces(a, b):
        found = classify(Difference.of(piece.a, piece.b, stored), assumed)
        if isinstance(found, Format):
            coarsest = max(coarsest, found, key=lambda fmt: fmt.roundoff)
        elif found.suspects is None or found.suspects.numel() == a.numel():
            return found
        else:
            suspects = torch.zeros_like(a, dtype=torch.bool)
            suspects.narrow(piece.axis, piece.start, piece.a.size(piece.axis)).copy_(found.suspects)
            return Objection(f"in the first slice that fails, {found.reason}", suspects)
    return coarsest


def _explanation(fmt: Format, a: Tensor, b: Tensor) -> str:
    for cast, source, copy, original in ((a, b, "A", "B"), (b, a, "B", "A")):
        is_narrower = cast.is_floating_point() and cast.itemsize < min(4, source.itemsize)
        if not is_narrower or a.numel() < 16:
            continue
        others = int(unequal(cast, source.to(cast.dtype)).count_nonzero())
        if others <= a.numel() / 20:  # rounding twice, as a merge in 16 bits does, moves a few
            return (
                f"{copy} is {'almost ' if others else ''}exactly {original} cast to {_dtype_name(cast)}. "
                "The cast loses changes under "
                f"{held_in(cast).roundoff / 2:.0e} of a value, which matters for master weights, optimizer state "
                "or a merged adapter"
            )
    size = f"the difference has the size of {fmt.name} rounding"
    return f"{size} and no pattern" if a.numel() >= 16 else f"{size}, though so few elements could hide a pattern"


def _condition(needed: Format, held: Format, stored: Format) -> str:
    reason = f"{held.name.upper()} alone does not explain it without heavy cancellation"
    if needed == stored:
        reason += f", and one side or both hold only values that {needed.name} can store"
    return reason


def severity(entry: PairResult) -> tuple[int, bool, float, float, bool]:
    return (
        VERDICTS.index(entry.verdict),
        entry.only_if is not None,
        entry.explained_by.roundoff if entry.explained_by else 0.0,
        entry.distance.relative if entry.distance and entry.reason != _ONLY_NOISE else 0.0,
        "NaN" in entry.reason,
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
    names = ", ".join(dict.fromkeys(fmt.name for fmt in (FP32, *(_DEFAULT_FORMATS if formats is None else formats))))
    return (
        f"arithmetic in the files' own formats or in {names}"
        + (", but not FP8 (--formats)" if formats is None else ""),
        f"sums of up to {terms or DEFAULT_TERMS:,} terms{'' if terms else ' (--terms)'}, kept in FP32 or wider",
        "no heavy cancellation, which the results alone cannot show",
    )
