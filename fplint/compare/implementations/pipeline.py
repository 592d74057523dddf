"""Compare two implementations: run each eagerly, match their weights, run both in FP64, and give the verdict."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from fplint.compare.distance import measure
from fplint.compare.implementations import compiled, rounding
from fplint.compare.implementations.divergence import MOST_LINES
from fplint.compare.implementations.eager import UNFOLLOWED, first_run
from fplint.compare.implementations.explanation import explain, place
from fplint.compare.implementations.gradients import Pairing
from fplint.compare.implementations.graph import Value
from fplint.compare.implementations.language import Tokens
from fplint.compare.implementations.outputs import without_padding
from fplint.compare.implementations.patterns import as_fp64
from fplint.compare.implementations.proof import Case, NoFP64, Proof
from fplint.compare.implementations.runs import Setup, SideRun
from fplint.compare.implementations.sides import Side, layer_name
from fplint.compare.implementations.trace import Fp64Run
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
from fplint.ops.sites import Site

Results = dict[str, Tensor]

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
        first = first_run(Setup(a, train))
        self._eager_runs = first, first_run(Setup(b, train, first.result.outputs))
        self._judged = [JudgedPart(eager.side.label, "", UNFOLLOWED) for eager in self._eager_runs if eager.is_opaque]
        self._warnings: list[str] = []
        self._formats, self._is_imprecise = formats, False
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
        """Run both sides in FP64. If a layer takes another branch there, run again with it in its own dtypes."""
        proof = Proof(self._case, [dict(eager.setup.unfollowed) for eager in self._eager_runs])
        missed = []
        for eager, trace, known in zip(self._eager_runs, proof.traces, proof.unpromoted, strict=True):
            layers = {layer_name(site.layer) for step, site in eager.steps.items() if step not in trace.steps}
            missed.append({name: _BRANCH for name in sorted(layers) if not _is_within(name, known)})
        if proof.differing or not any(missed):
            return proof
        for eager, names in zip(self._eager_runs, missed, strict=True):
            if "" in names:
                raise NoFP64(eager.side.label, _BRANCH)
        return Proof(self._case, [known | new for known, new in zip(proof.unpromoted, missed, strict=True)])

    def _judged_parts(self, proof: Proof) -> Iterator[JudgedPart]:
        for eager, trace, layers in zip(self._eager_runs, proof.traces, proof.unpromoted, strict=True):
            parts = dict.fromkeys(eager.compiled, "it is compiled") | trace.quantised_layers()
            parts |= {layer_name(site.layer): f"it calls {op.name()}" for op, site in eager.kernels} | layers
            yield from (JudgedPart(eager.side.label, layer, why) for layer, why in parts.items())
        for label, name in dict.fromkeys(proof.excused_by):
            yield JudgedPart(label, name, "the other side does not store it, so its rounding remains in FP64")

    @cached_property
    def _actual(self) -> list[Results]:
        """The results as the user gets them, compiled. Only the eager run gives both sides the same random numbers."""
        results = [
            SideRun(eager.setup).run() if eager.compiled and not eager.draws else eager.result
            for eager in self._eager_runs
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
            a, b = (as_fp64(side[name]) for side in proof.results)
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
        return self._assembled(entries, proof, proof.eager_results, explain(proof))

    def _equal(self, proof: Proof) -> Comparison:
        fmt, outputs = self._case.format, self._eager_runs[0].result.outputs
        exact = [self._unrounded(proof, index) for index in (0, 1)]
        is_quantised = any(eager.is_quantised for eager in self._eager_runs)
        reason = f"the two compute the same thing: in FP64 they agree to {max(proof.largest_gap, FP64.roundoff):.0e}"
        if self._judged:
            excuse = "quantisation" if is_quantised else "rounding"
            reason = f"what can run in FP64 agrees, and the rest differs no more than {excuse} would"
        cause = None if is_quantised else fmt
        entries = {
            name: rounding.entry(name, a, self._actual[1][name], cause, reason) for name, a in self._actual[0].items()
        }
        divergence = self._overflow() if any(e.verdict == "different" for e in entries.values()) else None
        for index in (0, 1):
            if found := self._miscompiled(index, exact[index]):
                entries |= {each.name: each for each in found[0]}
                divergence = found[1]
        # A side whose weights were rounded to match has the more exact ones.
        index = max((0, 1), key=lambda i: (exact[i] is not proof.results[i], proof.traces[i] is proof.leader))
        errors = [rounding.error_of(side, exact[index], outputs) for side in self._actual]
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
        return replace(self._assembled(listed, proof, self._actual, divergence), closeness=Closeness(*errors))

    def _unrounded(self, proof: Proof, index: int) -> Results:
        """Return a side's FP64 results on its own weights, if it used the other side's."""
        trace = proof.traces[index]
        if not (trace.stored_values.rounded or trace.stored_values.replaced):
            return proof.results[index]
        again = Fp64Run(trace.eager, StoredValues(trace.stored_values.stored), trace.unpromoted)
        again.takes_fingerprints = False
        return self._case.pairing.of(index, again.run())

    def _overflow(self) -> Divergence | None:
        counts = [sum(int((~as_fp64(x).isfinite()).sum()) for x in side.values()) for side in self._actual]
        index = counts.index(max(counts))
        search = rounding.FirstOverflow(self._eager_runs[index].setup)
        search.run()
        return _one_sided(index, search.found, "this is the first NaN or infinity") if search.found else None

    def _miscompiled(self, index: int, exact: Results) -> tuple[list[PairResult], Divergence] | None:
        eager, fmt = self._eager_runs[index], max(self._case.format, FP32, key=lambda each: each.roundoff)
        if not eager.compiled or eager.draws:
            return None
        own, label = self._actual[index], eager.side.label
        wrong = dict(compiled.wrong_results(own, self._case.pairing.of(index, eager.result), exact, fmt))
        # In FP32 the results show whatever a layer's output does. In 16 bits, later rounding can cover it up.
        fault = compiled.wrong_layer(eager.setup, fmt) if wrong or fmt.bytes == 2 else None
        if not wrong and not fault:
            return None
        fault = fault or compiled.wrong_part(eager.setup, fmt)
        fault = fault or compiled.WrongLayer(eager.compiled[0], next(iter(wrong.values())))
        entries = [
            PairResult(
                name,
                "different",
                f"{label} is right as written, but not once compiled: {why}",
                distance=measure(as_fp64(self._actual[0][name]), as_fp64(self._actual[1][name]), fmt),
            )
            for name, why in (wrong or {next(iter(own)): fault.why}).items()
        ]
        lines = list(eager.lines[fault.layer])
        where = place(Value("", Site(fault.layer)), lines[:MOST_LINES])
        return entries, _one_sided(index, where, f"compiled, {fault.why}")

    def _by_results(self) -> Comparison:
        """Judge the actual results by the size and pattern of their difference, as for two files."""
        found = compare(self._actual[0], self._actual[1], formats=self._formats or [self._case.format])
        return self._assembled(list(found.entries), None, self._actual, None)

    def _assembled(
        self, entries: list[PairResult], proof: Proof | None, results: list[Results], divergence: Divergence | None
    ) -> Comparison:
        a, b = self._eager_runs
        first = next((entry for entry in entries if entry.verdict == "different"), None)
        lists_weights = first and not (a.is_quantised or b.is_quantised)
        tokens = Tokens.of(self._eager_runs)
        rounded = proof.eager_results if proof and first else results  # compiled results may hold the fault too
        details = Implementations(
            a.side.name,
            b.side.name,
            fp64_gap=proof.largest_gap if proof else None,
            judged=tuple(self._judged),
            divergence=divergence,
            weights=tuple(self._case.weights.differences()) if lists_weights else (),
            log_probabilities=tokens.gaps(results, rounded, proof.results if proof else None) if tokens else None,
            warnings=(*self._warnings, *self._last_warnings(results, is_different=first is not None)),
            is_imprecise=self._is_imprecise,
        )
        worst_first = tuple(sorted(entries, key=severity, reverse=True))
        return Comparison(worst_first, tuple(self._notes(proof)), first=first, implementations=details)

    def _notes(self, proof: Proof | None) -> Iterator[str]:
        a, b = self._eager_runs
        if others := [*a.result.others, *b.result.others]:
            yield f"These outputs hold no plain tensor, and were not compared: {some(others)}."
        if any(without_padding(y, a.padding) is not y for y in a.result.outputs.values()):
            yield "Positions that attention_mask marks as padding were left out."
        for label, side in zip("AB", self._case.weights.sides, strict=True):
            if count := len(side.rounded) + len(side.replaced):
                yield f"For the FP64 runs, {count} of {label}'s weights were rounded as the other side's are."
        for eager in self._eager_runs:
            if eager.setup.dtype:
                yield f"{eager.side.label}'s inputs were cast to {eager.setup.dtype}, except in FP64."
        if proof and proof.follower.shares_constants:
            yield "Constants that differ only by rounding, such as rotary tables, were made equal for the FP64 runs."

    def _last_warnings(self, results: list[Results], *, is_different: bool) -> Iterator[str]:
        if unpaired := self._case.pairing.unpaired:
            yield f"The other side has no gradient to compare with that of {some(unpaired)}."
        if is_different and (drawing := [eager.side.label for eager in self._eager_runs if eager.draws]):
            yield (
                f"{' and '.join(drawing)} drew random numbers. Two sides get the same ones only if they draw the same "
                "shapes in the same order. To leave dropout out, call eval()."
            )
        if all(any(x.isnan().any() for x in side.values() if x.itemsize > 1) for side in results):
            yield "Both sides return NaN, and those elements show nothing."


def _is_within(layer: str, others: Iterable[str]) -> bool:
    return any(not other or layer == other or layer.startswith(f"{other}.") for other in others)


def _one_sided(index: int, where: Place, pattern: str) -> Divergence:
    return Divergence(Place(""), where, pattern) if index else Divergence(where, Place(""), pattern)
