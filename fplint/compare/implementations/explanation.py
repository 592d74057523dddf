"""Turn the start of a divergence into source lines, a pattern and clues."""

import linecache
import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from torch import Tensor

from fplint.compare.distance import norm, ratio
from fplint.compare.implementations.divergence import MOST_LINES, Parting, Suspects
from fplint.compare.implementations.graph import Line, Value
from fplint.compare.implementations.patterns import distance, is_reordered, laid_out_like, pattern, unmasked
from fplint.compare.implementations.proof import Proof
from fplint.compare.implementations.sides import layer_name
from fplint.compare.implementations.weights import is_weight
from fplint.domain.comparisons import Divergence, Place, SourceLine

_CANDIDATES = 16
_NEAR, _UNRELATED = 0.05, 0.9


def explain(proof: Proof) -> Divergence | None:
    partings = proof.partings
    if not any(parting.divergent for parting in partings):
        return None
    candidates = [parting.computed[:_CANDIDATES] for parting in partings]
    operands = [parting.operands(parting.divergent[: 4 * _CANDIDATES])[:_CANDIDATES] for parting in partings]
    tensors = [
        proof.again(side).capture(wanted) if (wanted := {*candidates[side], *operands[side]}) else {} for side in (0, 1)
    ]
    pair = _counterparts(
        partings, *({i: tensors[side][i] for i in candidates[side] if i in tensors[side]} for side in (0, 1))
    )
    ends = pair or (None, None)
    if pair:
        a = tensors[0][pair[0]]
        found = pattern(a, laid_out_like(a, tensors[1][pair[1]]))
    else:
        found = "no value of one side resembles one of the other"
    regions = [parting.region(end) for parting, end in zip(partings, ends, strict=True)]
    has_own_constants = proof.follower.has_own_constants
    numbers = _differing_numbers(partings, regions)
    uses = (f"{label} uses {number:.10g} in {value.op}" for label, (number, value) in zip("AB", numbers, strict=False))
    clues = [*filter(None, [", where ".join(uses)]), *_weights(proof, regions)]
    arguments = bool(clues) and not has_own_constants
    used = [
        {index: known[index] for index in parting.operands(region) if index in known}
        for parting, region, known in zip(partings, regions, tensors, strict=True)
    ]
    suspects = [
        _suspects(ours, [*theirs.values()], arguments, has_own_constants) for ours, theirs in (used, used[::-1])
    ]
    if all(each.reordered for each in suspects):
        clues.append("an operand has the same values on both sides, in another order")
    places: list[Place] = []
    for parting, region, own, trace in zip(partings, regions, suspects, proof.traces, strict=True):
        lines = parting.lines(region, own)
        key = next((parting.values[i].stored for i in parting.feeding(region) if i in trace.unshared), None)
        if has_own_constants and key and (made := trace.side.line_that_sets(key)):
            lines = [*lines[: MOST_LINES - 1], made]
        if numbers:
            value = numbers[len(places)][1]
            places.append(place(value, [*dict.fromkeys([*value.lines[:1], *lines])][:MOST_LINES]))
        else:
            places.append(place(parting.values[region[0]], lines) if region else Place(""))
    return Divergence(places[0], places[1], found, tuple(clues), _agreed(partings))


def place(value: Value, lines: Iterable[Line]) -> Place:
    shown = tuple(SourceLine(file, line, linecache.getline(file, line).strip()[:200]) for file, line in lines)
    return Place(layer_name(value.site.layer), value.op, shown, value.site.backward)


def _agreed(partings: list[Parting]) -> tuple[Place, Place] | None:
    a, b = partings
    ours = b.last_agreed()
    theirs = None if ours is None else b.partners[ours]
    if ours is None or theirs is None:
        return None
    return place(a.values[theirs], a.values[theirs].lines[:1]), place(b.values[ours], b.values[ours].lines[:1])


class _Candidate(NamedTuple):
    rank: int  # how many divergent values come before the two
    unexplained: float
    masks_differ: bool
    gap: float
    pair: tuple[int, int]


def _counterparts(
    partings: list[Parting], ours: dict[int, Tensor], theirs: dict[int, Tensor]
) -> tuple[int, int] | None:
    """Return the earliest two values that stand for the same thing."""
    related, same_op = list[_Candidate](), list[_Candidate]()
    for (rank, (i, a)), (other_rank, (j, b)) in product(enumerate(ours.items()), enumerate(theirs.items())):
        if a.numel() != b.numel():
            continue
        b = laid_out_like(a, b)
        x, y = unmasked(a), unmasked(b)
        shown, masks_differ, gap = (x == a) & (y == b), not (x == a).equal(y == b), distance(x, y)
        if gap > 1e-14 or masks_differ:
            found = _Candidate(rank + other_rank, _unexplained(x[shown], y[shown]), masks_differ, gap, (i, j))
            if gap < _NEAR or found.unexplained < (_UNRELATED if gap < 2 else 1e-6):
                related.append(found)
            same_op += [found] if partings[0].values[i].op == partings[1].values[j].op else []
    # The same op at the very start of both is the pair, however far apart its results are.
    first = min(related + [each for each in same_op if not each.rank] or same_op, default=None)
    if first is None:
        return None
    # A step of a formula resembles its result, and the result is nearer.
    near = (each for each in related if each.pair[0] == first.pair[0] or each.pair[1] == first.pair[1])
    return min([first, *near], key=lambda each: (round(math.log(each.unexplained + 1e-9)), *each[2:])).pair


def _unexplained(a: Tensor, b: Tensor) -> float:
    """Return the share of `b` that no offset and positive factor on `a` give."""
    if a.numel() < 8:  # a line fits a few points by chance
        return min(distance(a, b), 1.0)
    a, b = a - a.mean(), b - b.mean()
    factor = max(0.0, ratio(float(a @ b), float(a @ a)))
    return ratio(norm(b - a * factor), norm(b)) if norm(b) and math.isfinite(factor) else 1.0


def _suspects(ours: dict[int, Tensor], theirs: list[Tensor], arguments: bool, constants: bool) -> Suspects:
    reordered, lacking = list[int](), list[int]()
    for index, a in ours.items():
        alike = [unmasked(laid_out_like(a, b)) for b in theirs if b.numel() == a.numel()]
        if alike and all(distance(unmasked(a), b) > 1e-11 for b in alike):
            (reordered if any(is_reordered(unmasked(a), b) for b in alike) else lacking).append(index)
    return Suspects(reordered, lacking, arguments, constants)


def _differing_numbers(partings: list[Parting], regions: list[list[int]]) -> list[tuple[float, Value]]:
    """Return the number that only one region uses, and the value made with it, if each side has just one."""
    values = ([parting.values[index] for index in region] for parting, region in zip(partings, regions, strict=True))
    a, b = ({float(f"{x:.12g}"): each for each in own if each.op != "pow" for x in each.scalars} for own in values)
    # One side may divide where the other multiplies.
    ours, theirs = (
        [x for x in own if all(abs(x * y - 1) > 1e-11 and x != y for y in other)] for own, other in ((a, b), (b, a))
    )
    if len(ours) == 1 and len(theirs) > 1:
        theirs = [y for y in theirs if y not in (1, 2, 0.5, -0.5)]
    return [(ours[0], a[ours[0]]), (theirs[0], b[theirs[0]])] if len(ours) == len(theirs) == 1 else []


def _weights(proof: Proof, regions: list[list[int]]) -> Iterator[str]:
    """Name the stored tensors that a side uses where the divergence starts, if the other does not use them there."""
    weights = proof.case.weights
    used = [
        list(
            dict.fromkeys(
                key for index in parting.feeding(region[:6]) if (key := parting.values[index].stored) in holdings.stored
            )
        )
        for parting, region, holdings in zip(proof.partings, regions, weights.sides, strict=True)
    ]
    names = [{key: each.name for key, each in side.stored.items()} for side in weights.sides]
    changed = [(a, b) for (a, b), _, _ in weights.pairs if a in used[0] or b in used[1]]
    for a, b in changed[:2]:
        yield f"the weights differ: A's {names[0][a]} is not B's {names[1][b]}"
    for index, label in enumerate("" if changed else "AB"):
        side = weights.sides[index]
        own = [key for key in used[index] if key in side.unshared]
        if learnt := [names[index][key] for key in own if is_weight(side.stored[key].tensor)]:
            yield f"{label} uses {' and '.join(learnt[:2])} there, and {'BA'[index]} stores no such values"
        elif own and proof.follower.has_own_constants:
            yield f"the constants differ, and {label}'s come from {' and '.join(names[index][key] for key in own[:2])}"
    groups = [[group for group in weights.groups if set(group.keys[index]) & set(used[index])] for index in (0, 1)]
    ours, theirs = ([group for group in own if group not in other] for own, other in (groups, groups[::-1]))
    if ours and theirs:
        a, b = ours[0].keys[0][0], theirs[0].keys[1][0]
        yield f"A uses {names[0][a]} there, and B uses {names[1][b]}, which is A's {names[0][theirs[0].keys[0][0]]}"
