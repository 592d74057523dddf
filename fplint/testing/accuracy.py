"""Define `assert_accurate`, which judges a function's result by how far rounding should move it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fplint.compare.distance import measure
from fplint.domain.comparisons import Inaccuracy
from fplint.domain.errors import FplintError
from fplint.domain.formats import FP32, FP64, Format, format_named
from fplint.numerics.magnitudes import norm
from fplint.numerics.rounding import dtype_of, format_of
from fplint.ops.containers import tensors_in
from fplint.ops.promotion import Promotion
from fplint.report.comparison.text import inaccuracy_text
from fplint.testing.calls import CallUnderTest, Returned, op_by_op
from fplint.testing.causes import lines_behind
from fplint.testing.limits import ErrorKind, Output, Rejection, not_finite, over_ceiling, spread_lost, too_far
from fplint.testing.runs import Noise, ObservedRun, PerturbedRun

_TRIALS = 4  # for each kind of noise. A result with under 16 elements gets four times as many
_FAR = 1 / 8  # a relative change of the inputs that undoes any cancellation among them
_REARRANGE = "Rearrange it (log1p, expm1, logsumexp, subtracting the mean first), or do that step in a wider dtype."
_DECLARE = "If that is meant, pass precision={!r}."
_LOOK_FOR = (
    "Look for an intermediate value that underflows, a sum kept in 16 bits, or TF32 "
    "(on CUDA, convolutions use it by default: pass precision='tf32' to allow it)."
)
_EXPLANATIONS = {  # what is wrong, and what to do
    ErrorKind.FORMULA: ("The formula is unstable, not the problem.", _REARRANGE),
    ErrorKind.SENSITIVITY: ("On these inputs, one rounding to {fmt} can move the result this far.", _REARRANGE),
    ErrorKind.OFFSET: (
        "The elements share an offset, and differ too little for {fmt} to keep them apart.",
        "Do the last steps in a wider dtype, or leave the offset out: return logits, or centre the data.",
    ),
    ErrorKind.OTHER: ("", "Do that step in a wider dtype."),
}


def assert_accurate(
    fn: Callable[..., Any], /, *args: Any, precision: str | torch.dtype | None = None, **kwargs: Any
) -> None:
    """Assert that `fn(*args, **kwargs)` is as close to its value in FP64 as its precision allows.

    The result that is judged comes from an ordinary call, compiled code included. The tolerance is measured: `fn` is
    run again, uncompiled and in FP64, with rounding-sized noise, to see how far that moves the result. So an
    ill-conditioned problem passes, up to an error of 20%, and an unstable formula or a hidden cast does not. `fn` is a
    function or a module, and runs 11 times or more. `precision`, such as "bf16" or "tf32", is the format that it is
    meant to work in: by default the narrowest dtype among its arguments, parameters and results.
    """
    __tracebackhide__ = True
    call, observed = CallUnderTest(fn, args, kwargs), ObservedRun()
    actual = call.run()
    if not actual.results:
        raise FplintError(f"assert_accurate needs a floating-point result, and fn returned {actual.type_name}")
    eager = call.run(op_by_op(observed))
    if observed.generators:
        # A generator of fn's own has moved on, and the reference reuses the draws of the observed run.
        for generator, state in reversed(observed.generators):
            generator.set_state(state)
        actual = call.run()
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    fmt = format_named(str(precision)) if precision else _narrowest([args, kwargs, parameters, actual.results])
    reference = _Reference(call, observed, fmt, actual.results)
    for name, result in actual.results.items():
        if rejection := reference.rejection(name, result):
            uncompiled = eager.results.get(name)
            if (
                uncompiled is not None
                and uncompiled.shape == result.shape
                and not reference.rejection(name, uncompiled)
            ):
                _require_same_draws(actual, eager)
                cause = _compiler_cause(measure(uncompiled, reference.exact[name], fmt).relative)
            else:
                cause = reference.cause(rejection, name, result)
            distance = measure(result, reference.exact[name], fmt)
            found = Inaccuracy(name or "the result", fmt, rejection.problem, cause, distance)
            raise AssertionError(inaccuracy_text(found))


class _Reference:
    """Holds the results in FP64, and how far rounding moves them."""

    def __init__(self, call: CallUnderTest, observed: ObservedRun, fmt: Format, results: dict[str, Tensor]) -> None:
        self._call, self._observed, self._fmt = call, observed, fmt
        accumulator = FP64 if fmt == FP64 else FP32
        self._written_for = dtype_of(accumulator)
        self.exact = self._exact(results)
        # One rounding, and those that pile up in the accumulator of a long sum or over a long chain of ops.
        piled_up = accumulator.roundoff * math.sqrt(max(observed.longest_sum, observed.ops)) / 4
        self._noise = noise = fmt.roundoff + piled_up
        self._trials = _TRIALS * (4 if min(x.numel() for x in results.values()) < 16 else 1)
        # Positions and other constants can always be made in FP32, so rounding them to less is the formula's doing.
        self._input_noise = Noise(inputs=noise, constants=accumulator.roundoff + piled_up, ops=0)
        from_inputs, from_steps = self._scatter(self._input_noise), self._scatter(Noise(noise, noise, noise))
        if from_inputs is None or from_steps is None:
            raise FplintError(
                "assert_accurate cannot derive a tolerance: fn raises whenever its inputs move by a rounding"
            )
        self._from_inputs, self._from_steps = from_inputs, from_steps

    def _exact(self, results: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            exact = self._call.run_in_fp64(Promotion(draws=self._observed.draws, written_for=self._written_for))
        except Exception as error:
            raise FplintError(f"assert_accurate cannot run fn in FP64: {error}") from error
        for name, result in results.items():
            if name not in exact or exact[name].shape != result.shape:
                raise AssertionError(
                    f"{name or 'the result'} has another shape in FP64: it depends on rounding, or on compiling"
                )
        return {name: exact[name].double() for name in results}

    def _scatter(self, noise: Noise) -> dict[str, Tensor] | None:
        """Return the root mean square of each element's movement over noisy runs, or None if they all raise."""
        totals, count = {name: torch.zeros_like(x) for name, x in self.exact.items()}, 0
        for seed in range(self._trials):
            try:
                moved = self._call.run_in_fp64(PerturbedRun(self._observed.draws, self._written_for, seed, noise))
            except Exception:  # Noise can break a check on the inputs, that probabilities are at most 1, say.
                continue
            count += 1
            for name, x in self.exact.items():
                if name in moved and moved[name].shape == x.shape:
                    totals[name] = totals[name].hypot((moved[name] - x).nan_to_num(0, 0, 0))
        return {name: total / math.sqrt(count) for name, total in totals.items()} if count else None

    def rejection(self, name: str, result: Tensor) -> Rejection | None:
        output = Output(result, self.exact[name], self._from_inputs[name], self._from_steps[name])
        narrowed = self._observed.narrowing(self._fmt) is not None
        if rejection := not_finite(output) or too_far(output, self._fmt, self._noise, narrowed):
            return rejection
        rejection = over_ceiling(output, self._fmt)
        if rejection and not self._cancels_by_nature(name):
            return rejection
        return spread_lost(output)

    def _cancels_by_nature(self, name: str) -> bool:
        """Whether the result is near zero only because its terms cancel, so that its own size is no measure.

        Such a result moves in proportion to its inputs, however far they move. A flipped choice, a division by
        what is left of a subtraction and an aliased wave do not.
        """
        far = self._from_far_inputs
        if far is None:
            return False
        in_proportion = norm(self._from_inputs[name]) * _FAR / self._noise
        undone = norm(far[name]) > 2 * norm(self.exact[name].nan_to_num(0, 0, 0))
        return undone and in_proportion / 3 < norm(far[name]) < 3 * in_proportion

    @cached_property
    def _from_far_inputs(self) -> dict[str, Tensor] | None:
        return self._scatter(replace(self._input_noise, inputs=_FAR))

    def cause(self, rejection: Rejection, name: str, result: Tensor) -> str:
        exact, fmt = self.exact[name], self._fmt
        # What a formula loses shows against what the problem itself would, which may be in its small elements.
        inherent = self._from_inputs[name].hypot(self._noise * exact)
        found = lines_behind(self._call, name, exact, inherent if rejection.kind is ErrorKind.FORMULA else 1.0)
        if found and (result.double().isfinite() != exact.isfinite()).any():
            what, advice = "", "Rescale that step, or do it in a wider dtype."
        elif rejection.kind is ErrorKind.OTHER and (narrowing := self._observed.narrowing(fmt)):
            narrow, place = narrowing
            what, advice = f"A value is narrowed to {narrow.name}{place}.", _DECLARE.format(narrow.name)
        elif rejection.kind is ErrorKind.OTHER and (not found or fmt is FP32):
            what, advice = "No cast explains it.", _LOOK_FOR
        else:
            what, advice = (each.format(fmt=fmt.name) for each in _EXPLANATIONS[rejection.kind])
        return " ".join(filter(None, (what, *found, advice)))


def _narrowest(tree: Any) -> Format:
    dtypes = {x.dtype.to_real() for x in tensors_in(tree)}
    return max((format_of(dtype) for dtype in dtypes if dtype.is_floating_point), key=lambda fmt: fmt.roundoff)


def _require_same_draws(actual: Returned, eager: Returned) -> None:
    if not all(map(torch.equal, actual.random_states, eager.random_states)):
        raise FplintError(
            "assert_accurate cannot judge fn: its compiled code draws other random numbers than the FP64 reference "
            "can. Call eval() on the model, or compile with options={'fallback_random': True}"
        )


def _compiler_cause(uncompiled_error: float) -> str:
    return (
        f"Run op by op, it passes with an error of {uncompiled_error:.1e}. So the fault is in code that only an "
        "ordinary call runs: what torch.compile or torch.jit made of it. Try another backend. "
        "If the backend is meant to use a narrower format, pass that as precision. A function that gives another "
        "result on every call fails in this way too."
    )
