"""Store a weight in 16 bits and still add small steps to it. A new scheme is one class and one entry.

In the formulas, w is the weight, d the step and RN rounding to nearest.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fplint.domain.formats import Format
from fplint.domain.updates import ErrorCorrection, Experiment, Simulation, StorageOutcome
from fplint.numerics.rounding import round_stochastic, round_stochastic_integer, round_to, spacing

_CORRECTION_STEPS = 127  # an int8
_WEIGHTS = 2048  # simulated side by side, so that chance averages out
_POINTS = 200  # of a trajectory


@dataclass(frozen=True)
class State:
    """Holds FP32 tensors of the weights' shape, whatever they would really be stored in."""

    weight: Tensor  # what the forward pass sees
    extra: Tensor | None = None  # what else the scheme stores
    clamped: float = 0.0  # the share of corrections that did not fit in the last step


@dataclass(frozen=True)
class StorageScheme:
    """Computes w = RN(w + d), as an optimizer does on a 16-bit parameter. Subclasses do better."""

    fmt: Format
    extra_bytes: ClassVar[int] = 0

    @property
    def bytes(self) -> int:
        return self.fmt.bytes + self.extra_bytes

    def start(self, weights: Tensor) -> State:
        """Return the first state. Every scheme starts from the same rounded weights."""
        weight = round_to(weights.detach().float(), self.fmt)
        return State(weight, torch.zeros_like(weight) if self.extra_bytes else None)

    def step(self, state: State, update: Tensor, generator: torch.Generator) -> State:
        """Return the state after trying to add the FP32 `update`. The old state is not changed."""
        return State(round_to(state.weight + update, self.fmt))

    def value(self, state: State) -> Tensor:
        """Return the weight that the state stands for, its correction included."""
        return state.weight if state.extra is None else state.weight + state.extra


class Master(StorageScheme):
    """Computes M += d in FP32 and w = RN(M). `extra` is M - w, which FP32 holds exactly."""

    extra_bytes = 4

    def step(self, state: State, update: Tensor, generator: torch.Generator) -> State:
        master = self.value(state) + update
        weight = round_to(master, self.fmt)
        return State(weight, master - weight)


class Kahan(StorageScheme):
    """A second 16-bit number collects what the weight has not yet taken up."""

    extra_bytes = 2

    def step(self, state: State, update: Tensor, generator: torch.Generator) -> State:
        assert state.extra is not None
        owed = round_to(state.extra + update, self.fmt)
        weight = round_to(state.weight + owed, self.fmt)
        return State(weight, round_to(owed + (state.weight - weight), self.fmt))


class Stochastic(StorageScheme):
    """Rounds at random, so that each step is kept on average."""

    def step(self, state: State, update: Tensor, generator: torch.Generator) -> State:
        return State(round_stochastic(state.weight + update, self.fmt, generator))


@dataclass(frozen=True)
class Ecc(StorageScheme):
    """An int8 holds the weight's rounding error, in 127ths of `range` times the spacing. `extra` is its value."""

    correction: ErrorCorrection
    extra_bytes = 1

    def step(self, state: State, update: Tensor, generator: torch.Generator) -> State:
        target = self.value(state) + update
        if self.correction.outer == "nearest":
            weight = round_to(target, self.fmt)
        else:
            weight = round_stochastic(target, self.fmt, generator)
        reach = spacing(weight, self.fmt) * self.correction.range
        share = (target - weight) / reach
        steps = share.clamp(-1, 1) * _CORRECTION_STEPS
        steps = steps.round() if self.correction.inner == "nearest" else round_stochastic_integer(steps, generator)
        return State(weight, steps * reach / _CORRECTION_STEPS, (share.abs() > 1).float().mean().item())


def schemes(fmt: Format, correction: ErrorCorrection | None = None) -> dict[str, StorageScheme]:
    return {
        "nearest": StorageScheme(fmt),
        "master": Master(fmt),
        "kahan": Kahan(fmt),
        "stochastic": Stochastic(fmt),
        "ecc": Ecc(fmt, correction or ErrorCorrection()),
    }


def simulate(experiment: Experiment) -> Simulation:
    """Run every scheme on equal steps, and on noisy steps with the same mean."""
    fmt = experiment.format
    weight = round_to(torch.tensor(experiment.weight, dtype=torch.float64), fmt)
    # Below a power of two the values are twice as dense.
    gap = spacing(weight.nextafter(weight + experiment.step * torch.inf), fmt).item()
    equal, noisy = (
        {name: _run(scheme, experiment, noise) for name, scheme in schemes(fmt, experiment.correction).items()}
        for noise in (0.0, experiment.noise)
    )
    return Simulation(experiment, weight.item(), gap, equal, noisy)


def _run(scheme: StorageScheme, experiment: Experiment, noise: float) -> StorageOutcome:
    step, steps = experiment.step, experiment.steps
    noise_source, rounding_source = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    start = round_to(torch.full((_WEIGHTS,), experiment.weight, dtype=torch.float64), scheme.fmt)
    state, ideal = scheme.start(start), start.clone()
    update, clamped, trajectory = torch.full((_WEIGHTS,), step), 0.0, [0.0]
    for done in range(1, steps + 1):
        if noise:
            # Half of the weights get the opposite noise, so that its mean is exactly zero.
            draws = torch.randn(_WEIGHTS // 2, generator=noise_source)
            update = step * (1 + noise * torch.cat([draws, -draws]))
        state = scheme.step(state, update, rounding_source)
        ideal += update
        clamped += state.clamped
        if done * _POINTS // steps > (done - 1) * _POINTS // steps:
            trajectory.append((scheme.value(state)[0] - start[0]).item() / (step * steps))
    held = scheme.value(state).double()
    progress = (held - start) / (step * steps)
    return StorageOutcome(
        progress=progress.mean().item() + 0.0,  # no negative zero
        uncertainty=progress.std().item() / _WEIGHTS**0.5,
        bias=(held - ideal).mean().item(),
        noise=(held - ideal).std().item(),
        clamped=clamped / steps,
        bytes=scheme.bytes,
        trajectory=tuple(trajectory),
    )
