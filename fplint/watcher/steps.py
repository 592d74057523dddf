"""End a step: test its losses and gradients, and diagnose it if one is not finite."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fplint.domain.formats import FP16
from fplint.domain.watching import Cause, Failure
from fplint.ops.sites import Site, calling_line
from fplint.runtime.emulate.halves import HALVES
from fplint.watcher.findings import Findings
from fplint.watcher.finiteness import Pass, check_finite
from fplint.watcher.models import Models
from fplint.watcher.observers.base import format_name
from fplint.watcher.scaling import Scaling
from fplint.watcher.tape import MOST_BYTES, Recording, Slot, TapeResult

if TYPE_CHECKING:
    from fplint.watcher.diagnosis import Diagnosis

_MOST_PASSES = 256


@dataclass(frozen=True)
class _Update:
    step: int
    line: tuple[str | None, int | None]
    optimizer: type[Optimizer]
    epsilon: Any
    rate: Any


@dataclass
class Steps:
    models: Models
    findings: Findings
    save_in: Path | None
    count: int = 0  # of the steps that are over
    passes: list[Pass] = field(default_factory=list)
    scaling: Scaling = field(default_factory=Scaling)
    _last_update: _Update | None = None

    def add(self, each: Pass) -> None:
        held = sum(one.recording.bytes for one in self.passes if one.recording)
        self.passes.append(each if held <= MOST_BYTES else replace(each, recording=None))
        if len(self.passes) >= _MOST_PASSES:
            self.check(())

    def check(self, weights: Iterable[Tensor], scale: Tensor | None = None) -> None:
        """Test the passes since the last check and these weights' gradients, before anything is updated."""
        passes, self.passes = self.passes, []
        if self.findings.run.failure:
            return
        checked = check_finite(passes, weights, scale)
        if checked.loss_scale is not None:
            self.scaling.note(checked.loss_scale, is_skipped=not checked.has_finite_gradients)
        is_skip = checked.broken and checked.broken.recording and checked.broken.recording.depends_on_scale
        if checked.broken and not is_skip:
            self._fail(self._diagnose(checked.what, [checked.broken], backward=False), [checked.broken])
        elif not checked.has_finite_gradients and (scale is None or self.scaling.takes_a_replay()):
            self._explain_gradients([each for each in passes if each.went_backward], is_scaled=scale is not None)

    def raised(self, recording: Recording) -> None:
        """See whether the model raised because of a NaN, as a distribution does."""
        if not self.findings.run.failure:
            each = Pass(recording, TapeResult(Slot(), torch.zeros(())), recording.entries[-1].line, went_backward=False)
            found = self._diagnose("the model raises on a value that is not finite", [each], backward=False)
            if found.failure.cause:
                self._fail(found, [each])

    def loaded(self) -> None:
        self._last_update = None

    def updated(self, optimizer: Optimizer) -> None:
        group = optimizer.param_groups[0]
        self._last_update = _Update(
            self.count, calling_line(own=True), type(optimizer), group.get("eps"), group.get("lr")
        )

    def _diagnose(self, what: str, passes: Sequence[Pass], *, backward: bool) -> "Diagnosis":
        # The profiler's code is loaded only by a run that needs it.
        from fplint.watcher.diagnosis import diagnose

        return diagnose(self.count, what, passes, self.models, backward=backward)

    def _explain_gradients(self, passes: Sequence[Pass], *, is_scaled: bool) -> None:
        """Fail the step, unless it is under a scaler and a lower scale may cure it."""
        found = self._diagnose("a gradient is not finite", passes, backward=True)
        failure = found.failure
        if is_scaled and (found.overflows_backward or failure.cause is None):
            site = Site(failure.layer, failure.file, failure.line)
            self.findings.warn(self.count, self.scaling.warnings(site, failure.reason if failure.cause else ""))
        else:
            self._fail(found, passes)

    def _fail(self, found: "Diagnosis", passes: Sequence[Pass]) -> None:
        failure = found.failure
        if found.broken_weight is not None and self._last_update:
            failure = _after_update(failure, found.broken_weight, self._last_update)
        elif self.save_in and (culprit := found.culprit or next(iter(passes), None)):
            from fplint.watcher.saving import save

            stepped = (self._last_update.optimizer, self._last_update.rate) if self._last_update else None
            failure = save(failure, culprit, self.save_in, stepped, is_scaled=self.scaling.scale is not None)
        self.findings.change(failure=failure, steps=self.count + 1)


def _after_update(failure: Failure, weight: Tensor, update: _Update) -> Failure:
    """Blame the last update for a weight that is not finite, since that update was given finite gradients."""
    reason = f"after this update, from finite gradients, {failure.reason}"
    if weight.dtype == torch.float16 and isinstance(update.epsilon, float) and update.epsilon <= FP16.min_subnormal / 2:
        reason += f". The optimizer's eps of {update.epsilon:g} is 0 in fp16"
    is_narrow = weight.dtype in HALVES
    notes = (
        f"An update cannot be replayed, so the cause is judged by the weight's dtype, {format_name(weight.dtype)}.",
    )
    advice = ("Keep the weights in float32, and run the forward pass under autocast.",) if is_narrow else ()
    file, line = update.line
    cause: Cause = "precision" if is_narrow else "maths"
    return replace(
        failure,
        step=update.step,
        what="a weight is not finite",
        cause=cause,
        file=file,
        line=line,
        reason=reason,
        notes=notes + advice,
    )
