"""From what was seen in the reference and in each recipe's runs to hazards, one for each code and place."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fplint.domain import hazards as kinds
from fplint.domain.formats import FP16, FP32, Format
from fplint.domain.hazards import REQUIRED_HEADROOM, Hazard
from fplint.domain.recipes import Recipe
from fplint.domain.schemes import (
    IN_FP16,
)
from fplint.ops.sites import Site
from fplint.profiler.hazards.choices import FlipCount
from fplint.profiler.hazards.detectors import ObservedRun
from fplint.profiler.hazards.integers import Integers
from fplint.profiler.hazards.ranges import STORED, Extreme
from fplint.profiler.hazards.seen import Seen, number, share
from fplint.profiler.hazards.values import Cancellation, ReferenceValues

_ROUNDINGS = 8  # an error of this many roundoffs is ordinary
_FRIENDLY = {
    STORED: "a weight or buffer",
    "_to_copy": "a cast",
    "addmm": "a matmul",
    "mm": "a matmul",
    "bmm": "a matmul",
    "matmul": "a matmul",
}


def find_hazards(
    references: Sequence[ReferenceValues], runs: Mapping[str, tuple[Recipe, Sequence[ObservedRun]]], budget: float
) -> tuple[Hazard, ...]:
    """Return the hazards. `runs` has the run on each batch of each recipe that is refused, under the name to show."""
    merged: dict[tuple[str, Site], Seen] = {}
    for name, (recipe, trials) in runs.items():
        for values, trial in zip(references, trials, strict=True):
            for seen in _in_one_run(recipe, values, trial, budget):
                key = (seen.kind.code, seen.site)
                known = merged.get(key, seen)
                # A recipe's number is not another's, so the first recipe's stands: the mildest that shows the hazard.
                worst = seen if known.recipes in ((), (name,)) and seen.value > known.value else known
                merged[key] = replace(worst, recipes=tuple(dict.fromkeys((*known.recipes, name))))
    return tuple(
        Hazard(code, site.layer, seen.message, site.file, site.line, seen.recipes, seen.value)
        for (code, site), seen in sorted(merged.items(), key=lambda item: item[0][0])
        if not (seen.kind is kinds.LOW_HEADROOM and (kinds.OVERFLOW.code, site) in merged)
    )


def _in_one_run(recipe: Recipe, values: ReferenceValues, trial: ObservedRun, budget: float) -> Iterator[Seen]:
    # The reference knows every matmul's true range, where a real run is all NaN after its first overflow.
    high = {
        site: seen
        for site, seen in values.ranges.items()
        if IN_FP16 in trial.schemes.get(site, ()) and not site.backward and seen.peak > FP16.max / REQUIRED_HEADROOM
    }
    for site, seen in high.items():
        yield _too_high(site, f"a matmul's {'result' if seen.result >= seen.operands else 'operand'}", seen.peak)
    for extreme in trial.ranges.extremes:
        if not (extreme.site in high and high[extreme.site].peak >= extreme.value / 1.1):
            found = _too_high(extreme.site, _named(extreme.op), extreme.value)
            hidden = extreme is trial.ranges.overflow and trial.error < math.inf
            aside = f"; later ops hide the infinity, and that run errs by {trial.error:.2g}" if hidden else ""
            yield replace(found, message=found.message + aside)
    named = [*(each.peak for each in high.values()), *(each.value for each in trial.ranges.extremes)]
    if (top := trial.ranges.highest) and top.value > 1.1 * max(named, default=0.0):  # values grew after they got high
        yield _too_high(top.site, _named(top.op), top.value)
    if trial.failure and trial.failure_site and "overflow" in trial.failure:
        yield Seen(
            kinds.OVERFLOW, trial.failure_site, 0.0, f"a constant does not fit, and torch raises: {trial.failure}"
        )
    yield from trial.damage
    yield from near_ties(trial, recipe.format)
    # The rest are often harmless, so they count only in a run that has gone wrong by more than rounding explains.
    if trial.failure or trial.ranges.overflow or trial.error <= max(budget, _ROUNDINGS * recipe.format.roundoff):
        return
    for (site, fmt), integers in trial.casts.items():
        if (site, fmt) not in values.integers:
            yield rounded_integers(site, f"a cast to {fmt.name}", fmt, integers)
    yield from map(_underflow, trial.ranges.underflows.values())
    first = trial.ranges.first_infinity or trial.ranges.first_nan
    if first and trial.error == math.inf and not trial.ranges.underflows:
        where = f"{_named(first.op)} gives the first {first.value} in {recipe.format.name}"
        message = f"{where}: an operand may have rounded to 0, or out of the op's domain"
        yield Seen(kinds.OVERFLOW, first.site, 0.0, message)
    yield from _cancellations(recipe, values, budget)


def near_ties(trial: ObservedRun, fmt: Format) -> Iterator[Seen]:
    """Yield the choices that flip in a run, however close they were."""
    for (site, op), count in trial.flips.items():
        # A long sort always has near ties that FP32 cannot order either. Those are in the tail, and harmless.
        if count.changed and (op != "sort" or count.changed > 0.01 * count.made):
            yield flipped(site, op, count, fmt)


def flipped(site: Site, op: str, count: FlipCount, fmt: Format) -> Seen:
    message = f"`{op}` picks other elements than in FP64 in {count.changed:,} of {count.made:,} cases in {fmt.name}"
    return Seen(kinds.FLIPPED_CHOICE, site, count.changed / count.made, message)


def rounded_integers(site: Site, what: str, fmt: Format, integers: Integers) -> Seen:
    message = (
        f"{what} rounds {share(integers.changed)} of the whole numbers that it is given: they reach "
        f"{integers.largest:,.0f}, and {fmt.name} holds them only up to {2 / fmt.epsilon:,.0f}"
    )
    return Seen(kinds.ROUNDED_INTEGERS, site, integers.largest, message)


def _too_high(site: Site, what: str, value: float) -> Seen:
    if value > FP16.max:
        return Seen(kinds.OVERFLOW, site, value, f"{what} reaches {number(value)} and overflows fp16's 65,504")
    message = f"{what} reaches {number(value)}, and {FP16.max / value:.1f} times that would overflow fp16's 65,504"
    return Seen(kinds.LOW_HEADROOM, site, value, message)


def _underflow(extreme: Extreme) -> Seen:
    message = (
        f"{_named(extreme.op)} gives values of at most {extreme.value:.1e}, and loses {share(extreme.lost)} of them "
        f"to underflow in fp16, whose normal range ends at {FP16.min_normal:.1e}"
    )
    return Seen(kinds.UNDERFLOW, extreme.site, extreme.value, message)


def _cancellations(recipe: Recipe, values: ReferenceValues, budget: float) -> Iterator[Seen]:
    for site, seen in values.cancellations.items():
        fmt = recipe.format if seen.computed or recipe.kind == "cast" else FP32
        if seen.amplification * fmt.roundoff > budget:
            yield cancelled(site, seen, fmt)


def cancelled(site: Site, seen: Cancellation, fmt: Format) -> Seen:
    message = (
        f"{_named(seen.op)} gives a result {number(seen.amplification)} times smaller than its terms, "
        f"which magnifies {fmt.name}'s rounding as much"
    )
    return Seen(kinds.CANCELLATION, site, seen.amplification, message)


def _named(op: str) -> str:
    return _FRIENDLY.get(op, f"`{op.strip('_')}`")
