"""Decide whether rounding explains a difference.

Size alone cannot say: a scale of 1.001 is smaller than bf16's usual error. But rounding leaves noise, spread over
all elements in proportion to their magnitude, and a bug leaves a pattern. So each check looks for one pattern, and a
difference is rounding if it has none and is no larger than a candidate format allows.
benchmarks/compare_verdicts.py measures how often that is right.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fplint.compare.difference import Difference, rms
from fplint.compare.distance import ratio
from fplint.domain.formats import BF16, FP16, FP32, FP64, TF32, Format

_TRUNCATION_BIAS = 9e-4  # cutting both operands to TF32 shrinks a product by 6.5e-4 to 7.5e-4 on average


@dataclass(frozen=True)
class Assumptions:
    """Holds what is known or assumed about how the two tensors were computed."""

    stored: Format  # the coarser of the formats that the two are held in
    candidates: tuple[Format, ...]  # `stored`, and the coarser formats that may have been used on the way
    terms: int
    declared: bool  # the user named the one lower format in use, so it may have run through a whole model

    @property
    def coarsest(self) -> Format:
        return self.candidates[-1]

    @property
    def harmless(self) -> float:
        """Return the relative difference that the stored format can cause in any pattern, as by one rounded factor."""
        return self.limit(self.stored) if self.stored in (FP32, FP64) else 1.5 * self.stored.roundoff

    def limit(self, fmt: Format, matrix: bool = False) -> float:
        """Return the most noise to expect. One matmul gives 0.6 roundoffs; a deep model or cancellation, several."""
        if fmt in (FP32, FP64):
            return fmt.roundoff * max(512, 4 * math.sqrt(self.terms))
        if fmt.bytes == 1:
            return fmt.roundoff * 1.5
        if self.declared:
            return fmt.roundoff * 32
        if fmt == BF16:
            # A dropped term is about this large, so allow more only where `_lost_term` can find one by its pattern.
            return fmt.roundoff * (3 if not matrix else 10 if fmt == self.stored else 4)
        return fmt.roundoff * 12


@dataclass(frozen=True)
class Objection:
    """Says why rounding is not the explanation."""

    reason: str
    suspects: Tensor | None = None


def classify(difference: Difference, assumed: Assumptions) -> Format | Objection:
    if not difference.excess.any():
        return assumed.stored
    objection = _objection(difference, assumed)
    if objection is None:
        return _likeliest(difference, assumed)
    fmt = assumed.coarsest
    if fmt.bytes == 2 and not _objection(difference, replace(assumed, declared=True)):
        doubt = f"But a deep model in {fmt.name} can drift this far: if that is what ran, add --formats {fmt.name}"
        return replace(objection, reason=f"{objection.reason}. {doubt}")
    return objection


def _objection(difference: Difference, assumed: Assumptions) -> Objection | None:
    checks = (_outliers, _bias, _lost_term, _low_rank, _too_large)
    return next(filter(None, (check(difference, assumed) for check in checks)), None)


def _outliers(difference: Difference, assumed: Assumptions) -> Objection | None:
    """Object if some elements are far worse than the rest."""
    if not difference.informative.any():
        return None
    levels = difference.excess[difference.informative].sort().values
    expected = 1000 * levels[(len(levels) - 1) // 2].item()
    if len(levels) >= 16:
        expected = min(expected, 25 * levels[int(0.9 * len(levels))].item())
    # Values around zero are what is left of larger ones, and carry those values' errors.
    always_allowed = assumed.harmless * (16 if assumed.declared else 3 + 4 * _spread(difference.value))
    suspects = difference.excess > expected + always_allowed
    suspects &= difference.gap.abs() > assumed.harmless * rms(difference.value)
    count = int(suspects.sum())
    if count == 0 or levels[len(levels) // 2] > assumed.limit(assumed.coarsest):
        return None
    return Objection(
        f"{count:,} element{' is' if count == 1 else 's are'} far worse than the rest, by up to "
        f"{difference.excess.amax():.2g} of the values' size. Rounding spreads its error evenly: "
        "look for wrong indexing, a boundary or a race",
        suspects,
    )


def _bias(difference: Difference, assumed: Assumptions) -> Objection | None:
    """Object if one side is scaled or shifted, by more than truncation explains."""
    scale, steadiness = _scale(difference)
    value, gap = difference.value[difference.informative], difference.gap[difference.informative]
    if (
        len(value) < 2
        or value.amin() == value.amax()
        or rms(difference.gap) <= assumed.harmless * rms(difference.value)
    ):
        return None
    shift, shift_steadiness = gap.mean().item() / rms(value), _steadiness(gap)
    if abs(shift) > assumed.harmless and shift_steadiness > max(6, 3 * steadiness) and _sure(shift_steadiness, gap):
        return Objection(f"A is B plus a constant, {shift:+.2g} of the values' size. Rounding errors would scatter")
    if abs(scale) <= assumed.harmless or steadiness < 0.7 or not _sure(steadiness, gap):
        return None
    # A term that is always positive moves every element the same way, by an amount that is as uneven as the term.
    one_way = len(gap) >= 16 and ((gap * scale * value) > 0).double().mean() > 0.99
    dropped = one_way and steadiness < 2.2 and abs(scale) / steadiness > 3 * TF32.roundoff * _spread(value)
    if not dropped and _truncation_explains(scale, steadiness, difference, assumed):
        return None
    if assumed.declared and steadiness <= 6:  # in a deep model, one rounded number can scale all the others
        return None
    if steadiness > 4:
        factor = 1 + scale if scale > 0 else 1 / (1 - scale)
        return Objection(
            f"A is B times {factor:.6g} throughout. Rounding errors would scatter: look for a wrong factor"
        )
    return Objection(
        f"A is consistently {'larger' if scale > 0 else 'smaller'} than B, by {abs(scale):.2g} of the values. "
        "Rounding errs both ways: look for a missing term or a wrong factor"
    )


def _lost_term(difference: Difference, assumed: Assumptions) -> Objection | None:
    """Object if the difference is a column times a row, as one term of a matmul is."""
    scale, steadiness = _scale(difference)
    if steadiness > 4 and _truncation_explains(scale, steadiness, difference, assumed):
        return None
    gaps, values = (_as_matrices(x / difference.local) for x in (difference.gap, difference.value))
    for gap, value in zip(gaps, values, strict=True):
        pattern, rest = _outer_product_part(gap)
        if pattern <= assumed.harmless or pattern < 2 * rest:
            continue
        # Rounding errors inherit whatever pattern the values have.
        clear = pattern > rest * (2 + 3 * ratio(*_outer_product_part(value)))
        if clear and (pattern > 30 * rest or pattern > 1.5 * assumed.coarsest.roundoff):
            return Objection(
                f"the difference is one column times one row, {pattern:.2g} of the values' size. Rounding has no such "
                "pattern: look for a dropped term of a sum, a missing bias, or a wrong row or column"
            )
    return None


def _low_rank(difference: Difference, assumed: Assumptions) -> Objection | None:
    """Object if one side is stored in 16 bits or fewer, yet the difference is smooth, as a LoRA update is."""
    if assumed.stored.bytes > 2 or difference.gap.ndim != 2 or min(difference.gap.shape) < 32:
        return None
    gap, value = ((x / difference.local)[:256, :256] for x in (difference.gap, difference.value))
    # Rounding noise has a low rank too, where most elements are exact or the rows repeat.
    if (gap == 0).double().mean() > 0.1 or _high_rank_share(gap) > 0.01 or _high_rank_share(value) < 0.1:
        return None
    return Objection(
        f"the difference is a matrix of low rank. Rounding to {assumed.stored.name} leaves independent noise in each "
        "element: look for an update, such as a LoRA adapter, that only one side has"
    )


def _too_large(difference: Difference, assumed: Assumptions) -> Objection | None:
    level, fmt = rms(difference.excess), assumed.coarsest
    limit = assumed.limit(fmt, matrix=next(_as_matrices(difference.gap), None) is not None)
    if difference.gap.numel() >= 64 and not assumed.declared:
        # An offset that all the values share does not amplify errors.
        limit *= min(1.0, 0.4 + _spread(difference.value))
    if level <= limit * (1 + 1 / math.sqrt(difference.gap.numel())):
        return None
    size = f"{level:.1e} of" if level < 1 else "at least as large as"
    reason = (
        f"the difference is {size} the values around it, which is too large for rounding. "
        f"Even in {fmt.name}, that stays under {limit:.1e}"
    )
    if level < 10 * limit:
        reason += " unless cancellation or many layers amplify it"
    if ratio(rms(difference.gap), rms(difference.value)) <= limit:
        reason += ". The relative L2 distance is lower only because the largest values dominate it"
    return Objection(reason)


def _likeliest(difference: Difference, assumed: Assumptions) -> Format:
    level = rms(difference.excess)
    if assumed.stored.bytes <= 2 and level <= assumed.limit(assumed.stored, matrix=True):
        return assumed.stored
    if level <= assumed.stored.roundoff * (4 + math.sqrt(assumed.terms) / 2):
        return assumed.stored
    # In a sum of positive terms, the operands' errors are in proportion to the results' spread, not to their size.
    spread = _spread(difference.value)
    fitting = (
        fmt
        for noise in sorted((level, ratio(level, spread)), reverse=spread < 0.1)
        for fmt in assumed.candidates
        if fmt.roundoff / 4 <= noise <= 2 * fmt.roundoff
    )
    amplified = [fmt for fmt in assumed.candidates if fmt.roundoff / 10 <= level]
    likeliest = next(fitting, amplified[-1] if amplified else assumed.stored)
    return TF32 if likeliest == FP16 and TF32 in assumed.candidates else likeliest


def _scale(difference: Difference) -> tuple[float, float]:
    """Return the mean relative difference, and how many times its scatter that is."""
    relative = difference.gap[difference.informative] / difference.value[difference.informative]
    return (relative.mean().item(), _steadiness(relative)) if len(relative) > 1 else (0.0, 0.0)


def _spread(value: Tensor) -> float:
    """Return the standard deviation over the root mean square: 1 for values around zero, near 0 far from it."""
    return ratio(rms(value - value.mean()), rms(value))


def _steadiness(x: Tensor) -> float:
    """Return the size of the mean in standard deviations."""
    return ratio(abs(x.mean().item()), x.std().item())


def _sure(steadiness: float, sample: Tensor) -> bool:
    """Return whether noise would be this steady less than about once in 10,000 times, by the tail of Student's t."""
    return (len(sample) - 1) / 2 * math.log1p(steadiness**2) > math.log(1e4)


def _truncation_explains(scale: float, steadiness: float, difference: Difference, assumed: Assumptions) -> bool:
    """Return whether truncation fits: it shrinks each result, with scatter that only a sum of like signs evens out."""
    if assumed.coarsest in (FP32, FP64):
        return False
    fp8 = assumed.coarsest.roundoff if assumed.coarsest.bytes == 1 else 0.0
    if difference.one_signed and 6 < steadiness <= 6 * math.sqrt(assumed.terms):
        return abs(scale) <= max(_TRUNCATION_BIAS, assumed.terms * FP32.roundoff, fp8)
    layers = 1 + 3 * _spread(difference.value)  # a long sum of like signs is one matmul; anything else may be several
    return steadiness <= 6 and abs(scale) <= max(layers * _TRUNCATION_BIAS, fp8)


def _as_matrices(x: Tensor) -> Iterator[Tensor]:
    """Yield `x` as the batches of matrices that a linear layer, a convolution or a batched matmul would have made."""
    layouts = [x.reshape(1, -1, x.shape[-1])]
    if x.ndim > 2:
        layouts += [x.transpose(0, 1).reshape(1, x.shape[1], -1), x.flatten(0, -3)]
    return (batch for batch in layouts if min(batch.shape[1:]) >= 4 and batch[0].numel() >= 64)


def _high_rank_share(matrix: Tensor) -> float:
    """Return the share of the norm that lies outside the largest half of the singular values."""
    singular = torch.linalg.svdvals(matrix)
    return ratio(float(singular[len(singular) // 2 :].norm()), float(singular.norm()))


def _outer_product_part(batch: Tensor) -> tuple[float, float]:
    """Return the root mean squares of the matrices' best fits by one column times one row, and of what is left."""
    generator = torch.Generator().manual_seed(0)
    row = torch.randn(len(batch), 1, batch.shape[2], dtype=batch.dtype, generator=generator)
    for _ in range(4):  # power iteration, which is quick exactly when there is such a pattern
        column = torch.nn.functional.normalize(batch @ row.mT, dim=1, eps=1e-200)
        row = column.mT @ batch
    fit = column * row
    return rms(fit), rms(batch - fit)
