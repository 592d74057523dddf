"""Adding up the ops' shares by source line, and saying in words why each line loses."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import fx

from fplint.domain.blame import Line, Place
from fplint.domain.formats import FP16, FP32
from fplint.ops.sites import Site
from fplint.profiler.blame.attribution import Attribution, first_major
from fplint.profiler.capture.graph import consumers, info, producer
from fplint.profiler.hazards.faults import op_name, which_pass
from fplint.profiler.hazards.seen import number
from fplint.profiler.measure.trial import INPUT

_LEAST, _MOST = 0.005, 20  # the smallest share that is listed, and the most lines
_MOST_OF = 0.85  # of a line's share, from few of its callers
_SOME = 0.02  # of the worst layer's share, from which another layer counts
_REPEATED = 16  # calls of one op, from which their number is given as a reason
_ONE_ROUNDING = ("_to_copy", "mul", "div", "exp", "pow")  # where a large relative error means subnormal values


def is_input_cast(node: fx.Node) -> bool:
    """Whether it is a cast recipe's cast of an input, which no line of the user's asks for."""
    site = info(node).site
    return info(node).name == "_to_copy" and site == Site("") and producer(node).op == "placeholder"


def site_of(node: fx.Node) -> Site:
    """Return the site that answers for the node's rounding. For an input that is where it is first used."""
    if is_input_cast(node) or (node.op == "placeholder" and info(node).site == Site("")):
        return next((site_of(user) for user in node.users if user.op != "output"), info(node).site)
    return info(node).site


def kind_of(path: str) -> str:
    """Return a module's or weight's path with `*` for each layer number but a final one: `blocks.*.norm`."""
    parts = path.split(".")
    return ".".join(["*" if part.isdigit() else part for part in parts[:-1]] + parts[-1:])


def by_line(shares: Mapping[fx.Node, float]) -> dict[Site, dict[fx.Node, float]]:
    """Return the shares grouped by source line, the largest line first."""
    lines: dict[Site, dict[fx.Node, float]] = defaultdict(dict)
    for node, share in shares.items():
        lines[site_of(node).source_line][node] = share
    return dict(sorted(lines.items(), key=lambda item: -sum(item[1].values())))


def ranked(found: Attribution) -> tuple[Line, ...]:
    """Return the lines with the largest shares, or the one that makes the first NaN."""
    if found.fault:
        return (_line(found, {found.fault.node: 1.0}, _fault_reason(found)),)
    if not found.is_trusted:
        return ()
    lines = by_line(found.shares.own).values()
    sizes = sorted(abs(sum(shares.values())) for shares in lines)
    least = max(_LEAST, sizes[-_MOST]) if len(sizes) >= _MOST else _LEAST
    return tuple(_line(found, each, _reason(found, each)) for each in lines if abs(sum(each.values())) >= least)


def _line(found: Attribution, shares: Mapping[fx.Node, float], reason: str) -> Line:
    layers: Counter[str] = Counter()
    for node, share in shares.items():
        layers[site_of(node).layer] += share  # type: ignore[assignment]
    site, total = site_of(next(iter(shares))), sum(shares.values())
    layer = max(layers, key=lambda name: layers[name] * total)
    losing = sum(abs(each) >= _SOME * abs(layers[layer]) for each in layers.values())
    return Line(site.file, site.line, layer, total, reason, losing, _callers(found, site, shares))


def _callers(found: Attribution, site: Site, shares: Mapping[fx.Node, float]) -> tuple[Place, ...]:
    """Return the few calls that lose, if the line is reached from other places too."""
    total = sum(shares.values())
    if total <= 0:
        return ()
    everywhere = (info(node).site for node in found.sweep.trace.steps)
    stacks = {each.callers for each in everywhere if (each.file, each.line) == (site.file, site.line)}
    for depth in range(max(map(len, stacks), default=0)):
        calls = {stack[depth]: 0.0 for stack in stacks if depth < len(stack)}
        for node, share in shares.items():
            for call in site_of(node).callers[depth : depth + 1]:
                calls[call] = calls.get(call, 0.0) + share
        losing = sorted(calls, key=lambda call: (-calls[call], call))
        for count in range(1, min(len(calls) // 2, 3) + 1):
            if sum(calls[call] for call in losing[:count]) >= _MOST_OF * total:
                return tuple(Place(*call) for call in losing[:count])
    return ()


def _reason(found: Attribution, shares: Mapping[fx.Node, float]) -> str:
    """Say what the line's worst op does, or its worst two if neither has most of the share."""
    kinds: dict[tuple[str, bool], dict[fx.Node, float]] = defaultdict(dict)
    for node, share in shares.items():
        kinds[_subject(found, node), site_of(node).backward][node] = share
    total = sum(shares.values()) or 1.0
    ((subject, is_backward), nodes), *others = sorted(kinds.items(), key=lambda item: -sum(item[1].values()) * total)
    node = max(nodes, key=lambda each: nodes[each] * total)
    if fault := found.sweep.faults.made_by(node):
        return fault.why
    subjects = [subject]
    if others and sum(nodes.values()) / total < 0.6:
        (second, _), _ = others[0]
        if second != subject:
            subjects.append(second)
    is_stored = node.op == "placeholder" or is_input_cast(node)
    verb = "round" if subjects[1:] else "is rounded" if is_stored else "rounds"
    fmt = found.format_of(node).name if info(node).floating else "a whole number"
    is_inside = info(node).dtype == torch.float32 and fmt != FP32.name  # as for TF32
    reason = f"{' and '.join(subjects)} {verb}{' its operands' if is_inside and not subjects[1:] else ''} to {fmt}"
    rounding = found.sweep.roundings[node]
    merging = (found.sweep.roundings[each].distinct for each, share in shares.items() if share / total > 0.2)
    if distinct := next(filter(None, merging), None):
        reason += ", so {:,} whole numbers become {:,} distinct values".format(*distinct)
    elif rounding.flushed >= (_LEAST if found.fault else 0.1):
        reason += f", and {rounding.flushed:.0%} of the values underflow to 0"
    elif (
        info(node).dtype == torch.float16 and rounding.relative > 8 * FP16.roundoff and info(node).name in _ONE_ROUNDING
    ):
        reason += ", where values this small keep few digits"
    elif (calls := _calls(found, node)) >= _REPEATED:
        reason += f", {calls:,} times over"
    return reason + (", in the backward pass" if is_backward else "")


def _calls(found: Attribution, node: fx.Node) -> int:
    ours = info(node)
    same = (info(each) for each in found.sweep.trace.steps if each.target is node.target)
    return sum(each.site == ours.site and each.site.column == ours.site.column for each in same)


def _subject(found: Attribution, node: fx.Node) -> str:
    name = found.names.get(node)
    if is_input_cast(node) or (name or "").startswith(INPUT):
        return "the input"
    if node.op == "placeholder":
        return f"`{name.rpartition('.')[2]}`" if name else "a constant"
    if found.under_autocast and info(node).name == "_to_copy" and _feeds_a_matmul_there(node):
        return "autocast's cast"
    return op_name(node)


def _feeds_a_matmul_there(node: fx.Node) -> bool:
    return any(info(user).matmul and info(user).site == info(node).site for user in consumers(node))


def _fault_reason(found: Attribution) -> str:
    assert found.fault
    reason = found.fault.why + which_pass(info(found.fault.node).site)
    # Rounding upstream may move a tiny value further than the underflow does, but only that makes it 0.
    flushing = {
        node: 1.0 for node, share in found.shares.own.items() if share > 0.01 and found.sweep.roundings[node].flushed
    }
    if shares := next(iter(by_line(flushing or found.shares.own).values()), None):
        node = max(shares, key=shares.__getitem__)
        reason += f". That error arises{_at(node)}, where {_reason(found, shares)}"
    return reason


def notes(found: Attribution) -> Iterator[str]:
    """Say what turns the lines' small errors into a large one, or why no line is named."""
    sweep, through = found.sweep, found.shares.through
    if not found.is_trusted:
        why = "they mostly cancel, as in a chaotic system" if abs(found.total - 1) < 0.1 else _why_short(found)
        yield f"The lines' shares sum to {found.total:.2f}, and cannot be trusted: {why}."
        return
    if node := found.cancellation:
        _, gain = found.shares.cancelled[node]
        effect = f"magnifies their errors {number(gain)} times" if gain < 1e12 else "leaves only their errors"
        yield f"Subtracting nearly equal numbers{_at(node)} {effect}."
    elif node := first_major({each: share for each, share in through.items() if each in sweep.gains}):
        yield f"{_capital(op_name(node))}{_at(node)} magnifies its operands' error {number(sweep.gains[node])} times."
    flips: dict[tuple[Site, str], list[fx.Node]] = defaultdict(list)
    for node in filter(sweep.flips.__contains__, through):
        flips[info(node).site.source_line, info(node).name].append(node)
    by_first = {nodes[0]: nodes for nodes in flips.values()}
    if node := first_major({first: sum(map(through.__getitem__, nodes)) for first, nodes in by_first.items()}):
        flipped, size = map(sum, zip(*map(sweep.flips.__getitem__, by_first[node]), strict=True))
        yield f"Rounding changes {flipped:,} of the {size:,} results of {op_name(node)}{_at(node)}."


def _why_short(found: Attribution) -> str:
    if exits := [str(site) for site in found.sweep.trace.exits if site.file]:
        return f"rounded values leave torch at {' and '.join(exits[:2])}, as Python numbers or through a branch"
    return "some of the error arises outside torch's ops, or in code that depends on the dtype"


def _at(node: fx.Node) -> str:
    site = site_of(node)
    return f" at {site}" if site.file else f" in {site.layer or 'the model'}"


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]
