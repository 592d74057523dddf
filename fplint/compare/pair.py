"""Judge one pair of values: find the formats that they went through, and ask `verdict` if those explain the gap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fplint.compare.difference import Difference
from fplint.compare.distance import has_floats, measure, pieces, tolerance, unequal
from fplint.compare.verdict import Assumptions, Objection, classify
from fplint.domain.comparisons import PairResult
from fplint.domain.formats import BF16, FP16, FP32, FP64, TF32, Format
from fplint.numerics.rounding import format_of, round_to, spacing

DEFAULT_FORMATS = (TF32, FP16, BF16)


def judge_pair(name: str, a: Any, b: Any, terms: int, formats: Sequence[Format] | None, known: Format) -> PairResult:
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
        return _identical(name, a, b)
    if not a.is_floating_point() and not b.is_floating_point():
        reason = "the values are integers, which rounding cannot change"
        return PairResult(name, "different", reason, distance=measure(a, b, None, differs))
    allowed = DEFAULT_FORMATS if formats is None else formats
    stored = _stored_in(a, allowed), _stored_in(b, allowed)
    assumed = _assumed(stored, terms, formats)
    held = coarsest_of(held_in(a), held_in(b), known)
    if objection := not_finite(a, b, differs, assumed.stored):
        distance = measure(a, b, assumed.stored, objection.suspects)
        return PairResult(name, "different", objection.reason, distance=distance, has_nan=True)
    found: Format | Objection | None = None
    assumes_more = formats is None and assumed.coarsest.roundoff > held.roundoff
    if assumes_more:
        # First see whether the dtypes explain it, with nothing assumed.
        by_dtype = (coarsest_of(held_in(a), known), coarsest_of(held_in(b), known))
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


def held_in(value: Any) -> Format:
    """Return the format of a tensor's dtype. Anything that is not floating counts as exact."""
    return format_of(value.dtype.to_real()) if isinstance(value, Tensor) and has_floats(value) else FP64


def coarsest_of(*formats: Format) -> Format:
    return min(formats, key=lambda fmt: (fmt.fraction_bits, fmt.bytes))


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _identical(name: str, a: Tensor, b: Tensor) -> PairResult:
    if a.numel() == 0:
        return PairResult(name, "identical", "both are empty")
    reason = "every element is equal"
    if a.dtype != b.dtype:
        reason += f", though A is {a.dtype} and B is {b.dtype}"
    if nans := int((a != a).count_nonzero()):
        reason += f"; both are NaN in the same {nans:,} of {a.numel():,} places"
    return PairResult(name, "identical", reason, has_nan=nans > 0)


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
    coarser = coarsest_of(*stored)
    declared = formats is not None and len({*formats} - {FP32, FP64}) == 1
    if formats is None:
        formats = () if coarser == FP16 else DEFAULT_FORMATS  # a computation uses one 16-bit format, not both
    beyond = {fmt for fmt in (FP32, *formats) if fmt.fraction_bits < coarser.fraction_bits}
    return Assumptions(coarser, (coarser, *sorted(beyond, key=lambda fmt: (fmt.roundoff, -fmt.bytes))), terms, declared)


def not_finite(a: Tensor, b: Tensor, differs: Tensor, stored: Format) -> Objection | None:
    """Object if the two differ in a place where either is NaN or infinite."""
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
                f"{copy} is {'almost ' if others else ''}exactly {original} cast to {dtype_name(cast)}. "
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
