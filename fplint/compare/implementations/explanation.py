"""Turn the start of a divergence into source lines, a pattern and clues."""

import linecache
from collections.abc import Iterable, Iterator

from torch import Tensor

from fplint.compare.distance import norm, ratio
from fplint.compare.implementations.divergence import Parting
from fplint.compare.implementations.graph import Line, Value
from fplint.compare.implementations.patterns import distance, is_reordered, laid_out_like, pattern, unmasked
from fplint.compare.implementations.proof import Proof
from fplint.compare.implementations.sides import layer_name
from fplint.domain.comparisons import Divergence, Place, SourceLine

_CANDIDATES = 16
_NEAR = 0.05


def explain(proof: Proof) -> Divergence | None:
    partings = proof.partings
    if not any(parting.divergent for parting in partings):
        return None
    candidates = [parting.divergent[:_CANDIDATES] for parting in partings]
    operands = [parting.operands(each) for parting, each in zip(partings, candidates, strict=True)]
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
    clues = [*_constants(partings, regions), *_weights(proof, regions)]
    used = [
        {index: known[index] for index in parting.operands(region) if index in known}
        for parting, region, known in zip(partings, regions, tensors, strict=True)
    ]
    suspects = [
        [i for i, x in ours.items() if not _is_among(x, theirs.values())] for ours, theirs in (used, used[::-1])
    ]
    if any(_is_reordered(used[0][i], used[1][j]) for i in suspects[0] for j in suspects[1]):
        clues.append("an operand has the same values on both sides, in another order")
    a_place, b_place = (
        place(parting.values[region[0]], parting.lines(region, lacking)) if region else Place("")
        for parting, region, lacking in zip(partings, regions, suspects, strict=True)
    )
    return Divergence(a_place, b_place, found, tuple(clues), _agreed(partings))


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


def _counterparts(
    partings: list[Parting], ours: dict[int, Tensor], theirs: dict[int, Tensor]
) -> tuple[int, int] | None:
    """Return the earliest two values that stand for the same thing: near each other, or else alike."""
    scored = []
    for rank, (i, a) in enumerate(ours.items()):
        for other_rank, (j, b) in enumerate(theirs.items()):
            if a.numel() == b.numel():
                x, y = unmasked(a), unmasked(laid_out_like(a, b))
                is_same_op = partings[0].values[i].op == partings[1].values[j].op
                if (gap := distance(x, y)) > 1e-14 or not x.equal(a):
                    scored.append((rank + other_rank, gap, _unexplained(x, y), is_same_op, (i, j)))
    # The same op at the very start of both is the pair, however far apart its results are.
    tests = (
        lambda rank, gap, rest, same: rank == 0 and same and (gap < _NEAR or rest > _NEAR),
        lambda rank, gap, rest, same: gap < _NEAR and rank <= _CANDIDATES,
        lambda rank, gap, rest, same: rest < _NEAR,
        lambda rank, gap, rest, same: same or rest < 0.7,
    )
    for test in tests:
        if passing := [each for each in scored if test(*each[:4])]:
            first = min(passing)[-1]
            # A step of a formula can be near its result, and the result is nearer.
            return min(
                (each for each in passing if first[0] == each[-1][0] or first[1] == each[-1][1]),
                key=lambda each: each[1],
            )[-1]
    return None


def _unexplained(a: Tensor, b: Tensor) -> float:
    """Return the share of `b` that no factor and offset on `a` give."""
    a, b = a - a.mean(), b - b.mean()
    return ratio(norm(b - a * ratio(float((a * b).sum()), float((a * a).sum()))), norm(b)) if norm(b) else 1.0


def _is_among(a: Tensor, others: Iterable[Tensor]) -> bool:
    return any(distance(unmasked(a), unmasked(laid_out_like(a, b))) < 1e-11 for b in others if b.numel() == a.numel())


def _is_reordered(a: Tensor, b: Tensor) -> bool:
    return a.numel() == b.numel() and is_reordered(a, b.reshape(a.shape))


def _constants(partings: list[Parting], regions: list[list[int]]) -> Iterator[str]:
    """Name the numbers that differ between the two regions, if there is one on each side."""
    a, b = (
        {float(f"{scalar:.12g}") for index in region for scalar in parting.values[index].scalars}
        for parting, region in zip(partings, regions, strict=True)
    )
    # One side may divide where the other multiplies.
    ours, theirs = (
        [x for x in own if all(abs(x * y - 1) > 1e-11 and x != y for y in other)] for own, other in ((a, b), (b, a))
    )
    if len(ours) == 1 and len(theirs) > 1:
        theirs = [y for y in theirs if y not in (1, 2, 0.5, -0.5)]
    if len(ours) == len(theirs) == 1:
        yield f"A uses {ours[0]:.10g} where B uses {theirs[0]:.10g}"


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
    changed = [(a, b) for a, b, _ in weights.pairs if a in used[0] or b in used[1]]
    for a, b in changed[:2]:
        yield f"the weights differ: A's {names[0][a]} is not B's {names[1][b]}"
    for index, label in enumerate("" if changed else "AB"):
        for key in [key for key in used[index] if key in weights.sides[index].unshared][:2]:
            yield f"{label} uses {names[index][key]} there, and {'BA'[index]} stores no such values"
    groups = [[group for group in weights.groups if set(group.keys[index]) & set(used[index])] for index in (0, 1)]
    ours, theirs = ([group for group in own if group not in other] for own, other in (groups, groups[::-1]))
    if ours and theirs:
        a, b = ours[0].keys[0][0], theirs[0].keys[1][0]
        yield f"A uses {names[0][a]} there, and B uses {names[1][b]}, which is A's {names[0][theirs[0].keys[0][0]]}"
