"""Say why a step failed (precision, maths or data), at which op, and what repairs it."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.blame import Place, Repair
from fplint.domain.errors import FplintError
from fplint.domain.watching import Cause, Failure
from fplint.numerics.magnitudes import norm
from fplint.ops.containers import leaves_in
from fplint.ops.sites import Site
from fplint.profiler.blame.edits import edit_for
from fplint.profiler.blame.regions import MOST_LINES, Part
from fplint.profiler.blame.repair import Parts, RepairSearch
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.capture.replay import Replay
from fplint.profiler.hazards.faults import Fault, not_finite, which_pass
from fplint.profiler.measure.region import Region
from fplint.watcher.finiteness import Pass
from fplint.watcher.models import Models, is_plain
from fplint.watcher.replay import Replayed, Replayer
from fplint.watcher.tape import Slot

_RERUNS = 10
_DIVERGED = 1e30
_PREPARED = "It comes from the data, or from a line that runs before the model is called."
_CAST = "It is in fp16 already, so a cast before the model is called may have overflowed."
_MISSED = "part of it was not recorded, as a compiled function is not"
_CLOSE = 0.1  # to FP64's loss, for a repair


@dataclass(frozen=True)
class Diagnosis:
    failure: Failure
    culprit: Pass | None = None
    broken_weight: Tensor | None = None  # one that was not finite before the step
    overflows_backward: bool = False  # a lower loss scale may cure it


def diagnose(step: int, what: str, passes: Sequence[Pass], models: Models, *, backward: bool) -> Diagnosis:
    """Replay the passes until one fails."""
    reason = "it is finite when it is replayed" if passes else "no loss was seen"
    for each in passes:
        try:
            if found := _replayed(step, what, each, models, backward):
                return replace(found, culprit=each)
        except Exception as error:  # the user's code, or a lack of memory
            first_line = str(error).strip().partition("\n")[0]
            reason = f"it could not be replayed: {first_line or type(error).__name__}"
            if found := _in_the_batch(step, what, each):
                return found
    file, line = passes[-1].line if passes else (None, None)
    return Diagnosis(Failure(step, what, None, "", file, line, reason))


def _replayed(step: int, what: str, each: Pass, models: Models, backward: bool) -> Diagnosis | None:
    """Replay the pass as far as its loss or, if the tape missed that, as far as the model's output."""
    recording = each.recording
    if recording is None or (wanted := each.result.slot or recording.last_output) is None:
        raise FplintError(_MISSED)
    replayer = Replayer(recording, wanted, models.of(recording.modules), backward and wanted is each.result.slot)
    replayed = replayer.traced()
    if replayed.fault is None and (recording.missed or each.result.slot is None):
        raise FplintError(_MISSED)
    if replayed.fault is None:
        return None
    first = replayed.trace.constants.get(replayed.fault.node)
    if first is not None and any(recording.given[slot].is_set_to(first) for slot in recording.missed):
        raise FplintError(_MISSED)
    return _explained(step, what, replayer, replayed, models)


def _in_the_batch(step: int, what: str, each: Pass) -> Diagnosis | None:
    """Blame the data if the first module was given NaN, which shows without a replay."""
    if each.recording is None:
        return None
    first = each.recording.entries[0]
    given = map(each.recording.given.get, set(leaves_in(Slot, first.arguments)) - each.recording.missed)
    if any(tensor is not None and is_plain(tensor) and tensor.isnan().any() for tensor in given):
        return Diagnosis(Failure(step, what, "data", "", *first.line, "the model is given NaN"), each)
    return None


def _explained(step: int, what: str, replayer: Replayer, replayed: Replayed, models: Models) -> Diagnosis:
    trace, fault = replayed.trace, replayed.fault
    assert fault
    site = info(fault.node).site

    def failure(cause: Cause, reason: str, *notes: str) -> Failure:
        return Failure(step, what, cause, site.layer, site.file, site.line, reason, notes=notes)

    if fault.node.op == "placeholder":
        value = trace.constants[fault.node]
        name = models.names().get(value.untyped_storage()) if is_plain(value) else None
        if name or fault.node in trace.weights:
            holder = f"`{name}`" if name else "a weight"
            return Diagnosis(
                failure("data", f"{holder} holds {_broken_part(value)}"),
                broken_weight=value if fault.node in trace.weights else None,
            )
        if not _is_literal(fault.node):
            shape = "x".join(map(str, value.shape)) or "1"
            reason = f"an input of size {shape} holds {_broken_part(value)}, and is first used here"
            may_be_cast = value.dtype == torch.float16 and not value.isnan().any()
            return Diagnosis(failure("data", reason, _CAST if may_be_cast else _PREPARED))

    operands: list[Any] = []
    culprit = fault.node
    exact = Replay(trace, list(trace.outputs.values())).run(
        observe=lambda node, args, _: operands.extend(args) if node is culprit else None
    )
    is_precision = all(not_finite(_unmasked(each)) is None for each in exact)
    fault = (replayed.with_exact(operands) if is_precision else None) or fault
    reason = fault.why + which_pass(site)
    if not is_precision and fault.overflows and replayer.recording.missed:
        return Diagnosis(failure("precision", reason, f"No repair was tried: {_MISSED}."))
    if not is_precision:
        return Diagnosis(failure("maths", reason, "The step is not finite in FP64 either."))
    if exact[0].numel() == 1 and (loss := abs(float(exact[0].real))) > _DIVERGED:
        diverged = f"In FP64 the loss is {loss:.1e}, so the run has diverged and no dtype cures it"
        return Diagnosis(failure("precision", reason, f"{diverged}: lower the learning rate."))
    if not replayer.recording.gives(replayer.wanted):
        return Diagnosis(failure("precision", reason, "It is finite in FP64 up to where it raises."))
    repaired = _repaired(failure("precision", reason), replayer, trace, fault, exact[0])
    overflows_fp16 = fault.overflows and info(fault.node).dtype == torch.float16
    return Diagnosis(repaired, overflows_backward=site.backward and overflows_fp16)


def _is_literal(node: fx.Node) -> bool:
    return any(user.op != "output" and info(user).name == "lift_fresh" for user in node.users)


def _broken_part(tensor: Tensor) -> str:
    tensor = tensor.to_dense()
    marks = ~tensor.isfinite()
    kind = "NaN" if tensor.isnan().any() else "infinity"
    return f"{kind} in {int(marks.sum()):,} of its {marks.numel():,} elements, first at {marks.nonzero()[0].tolist()}"


def _unmasked(result: Tensor) -> Tensor:
    """Return an output with zeros for -inf, which it may hold on purpose. A loss is left as it is."""
    return result if result.numel() == 1 or result.is_sparse else result.masked_fill(result.real.isneginf(), 0)


@dataclass(frozen=True)
class _Tried:
    error: float
    loss: float | None = None

    def holds(self, budget: float) -> bool:
        return self.error <= budget


def _repaired(failure: Failure, replayer: Replayer, trace: Trace, fault: Fault, exact: Tensor) -> Failure:
    def rerun(parts: Parts, dtype: torch.dtype) -> _Tried:
        try:
            result, *gradients = replayer.with_wide(Region(frozenset(part.line for part in parts), dtype), trace)
        except Exception:  # the cause stands without a repair
            return _Tried(math.inf)
        if any(not_finite(each) is not None for each in (_unmasked(result), *gradients)):
            return _Tried(math.inf)
        error = norm(_unmasked(result).to(exact) - _unmasked(exact)) / (norm(_unmasked(exact)) or 1.0)
        return _Tried(error, float(result.real) if result.numel() == 1 else None)

    is_autocast = any(each.autocast for each in replayer.recording.entries)
    has_narrow = any(each.floating and each.dtype and each.dtype.itemsize < 4 for each in map(info, trace.steps))
    for dtype in (torch.float32, torch.float64) if has_narrow else (torch.float64,):
        lines = list(dict.fromkeys(_lines_around(fault.node, dtype)))[:MOST_LINES]
        search = RepairSearch(lambda parts, dtype=dtype: rerun(parts, dtype), _CLOSE, _RERUNS)  # type: ignore[misc]
        if parts := search.smallest(tuple(map(Part, lines)), ()):
            tried, region = search.tried[parts], Region(frozenset(part.line for part in parts), dtype)
            places = sorted((site.file, site.line) for site in region.lines if site.file and site.line)
            repair = Repair(
                tuple(Place(*each) for each in places), tried.error, edit_for(region, under_autocast=is_autocast)
            )
            loss = "" if tried.loss is None else f", with a loss of {tried.loss:.4g} ({float(exact.real):.4g} in FP64)"
            return replace(failure, repair=repair, notes=(f"Replayed that way, the step is finite{loss}.",))
    return replace(
        failure, notes=("The step is finite in FP64. No few lines near this one, computed wide, are enough.",)
    )


def _lines_around(fault: fx.Node, dtype: torch.dtype) -> Iterator[Site]:
    """Yield the lines that the fault's operands come from and that its result goes to, the nearest first."""
    seen, pending = {fault}, deque([(fault, True, True)])
    while pending:
        node, goes_back, goes_on = pending.popleft()
        held_in = info(node).dtype
        if node is fault or (node.op != "placeholder" and held_in and held_in.itemsize < dtype.itemsize):
            yield info(node).site.source_line
        sources = [(each, True, False) for each in node.all_input_nodes if goes_back]
        users = [(each, False, True) for each in node.users if goes_on and each.op != "output"]
        for each in (*sources, *users):
            if each[0] not in seen and (info(each[0]).floating or info(each[0]).shape is None):
                seen.add(each[0])
                pending.append(each)
