"""The stages of a comparison of two implementations, in order."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fplint.compare.distance import measure
from fplint.compare.implementations import compiled, rounding
from fplint.compare.implementations.eager import EagerRun
from fplint.compare.implementations.explanation import explain, place
from fplint.compare.implementations.gradients import Pairing
from fplint.compare.implementations.graph import Value
from fplint.compare.implementations.language import Tokens
from fplint.compare.implementations.outputs import without_padding
from fplint.compare.implementations.patterns import real
from fplint.compare.implementations.proof import Case, NoFP64, Proof
from fplint.compare.implementations.runs import Run, Setup
from fplint.compare.implementations.sides import Side, layer_name
from fplint.compare.implementations.trace import Trace
from fplint.compare.implementations.weights import StoredValues, Weights
from fplint.compare.results import compare, severity
from fplint.domain.comparisons import (
    VERDICTS,
    Closeness,
    Comparison,
    Divergence,
    Implementations,
    JudgedPart,
    PairResult,
    Place,
)
from fplint.domain.errors import FplintError
from fplint.domain.formats import FP32, FP64, Format
from fplint.domain.wording import some
from fplint.ops.containers import tensors_in
from fplint.ops.sites import Site

Results = dict[str, Tensor]

_UNFOLLOWED = "it cannot be followed op by op"
_BRANCH = "it takes another path in its own dtypes than in FP64"


def compare_sides(pairs: Sequence[tuple[Side, Side]], train: bool, formats: Sequence[Format] | None) -> Comparison:
    """Compare the sides on each batch, until one shows a difference. The worst batch is reported."""
    found = []
    for a, b in pairs:
        found.append(_Comparer(a, b, train, formats).comparison())
        if found[-1].verdict == "different":
            break
    worst = max(found, key=lambda each: (VERDICTS.index(each.verdict), not each.tolerance, severity(each.entries[0])))
    if len(pairs) == 1:
        return worst
    note = f"The figures are those of batch {found.index(worst) + 1} of {len(pairs)}"
    if worst.verdict == "different":
        return replace(worst, assumptions=(f"{note}, the first that differs.", *worst.assumptions))
    labelled = [replace(e, name=f"{e.name} of batch {n}") for n, each in enumerate(found, 1) for e in each.entries]
    entries = tuple(sorted(labelled, key=severity, reverse=True))
    return replace(worst, entries=entries, assumptions=(f"{note}, the worst.", *worst.assumptions))


class _Comparer:
    def __init__(self, a: Side, b: Side, train: bool, formats: Sequence[Format] | None) -> None:
        self._notes: list[str] = []
        self._warnings: list[str] = []
        self._judged: list[JudgedPart] = []
        self._formats, self._is_imprecise = formats, False
        first = self._run_eagerly(Setup(a, train))
        self._eager_runs = first, self._run_eagerly(Setup(b, train, first.result.outputs))
        if all(eager.is_quantised for eager in self._eager_runs):  # then they should quantise alike
            self._eager_runs[0].is_quantised = self._eager_runs[1].is_quantised = False
        weights = Weights(first.setup.stored, self._eager_runs[1].setup.stored)
        pairing = Pairing(weights, first.result, self._eager_runs[1].result)
        coarsest = max(*(eager.format for eager in self._eager_runs), *formats or (), key=lambda fmt: fmt.roundoff)
        self._case = Case(self._eager_runs, weights, pairing, coarsest)
        if train and len(pairing.pairs) == len(first.result.outputs):
            raise FplintError(
                "there is no gradient to compare: no input is floating, and no shared weight is trainable"
            )

    def _run_eagerly(self, setup: Setup) -> EagerRun:
        """Run the side on the inputs as they are or, if it raises, on its own device and in its own dtype."""
        failures = []
        for attempt in _attempts(setup):
            eager = EagerRun(attempt)
            try:
                eager.run()
            except FplintError as error:
                if error.__cause__ is None:  # not the side's own
                    raise
                failures.append((eager, error))
            else:
                return eager
        for eager, _ in failures:  # some code runs only when nothing watches it
            with suppress(FplintError):
                eager.result = Run(eager.setup).run()
                return self._followed_in_part(eager)
        raise failures[-1][1]

    def _followed_in_part(self, failed: EagerRun) -> EagerRun:
        """Run the side again, and leave the layers that raised unwatched."""
        eager = failed
        while eager.failed_in and eager.failed_in not in eager.setup.unfollowed:
            layers = dict.fromkeys([*eager.setup.unfollowed, *eager.side.layers_like(eager.failed_in)], _UNFOLLOWED)
            eager = EagerRun(replace(eager.setup, unfollowed=layers, stored={}, overwritten={}))
            with suppress(FplintError):
                eager.run()
                return eager
        self._judged.append(JudgedPart(failed.side.label, "", _UNFOLLOWED))
        return failed

    def comparison(self) -> Comparison:
        try:
            proof = None if self._judged else self._proof()
        except NoFP64 as error:
            proof = None
            self._judged.append(JudgedPart(error.label, "", error.why))
        if proof is None:
            return self._by_results()
        self._judged += self._judged_parts(proof)
        return self._different(proof) if proof.differing else self._equal(proof)

    def _proof(self) -> Proof:
        proof = Proof(self._case, [dict(eager.setup.unfollowed) for eager in self._eager_runs])
        missed = [
            {layer_name(site.layer) for step, site in eager.steps.items() if step not in trace.steps}
            for eager, trace in zip(self._eager_runs, proof.traces, strict=True)
        ]
        missed = [
            {name for name in names if not _is_within(name, real)}
            for names, real in zip(missed, proof.real, strict=True)
        ]
        if proof.differing or not any(missed):
            return proof
        for eager, names in zip(self._eager_runs, missed, strict=True):
            if "" in names:
                raise NoFP64(eager.side.label, _BRANCH)
        return Proof(
            self._case,
            [real | dict.fromkeys(sorted(names), _BRANCH) for real, names in zip(proof.real, missed, strict=True)],
        )

    def _judged_parts(self, proof: Proof) -> Iterator[JudgedPart]:
        for eager, trace, layers in zip(self._eager_runs, proof.traces, proof.real, strict=True):
            parts = dict.fromkeys(eager.compiled, "it is compiled") | trace.quantised_layers()
            parts |= {layer_name(site.layer): f"it calls {op.name()}" for op, site in eager.kernels} | layers
            yield from (JudgedPart(eager.side.label, layer, why) for layer, why in parts.items())
        for label, name in dict.fromkeys(proof.excused_by):
            yield JudgedPart(label, name, "the other side does not store it, so its rounding remains in FP64")

    @cached_property
    def _real(self) -> list[Results]:
        """The results as the user gets them. Only the first run can give both sides the same random numbers."""
        results = [
            Run(eager.setup).run() if eager.compiled and not eager.draws else eager.result for eager in self._eager_runs
        ]
        for eager in self._eager_runs:
            if eager.draws and eager.compiled:
                label = eager.side.label
                self._warnings.append(
                    f"{label} draws random numbers, so it ran uncompiled. Call eval() to run it compiled."
                )
        return [self._case.pairing.of(index, result) for index, result in enumerate(results)]

    def _different(self, proof: Proof) -> Comparison:
        entries = []
        for name in proof.results[0]:
            a, b = (real(side[name]) for side in proof.results)
            if name not in proof.differing:
                entries.append(PairResult(name, "rounding", "they agree in FP64", self._case.format))
                continue
            reason = f"they differ by {proof.gap(name):.1e} in FP64, where rounding would leave about 1e-15"
            if self._judged:
                reason = f"they differ by {proof.gap(name):.1e}, which is not rounding"
            if proof.gap(name) == float("inf"):
                reason = "in FP64, one side has NaN, infinity or zeros where the other does not"
            entries.append(
                PairResult(name, "different", proof.follower.objection or reason, distance=measure(a, b, FP64))
            )
        return self._made(entries, proof, proof.eager_results, explain(proof))

    def _equal(self, proof: Proof) -> Comparison:
        fmt, outputs = self._case.format, self._eager_runs[0].result.outputs
        exact = [self._unrounded(proof, index) for index in (0, 1)]
        reason = f"the two compute the same thing: in FP64 they agree to {max(proof.largest_gap, FP64.roundoff):.0e}"
        if self._judged:
            reason = "what can run in FP64 agrees, and the rest differs no more than rounding would"
        is_quantised = any(eager.is_quantised for eager in self._eager_runs)
        reason = reason.replace("rounding", "quantisation") if is_quantised else reason
        cause = None if is_quantised else fmt
        entries = {
            name: rounding.entry(name, a, self._real[1][name], cause, reason) for name, a in self._real[0].items()
        }
        divergence = self._overflow() if any(e.verdict == "different" for e in entries.values()) else None
        for index in (0, 1):
            if found := self._miscompiled(index, exact[index]):
                entries |= {each.name: each for each in found[0]}
                divergence = found[1]
        # A side whose weights were rounded to match has the more exact ones.
        index = max((0, 1), key=lambda i: (exact[i] is not proof.results[i], proof.traces[i] is proof.leader))
        errors = [rounding.error_of(side, exact[index], outputs) for side in self._real]
        listed = list(entries.values())
        for eager, error in zip(self._eager_runs, errors, strict=True):
            usual = "quantisation" if eager.is_quantised else fmt.name
            if not divergence and error > (0.5 if eager.is_quantised else max(1e-3, 64 * fmt.roundoff)):
                self._is_imprecise = True
                listed = [replace(entry, tolerance=None) for entry in listed]
                self._warnings.append(
                    f"{eager.side.label} is {error:.2g} from its FP64 result, far more than {usual} usually loses. "
                    "The maths is right, but the precision is not enough: `fplint profile` finds where."
                )
        return replace(self._made(listed, proof, self._real, divergence), closeness=Closeness(*errors))

    def _unrounded(self, proof: Proof, index: int) -> Results:
        """Return a side's FP64 results on its own weights, if it used the other side's."""
        trace = proof.traces[index]
        if not (trace.holdings.rounded or trace.holdings.replaced):
            return proof.results[index]
        again = Trace(trace.eager, StoredValues(trace.holdings.stored), trace.real)
        again.fingerprints = False
        return self._case.pairing.of(index, again.run())

    def _overflow(self) -> Divergence | None:
        counts = [sum(int((~real(x).isfinite()).sum()) for x in side.values()) for side in self._real]
        index = counts.index(max(counts))
        search = rounding.FirstOverflow(self._eager_runs[index].setup)
        search.run()
        return _one_sided(index, search.found, "this is the first NaN or infinity") if search.found else None

    def _miscompiled(self, index: int, exact: Results) -> tuple[list[PairResult], Divergence] | None:
        eager, fmt = self._eager_runs[index], max(self._case.format, FP32, key=lambda each: each.roundoff)
        if not eager.compiled or eager.draws:
            return None
        own, label = self._real[index], eager.side.label
        wrong = dict(compiled.wrong_results(own, self._case.pairing.of(index, eager.result), exact, fmt))
        # In FP32 the results show whatever a layer's output does. In 16 bits, later rounding can cover it up.
        fault = compiled.wrong_layer(eager.setup, fmt) if wrong or fmt.bytes == 2 else None
        if not wrong and not fault:
            return None
        fault = fault or compiled.wrong_part(eager.setup, fmt)
        fault = fault or compiled.Fault(eager.compiled[0], next(iter(wrong.values())))
        entries = [
            PairResult(
                name,
                "different",
                f"{label} is right as written, but not once compiled: {why}",
                distance=measure(real(self._real[0][name]), real(self._real[1][name]), fmt),
            )
            for name, why in (wrong or {next(iter(own)): fault.why}).items()
        ]
        lines = list(eager.lines[fault.layer])
        return entries, _one_sided(index, place(Value("", Site(fault.layer)), lines[:5]), f"compiled, {fault.why}")

    def _by_results(self) -> Comparison:
        """RoundingCheck the real results by their size and pattern, as those in files are."""
        found = compare(self._real[0], self._real[1], formats=self._formats or [self._case.format])
        return self._made(list(found.entries), None, self._real, None)

    def _made(
        self, entries: list[PairResult], proof: Proof | None, results: list[Results], divergence: Divergence | None
    ) -> Comparison:
        a, b = self._eager_runs
        notes = self._notes
        if others := [*a.result.others, *b.result.others]:
            notes.append(f"These outputs hold no plain tensor, and were not compared: {some(others)}.")
        if a.padding is not None and any(without_padding(y, a.padding) is not y for y in a.result.outputs.values()):
            notes.append("Positions that attention_mask marks as padding were left out.")
        if self._case.pairing.unpaired:
            unpaired = some(self._case.pairing.unpaired)
            self._warnings.append(f"The other side has no gradient to compare with that of {unpaired}.")
        for label, holdings in zip("AB", self._case.weights.sides, strict=True):
            if count := len(holdings.rounded) + len(holdings.replaced):
                notes.append(f"For the FP64 runs, {count} of {label}'s weights were rounded as the other side's are.")
        for eager in self._eager_runs:
            if eager.setup.dtype:
                notes.append(f"{eager.side.label}'s inputs were cast to {eager.setup.dtype}, except in FP64.")
        if proof and proof.follower.shares_constants:
            notes.append(
                "Constants that differ only by rounding, such as rotary tables, were made equal for the FP64 runs."
            )
        tokens = Tokens.of(self._eager_runs)
        is_different = any(entry.verdict == "different" for entry in entries)
        if is_different and (drawing := [eager.side.label for eager in (a, b) if eager.draws]):
            self._warnings.append(
                f"{' and '.join(drawing)} drew random numbers. Two sides get the same ones only if they draw the same "
                "shapes in the same order. To leave dropout out, call eval()."
            )
        if all(any(x.isnan().any() for x in side.values() if x.itemsize > 1) for side in results):
            self._warnings.append("Both sides return NaN, and those elements show nothing.")
        is_quantised = a.is_quantised or b.is_quantised
        proven = (proof.eager_results if is_different else results, proof.results) if proof else None
        details = Implementations(
            a.side.name,
            b.side.name,
            proof.largest_gap if proof else None,
            tuple(self._judged),
            divergence,
            tuple(self._case.weights.differences()) if is_different and not is_quantised else (),
            tokens.gaps(results, proven) if tokens else None,
            tuple(self._warnings),
            self._is_imprecise,
        )
        first = next((entry for entry in entries if entry.verdict == "different"), None)
        return Comparison(tuple(sorted(entries, key=severity, reverse=True)), tuple(notes), None, first, details)


def _attempts(setup: Setup) -> Iterator[Setup]:
    yield setup
    weights = [x for x in setup.side.tensors().values() if x.is_floating_point() and x.itemsize > 1]
    inputs = [*tensors_in(setup.side.inputs)]
    if not weights:
        return
    weight = max(weights, key=torch.numel)
    if any(x.device != weight.device for x in inputs):
        yield replace(setup, device=weight.device, stored={}, overwritten={})
    if any(x.is_floating_point() and x.dtype != weight.dtype for x in inputs):
        yield replace(setup, device=weight.device, dtype=weight.dtype, stored={}, overwritten={})


def _is_within(layer: str, others: Sequence[str] | dict[str, str]) -> bool:
    return any(not other or layer == other or layer.startswith(f"{other}.") for other in others)


def _one_sided(index: int, where: Place, pattern: str) -> Divergence:
    return Divergence(Place(""), where, pattern) if index else Divergence(where, Place(""), pattern)
