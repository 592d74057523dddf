"""The cheapest way to store 16-bit weights that keeps a run's updates, and what to type for it."""

from collections.abc import Sequence

import torch

from fplint.domain.formats import Format
from fplint.domain.training import Caution, OptimizerUsed, SchemeOutcome, Storage
from fplint.numerics.rounding import spacing
from fplint.numerics.updates import Master, StorageScheme, schemes
from fplint.profiler.training.libraries import code_for
from fplint.profiler.training.lost import follow
from fplint.profiler.training.run import RecordedSteps

_BIAS = 0.1  # in progress
_FEW_LOST = 0.05
_NOISE = 1.0  # the rounding noise of a run must not exceed the movement that it was meant to make


def choose_storage(
    run: RecordedSteps, fmt: Format, lost: float, cautions: Sequence[Caution], optimizer: OptimizerUsed
) -> Storage:
    """Pick the cheapest storage that keeps the updates. `lost` is the share of moving elements that rounding stops."""
    outcomes = {}
    for name, scheme in schemes(fmt).items():
        is_helped = name == "nearest" and optimizer.keeps_small_steps
        progress, error = _try(run, Master(fmt) if is_helped else scheme)
        keeps = abs(progress - 1) <= _BIAS and error <= _NOISE
        if name == "nearest":  # it loses more as training goes on, and stochastic rounding takes no more room
            keeps &= lost <= _FEW_LOST and not any(fmt.name in caution.formats for caution in cautions)
        outcomes[name] = SchemeOutcome(scheme.bytes, progress, error, keeps)
    keeping = [name for name, outcome in outcomes.items() if outcome.keeps_updates or name == "master"]
    keeping.sort(key=lambda name: outcomes[name].bytes)
    code = {name: code_for(name, fmt, optimizer.name, run.groups) for name in keeping}
    advised = next((name for name in keeping if code[name]), "master")
    return Storage(keeping[0], advised, code[advised], outcomes, fmt.name)


def _try(run: RecordedSteps, scheme: StorageScheme) -> tuple[float, float]:
    state, generator = scheme.start(run.start), torch.Generator().manual_seed(1)
    if scheme.extra_bytes:
        # An empty correction holds any step. Later in training it is part full, and as coarse as its content.
        offset = (torch.rand(run.start.shape, generator=generator) - 0.5) * spacing(state.weight, scheme.fmt)
        state = scheme.step(state, offset, generator)
    followed = follow(run, scheme, state)
    return followed.progress, followed.error
