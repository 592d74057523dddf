"""Run both sides in FP64, and decide whether they compute the same thing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from fplint.compare.distance import ratio
from fplint.compare.implementations.alignment import Follower, Leader
from fplint.compare.implementations.divergence import Mismatch
from fplint.compare.implementations.eager import EagerRun
from fplint.compare.implementations.fingerprints import EXACT_TOLERANCE
from fplint.compare.implementations.gradients import Pairing
from fplint.compare.implementations.graph import INEXACT, is_constant
from fplint.compare.implementations.patterns import as_fp64
from fplint.compare.implementations.runs import GRADIENT
from fplint.compare.implementations.trace import Fp64Run
from fplint.compare.implementations.weights import StoredValues, Weights, is_integral, is_table, is_weight, stored_in
from fplint.domain.errors import FplintError
from fplint.domain.formats import FP64, Format
from fplint.numerics.magnitudes import norm
from fplint.ops.table import MASK_VALUE

_NOISE = 1e-11  # FP64's own rounding stays far below this, unless the problem magnifies errors
_MARGIN = 3
_PIECE = 1 << 16  # elements, which fit the cache


class NoFP64(Exception):
    """A whole side, and not just some of its layers, cannot run in FP64."""

    def __init__(self, label: str, why: str) -> None:
        self.label, self.why = label, why


@dataclass(frozen=True)
class Case:
    """Holds what is known before the FP64 runs."""

    eager_runs: tuple[EagerRun, EagerRun]
    weights: Weights
    pairing: Pairing
    format: Format  # the coarsest that either side may compute in


class Proof:
    """Makes the two FP64 runs, and lists the results that differ in `differing`.

    For each side, `unpromoted` maps the layers that must run in their own dtypes to the reason.
    """

    def __init__(self, case: Case, unpromoted: Sequence[dict[str, str]]) -> None:
        self.case, self.unpromoted = case, unpromoted
        while not self._run():
            pass
        self.results = [case.pairing.of(index, trace.result) for index, trace in enumerate(self.traces)]
        self._gaps = {name: gap_between(a, self.results[1][name]) for name, a in self.results[0].items()}
        self.differing = [name for name in self._gaps if not self._is_noise(name)]
        self.excused_by: list[tuple[str, str]] = []  # stored tensors of a side, whose rounding explains the gap
        self._tolerance = EXACT_TOLERANCE
        if self.follower.objection:
            self.differing = self.differing or list(self._gaps)[:1]
        elif self.differing:
            self._excuse_inexact_code()
            self._excuse_stored_rounding()

    def gap(self, name: str) -> float:
        return ratio(*self._gaps[name])

    @property
    def largest_gap(self) -> float:
        """The largest relative gap, leaving out a result that is only noise, as a key bias's gradient is."""
        least = 1e-9 * max(size for _, size in self._gaps.values())
        return max(ratio(gap, max(size, least)) for gap, size in self._gaps.values())

    def again(self, index: int) -> Fp64Run:
        """Return a new run of a side, which makes the same values."""
        given = self.case.eager_runs[index], self.case.weights.sides[index], self.unpromoted[index]
        if index == self._leads:
            return Leader(*given, keeps_values=self._is_inexact(1 - index))
        return Follower(*given, self.leader, self.case.format)

    def _is_inexact(self, index: int) -> bool:
        eager = self.case.eager_runs[index]
        return bool(eager.kernels or eager.is_quantised or self.unpromoted[index])

    def _run(self) -> bool:
        """Run both sides. If a layer raises, mark it to run in its own dtypes and return False."""
        # Rounded constants can be told from exact ones, but not the other way round.
        self._leads = max((0, 1), key=lambda i: (not self._is_inexact(i), _coarseness(self.case.weights.sides[i])))
        traces = {}
        for index in (self._leads, 1 - self._leads):
            trace = traces[index] = self.again(index)
            try:
                trace.run()
            except FplintError as error:
                self._leave_unpromoted(index, trace.failed_in, error.__cause__ or error)
                return False
            if isinstance(trace, Leader):
                self.leader = trace
            elif isinstance(trace, Follower):
                self.follower = trace
        self.traces = traces[0], traces[1]
        return True

    def _leave_unpromoted(self, index: int, layer: str | None, error: BaseException) -> None:
        side = self.case.eager_runs[index].side
        first_line = str(error).strip().partition("\n")[0]
        why = f"it cannot run in FP64 ({first_line[:120] or type(error).__name__})"
        if not layer or layer in self.unpromoted[index]:
            raise NoFP64(side.label, why)
        ran = self.case.eager_runs[index].layer_dtypes
        self.unpromoted[index].update({name: why for name in side.layers_like(layer) if name in ran})
        self.unpromoted[index][layer] = why

    def _is_noise(self, name: str) -> bool:
        gap, size = self._gaps[name]
        if gap <= max(_NOISE, *(trace.literal_error for trace in self.traces)) * size:
            return True
        # Cancellation magnifies FP64's errors as it does those of the sides' own formats.
        scaled = [
            gap_between(exact[name], own[name])[0] * FP64.roundoff / eager.format.roundoff
            for exact, own, eager in zip(self.results, self.eager_results, self.case.eager_runs, strict=True)
            if eager.format != FP64
        ]
        gradients = [size for other, (_, size) in self._gaps.items() if other not in self.traces[0].result.outputs]
        vanishing = 0.0 if name in self.traces[0].result.outputs else 1e-14 * max(gradients)
        return gap <= vanishing + 64 * sum(filter(math.isfinite, scaled))

    @cached_property
    def eager_results(self) -> list[dict[str, Tensor]]:
        return [self.case.pairing.of(index, eager.result) for index, eager in enumerate(self.case.eager_runs)]

    def _ends(self, index: int, names: Sequence[str]) -> list[int]:
        ends = self.traces[index].ends
        pairs = (pair for pair in self.case.pairing.pairs if pair.name in names)
        keys = (GRADIENT + key if pair.is_gradient else key for pair in pairs for key in pair.keys[index])
        return [ends[key] for key in keys if key in ends]

    @cached_property
    def mismatches(self) -> list[Mismatch]:
        outputs = [name for name in self.differing if name in self.traces[0].result.outputs]
        graphs = [trace.graph for trace in self.traces]
        return [
            Mismatch(graphs[i], graphs[1 - i], self._tolerance, self._ends(i, outputs or self.differing))
            for i in (0, 1)
        ]

    def _start(self, index: int) -> set[int]:
        """Return the values at the start of a side's divergence, with the constants and weights that they use."""
        mismatch = self.mismatches[index]
        region = mismatch.computed[:6]
        return {*region, *mismatch.feeding(region)}

    def _excuse_inexact_code(self) -> None:
        """Judge by size and pattern the results that still hold the error of code which did not run in FP64."""
        follows = 1 - self._leads
        if not self._is_inexact(follows):
            return
        starts_in_leader = self._is_inexact(self._leads) and self._start(self._leads) & self.leader.inexact
        for name in self.differing:
            origin = 0
            for index in (follows, self._leads) if starts_in_leader else (follows,):
                for end in self._ends(index, [name]):
                    origin |= self.traces[index].graph.values[end].origin
            own, exact = self.results[follows][name], self.results[self._leads][name]
            if origin & INEXACT and (self._is_vanishing(name) or not self.follower.check(origin).objection(own, exact)):
                self.differing = [other for other in self.differing if other != name]
        vars(self).pop("mismatches", None)  # they were cached for the results that differed before

    def _is_vanishing(self, name: str) -> bool:
        """Whether it is a gradient that is zero but for rounding, which no relative measure can judge."""
        outputs = self.traces[0].result.outputs
        largest = max(size for other, (_, size) in self._gaps.items() if other not in outputs or other == name)
        return name not in outputs and self._gaps[name][0] <= self.case.format.roundoff * largest

    def _still_rounded(self, trace: Fp64Run) -> set[int]:
        """Return the stored values that only this side has, less the tables that were made equal."""
        values, are_equal = trace.graph.values, self.follower.has_leaders_constants
        tables = {
            index for index in trace.unshared if is_constant(values[index].origin) and values[index].shape.numel() > 1
        }
        return trace.unshared - tables if are_equal else trace.unshared

    def _excuse_stored_rounding(self) -> None:
        """Allow for what the rounding of a table or a folded weight does, if the divergence starts where it is used."""
        if not self.differing or self.follower.constants_differ or not any(trace.unshared for trace in self.traces):
            return
        causes = [self._start(index) & self._still_rounded(trace) for index, trace in enumerate(self.traces)]
        if not any(causes):
            return
        floors, moved = dict.fromkeys(self.differing, 0.0), 0.0
        # One perturbed run says little about a result with few elements.
        seeds = range(1 if all(self.results[0][name].numel() >= 32 for name in floors) else 4)
        for index, trace in enumerate(self.traces):
            if not trace.unshared:
                continue
            effects: dict[str, float] = dict.fromkeys(floors, 0.0)
            for seed in seeds:
                perturbed = Fp64Run(trace.eager, trace.stored_values, trace.unpromoted, perturbation_seed=seed)
                results = self.case.pairing.of(index, perturbed.run())
                effects = {
                    n: max(old, gap_between(self.results[index][n], results[n])[0]) for n, old in effects.items()
                }
                moved = max(moved, trace.graph.fingerprints.drift(perturbed.graph.fingerprints))
            floors = {name: floor + effects[name] for name, floor in floors.items()}
        remaining = [name for name, floor in floors.items() if not self._gaps[name][0] <= _MARGIN * floor < math.inf]
        if len(remaining) < len(self.differing):
            for trace, found in zip(self.traces, causes, strict=True):
                stored = (trace.setup.stored.get(trace.graph.values[index].stored or "") for index in sorted(found))
                self.excused_by += [(trace.side.label, each.name if each else "a tensor") for each in stored]
        self.differing = remaining
        strict = self.mismatches
        del self.mismatches
        self._tolerance = max(EXACT_TOLERANCE, _MARGIN * moved)
        # The stored tensor is itself the cause, unless the sides agree beyond it once its rounding is allowed for.
        is_passed = all(
            loose.divergent and any(loose.partners[index] is not None for index in exact.computed[:32])
            for loose, exact in zip(self.mismatches, strict, strict=True)
        )
        if remaining and (moved > 1e-5 or not is_passed):
            self.mismatches = strict


def _coarseness(stored_values: StoredValues) -> tuple[bool, float]:
    constants = (x for _, x in stored_values.unshared_tensors() if not is_weight(x) and not is_integral(x))
    return max(((is_table(x), stored_in(x).roundoff) for x in constants), default=(False, 0.0))


def gap_between(a: Tensor, b: Tensor) -> tuple[float, float]:
    """Return the norms of the difference and of the values. Masks that both sides hold count for neither."""
    if not a.numel():
        return 0.0, 0.0
    pieces = zip(a.flatten().split(_PIECE), b.flatten().split(_PIECE), strict=True)
    gaps, sizes = zip(*(_gap_between(as_fp64(x), as_fp64(y)) for x, y in pieces), strict=True)
    return math.hypot(*gaps), math.hypot(*sizes)


def _gap_between(a: Tensor, b: Tensor) -> tuple[float, float]:
    gap = norm(a - b)
    if math.isfinite(gap) and float(a.abs().max()) < -MASK_VALUE:
        return gap, norm(a)
    shared = ((a == b) & (a.abs() >= -MASK_VALUE)) | ((a < -1e30) & (b < -1e30)) | (a.isnan() & b.isnan())
    a, b = a.where(~shared, 0), b.where(~shared, 0)
    return (norm(a - b), norm(a)) if a.isfinite().all() and b.isfinite().all() else (math.inf, 1.0)
