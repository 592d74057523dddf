"""Turn the start of a divergence into source lines, a pattern and clues."""

import linecache
import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from torch import Tensor

from fplint.compare.distance import ratio
from fplint.compare.implementations.divergence import MOST_LINES, Mismatch, OperandClues
from fplint.compare.implementations.graph import FileLine, Value
from fplint.compare.implementations.patterns import distance, is_reordered, laid_out_like, pattern, unmasked
from fplint.compare.implementations.proof import Proof
from fplint.compare.implementations.sides import layer_name
from fplint.compare.implementations.weights import is_weight
from fplint.domain.comparisons import Divergence, Place, SourceLine
from fplint.numerics.magnitudes import norm

_CANDIDATES = 16
_NEAR, _UNRELATED = 0.05, 0.9


def explain(proof: Proof) -> Divergence | None:
    mismatches = proof.mismatches
    if not any(mismatch.divergent for mismatch in mismatches):
        return None
    candidates = [mismatch.computed[:_CANDIDATES] for mismatch in mismatches]
    operands = [mismatch.operands(mismatch.divergent[: 4 * _CANDIDATES])[:_CANDIDATES] for mismatch in mismatches]
    wanted = [{*candidates[side], *operands[side]} for side in (0, 1)]
    tensors = [proof.again(side).capture(wanted[side]) if wanted[side] else {} for side in (0, 1)]
    pair = _counterparts(
        mismatches, *({i: tensors[side][i] for i in candidates[side] if i in tensors[side]} for side in (0, 1))
    )
    ends = pair or (None, None)
    if pair:
        a = tensors[0][pair[0]]
        found = pattern(a, laid_out_like(a, tensors[1][pair[1]]))
    else:
        found = "no value of one side resembles one of the other"
    regions = [mismatch.region(end) for mismatch, end in zip(mismatches, ends, strict=True)]
    has_own_constants = proof.follower.has_own_constants
    numbers = _differing_numbers(mismatches, regions)
    uses = [f"{label} uses {number:.10g} in {value.op}" for label, (number, value) in zip("AB", numbers, strict=False)]
    clues = [", where ".join(uses)] if uses else []
    clues += _weights(proof, regions)
    arguments = bool(clues) and not has_own_constants
    used = [
        {index: known[index] for index in mismatch.operands(region) if index in known}
        for mismatch, region, known in zip(mismatches, regions, tensors, strict=True)
    ]
    operand_clues = [
        _operand_clues(ours, [*theirs.values()], arguments, has_own_constants) for ours, theirs in (used, used[::-1])
    ]
    if all(each.reordered for each in operand_clues):
        clues.append("an operand has the same values on both sides, in another order")
    places: list[Place] = []
    for side, trace in enumerate(proof.traces):
        mismatch, region = mismatches[side], regions[side]
        lines = mismatch.lines(region, operand_clues[side])
        key = next((mismatch.values[i].stored for i in mismatch.feeding(region) if i in trace.unshared), None)
        if has_own_constants and key and (made := trace.side.line_that_sets(key)):
            lines = [*lines[: MOST_LINES - 1], made]
        if numbers:
            value = numbers[side][1]
            places.append(place(value, [*dict.fromkeys([*value.lines[:1], *lines])][:MOST_LINES]))
        else:
            places.append(place(mismatch.values[region[0]], lines) if region else Place(""))
    return Divergence(places[0], places[1], found, tuple(clues), _agreed(mismatches))


def place(value: Value, lines: Iterable[FileLine]) -> Place:
    shown = tuple(SourceLine(file, line, linecache.getline(file, line).strip()[:200]) for file, line in lines)
    return Place(layer_name(value.site.layer), value.op, shown, value.site.backward)


def _agreed(mismatches: list[Mismatch]) -> tuple[Place, Place] | None:
    a, b = mismatches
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
    mismatches: list[Mismatch], ours: dict[int, Tensor], theirs: dict[int, Tensor]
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
            if mismatches[0].values[i].op == mismatches[1].values[j].op:
                same_op.append(found)
    # The same op at the very start of both is the pair, however far apart its results are.
    first = min(related + [each for each in same_op if not each.rank] or same_op, default=None)
    if first is None:
        return None
    # A step of a formula resembles its result, and the result is nearer.
    near = (each for each in related if each.pair[0] == first.pair[0] or each.pair[1] == first.pair[1])
    return min([first, *near], key=lambda each: (round(math.log(each.unexplained + 1e-9)), *each[2:])).pair


def _unexplained(a: Tensor, b: Tensor) -> float:
    """Return the share of `b` that is left after fitting it as `a` times a positive factor, plus an offset."""
    if a.numel() < 8:  # a line fits a few points by chance
        return min(distance(a, b), 1.0)
    a, b = a - a.mean(), b - b.mean()
    factor = max(0.0, ratio(float(a @ b), float(a @ a)))
    return ratio(norm(b - a * factor), norm(b)) if norm(b) and math.isfinite(factor) else 1.0


def _operand_clues(ours: dict[int, Tensor], theirs: list[Tensor], arguments: bool, constants: bool) -> OperandClues:
    reordered, lacking = list[int](), list[int]()
    for index, a in ours.items():
        alike = [unmasked(laid_out_like(a, b)) for b in theirs if b.numel() == a.numel()]
        if alike and all(distance(unmasked(a), b) > 1e-11 for b in alike):
            (reordered if any(is_reordered(unmasked(a), b) for b in alike) else lacking).append(index)
    return OperandClues(reordered, lacking, arguments, constants)


def _differing_numbers(mismatches: list[Mismatch], regions: list[list[int]]) -> list[tuple[float, Value]]:
    """Return the number that only one region uses, and the value made with it, if each side has just one."""
    values = (
        [mismatch.values[index] for index in region] for mismatch, region in zip(mismatches, regions, strict=True)
    )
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
    used = []
    for mismatch, region, side in zip(proof.mismatches, regions, weights.sides, strict=True):
        keys = (mismatch.values[index].stored for index in mismatch.feeding(region[:6]))
        used.append([key for key in dict.fromkeys(keys) if key is not None and key in side.stored])
    names = [{key: each.name for key, each in side.stored.items()} for side in weights.sides]
    changed = [(a, b) for (a, b), _, _ in weights.pairs if a in used[0] or b in used[1]]
    for a, b in changed[:2]:
        yield f"the weights differ: A's {names[0][a]} is not B's {names[1][b]}"
    if not changed:
        yield from (clue for index in (0, 1) if (clue := _unshared_weights(proof, index, used[index])))
    groups = [[group for group in weights.groups if set(group.keys[index]) & set(used[index])] for index in (0, 1)]
    ours, theirs = ([group for group in own if group not in other] for own, other in (groups, groups[::-1]))
    if ours and theirs:
        a, b = ours[0].keys[0][0], theirs[0].keys[1][0]
        yield f"A uses {names[0][a]} there, and B uses {names[1][b]}, which is A's {names[0][theirs[0].keys[0][0]]}"


def _unshared_weights(proof: Proof, index: int, used: list[str]) -> str | None:
    """Name those of the stored tensors in `used` that only this side has."""
    side, label, other = proof.case.weights.sides[index], "AB"[index], "BA"[index]
    own = [side.stored[key] for key in used if key in side.unshared]
    if learnt := [each.name for each in own if is_weight(each.tensor)]:
        return f"{label} uses {' and '.join(learnt[:2])} there, and {other} stores no such values"
    if own and proof.follower.has_own_constants:
        return f"the constants differ, and {label}'s come from {' and '.join(each.name for each in own[:2])}"
    return None
