"""What refuses a run although its error is within the budget. What cannot reach the output refuses nothing."""

from collections.abc import Iterator
from dataclasses import replace

from fplint.domain.formats import Format
from fplint.domain.hazards import CANCELLATION
from fplint.domain.schemes import scheme_of
from fplint.profiler.capture.graph import ancestors, info
from fplint.profiler.hazards.detectors import ObservedRun
from fplint.profiler.hazards.findings import cancelled, flipped, rounded_integers
from fplint.profiler.hazards.seen import Seen, share
from fplint.profiler.measure.reference import Reference

_CLEAR_FLIPS = 0.05  # of the choices made


def damage_on_the_way(reference: Reference, run: ObservedRun, fmt: Format) -> Iterator[Seen]:
    """Yield the damage to positions, choices and logarithms in a run, whose recipe has this format."""
    trace = reference.trace
    live = {site for site, _ in trace.live}
    for (site, rounding), integers in reference.values.integers.items():
        if scheme_of(rounding) in run.schemes.get(site, ()) and site in live:
            seen = rounded_integers(site, f"a matmul in {rounding.name}", rounding, integers)
            yield replace(seen, reason="rounds whole numbers", source=site.layer)
    for (site, op), count in run.flips.items():
        if count.clear > max(1, _CLEAR_FLIPS * count.made) and (node := trace.live.get((site, op))):
            reason = f"{share(count.changed / count.made)} of choices flip"
            yield replace(flipped(site, op, count, fmt), reason=reason, source=trace.layer_before(node))
    for (site, op), rounding in run.near_poles.items():
        if node := trace.live.get((site, op)):
            message = (
                f"`{op}` is given a difference that is a few {rounding.name} roundings from 0: "
                "a little further, it is 0 and the result is infinite"
            )
            yield Seen(
                CANCELLATION, site, 1 / rounding.roundoff, message, "nearly takes log(0)", trace.layer_before(node)
            )


def damage_in_the_loss(reference: Reference, run: ObservedRun) -> Iterator[Seen]:
    """Yield the differences in a loss that are all rounding, such as a log-ratio that should be 0.

    A gradient's error does not show them, since they only scale each sample's share a little.
    """
    trace = reference.trace
    for site, seen in reference.values.cancellations.items():
        fmt, node = run.narrow_sums.get(site), trace.live.get((site, seen.op))
        if fmt and node and seen.amplification * fmt.roundoff >= 0.5:
            forward = (each for each in trace.matmuls if not info(each).site.backward)
            if node not in ancestors(forward):
                yield replace(
                    cancelled(site, seen, fmt),
                    reason="the loss subtracts nearly equal numbers",
                    source=trace.layer_before(node),
                )
