"""Judging a function's result by how far rounding should move it."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from fplint.compare.distance import measure, norm, unequal
from fplint.compare.results import named_values
from fplint.domain.comparisons import Inaccuracy
from fplint.domain.errors import FplintError
from fplint.domain.formats import FP32, FP64, Format, format_named
from fplint.numerics.rounding import dtype_of, format_of
from fplint.ops.containers import map_tensors, tensors_in
from fplint.ops.promotion import Promotion
from fplint.ops.sites import Locator
from fplint.ops.state import restored, seeded
from fplint.ops.table import is_dense
from fplint.report.comparison import inaccuracy_text
from fplint.testing.runs import Cancellations, NarrowValues, Noise, Observed, Perturbed

_TRIALS = 4  # of each kind of noise; a few numbers say less in one trial, and get four times as many
_STABILITY_MARGIN = 16  # over the effect of rounding only the inputs
_ROUNDING_MARGIN = 3  # over the effect of rounding at every step
_KERNEL_SLACK = 1024  # roundoffs that an FP32 or FP64 kernel, an SVD say, may lose inside; TF32 loses 5,000
_SHARE_OF_ELEMENTS = 0.25  # that may lose their digits while the whole is accurate
_LARGE_ERROR = 0.03  # 16 times bf16's effect is tens of percent, so an error above this gets less margin
_LARGE_ERROR_MARGIN = 2.5
_CEILING = 0.2  # of the result's norm or spread: no sensitivity excuses more
_OFFSET = 20  # a result whose norm is this many times its spread is judged by the spread too
_FAR = 1 / 8  # a relative change of the inputs that undoes any cancellation among them
_REARRANGE = "Rearrange it (log1p, expm1, logsumexp, subtracting the mean first), or do that step in a wider dtype."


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
    call, observed = _Call(fn, args, kwargs), Observed()
    real = call.run()
    if not real.results:
        raise FplintError(f"assert_accurate needs a floating-point result, and fn returned {real.kind}")
    eager = call.run(_op_by_op(observed))
    if observed.generators:
        # A generator of fn's own has moved on, and the reference reuses the draws of the observed run.
        for generator, state in reversed(observed.generators):
            generator.set_state(state)
        real = call.run()
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    fmt = format_named(str(precision)) if precision else _narrowest([args, kwargs, parameters, real.results])
    reference = _Reference(call, observed, fmt, real.results)
    for name, result in real.results.items():
        if failure := reference.failure(name, result):
            uncompiled = eager.results.get(name)
            if uncompiled is not None and uncompiled.shape == result.shape and not reference.failure(name, uncompiled):
                _require_same_draws(real, eager)
                cause = _compiler_cause(measure(uncompiled, reference.exact[name], fmt).relative)
            else:
                cause = reference.cause(failure, result)
            distance = measure(result, reference.exact[name], fmt)
            found = Inaccuracy(name or "the result", fmt, failure.problem, cause, distance)
            raise AssertionError(inaccuracy_text(found))


class _Fault(Enum):
    FORMULA = auto()  # its rounding errors grow more than the problem's own would
    SENSITIVITY = auto()  # any rounding moves the result too far
    OFFSET = auto()  # the result's elements differ too little for the format
    OTHER = auto()  # more error than rounding each op gives


@dataclass(frozen=True)
class _Failure:
    problem: str
    fault: _Fault


@dataclass(frozen=True)
class _Returned:
    results: dict[str, Tensor]  # the floating ones
    kind: str
    random_states: list[Tensor]  # after the call


@dataclass(frozen=True)
class _Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with seeded(None), restored(self.fn if isinstance(self.fn, torch.nn.Module) else None):
            yield

    def run(self, context: AbstractContextManager[Any] | None = None) -> _Returned:
        """Call the function in its own dtypes. A dispatch mode turns off torch.compile, so by default there is none."""
        with self._isolated():
            args, kwargs = map_tensors(cache(_copy), (self.args, self.kwargs))
            with context or nullcontext():
                returned = self.fn(*args, **kwargs)
            # A later call may write into the same memory, as with a captured parameter's `grad`.
            results = {name: x.clone() for name, x in _tensors(returned).items() if x.is_floating_point()}
            on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
            return _Returned(results, type(returned).__name__, [torch.get_rng_state(), *on_gpus])

    def run_in_fp64(self, mode: Promotion) -> dict[str, Tensor]:
        with self._isolated():
            args, kwargs = map_tensors(mode.stand_in, (self.args, self.kwargs))
            with _op_by_op(mode.active()):
                returned = self.fn(*args, **kwargs)
        return _tensors(returned)


@contextmanager
def _op_by_op(mode: AbstractContextManager[Any]) -> Iterator[None]:
    """Enter a mode with all compiled code, at any depth, run as it was written. What was compiled is kept."""
    with torch.compiler.set_stance("force_eager"), mode:
        yield


@dataclass(frozen=True)
class _Output:
    result: Tensor
    exact: Tensor
    from_inputs: Tensor  # how far each element moves if only the inputs are rounded: the problem's own sensitivity
    from_steps: Tensor  # and if every op's result is too: this formula's

    @property
    def error(self) -> Tensor:
        return (self.result.double() - self.exact).nan_to_num(0, 0, 0).abs()


class _Reference:
    """Holds the results in FP64, and how far rounding moves them."""

    def __init__(self, call: _Call, observed: Observed, fmt: Format, results: dict[str, Tensor]) -> None:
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
                moved = self._call.run_in_fp64(Perturbed(self._observed.draws, self._written_for, seed, noise))
            except Exception:  # Noise can break a check on the inputs, that probabilities are at most 1, say.
                continue
            count += 1
            for name, x in self.exact.items():
                if name in moved and moved[name].shape == x.shape:
                    totals[name] = totals[name].hypot((moved[name] - x).nan_to_num(0, 0, 0))
        return {name: total / math.sqrt(count) for name, total in totals.items()} if count else None

    def failure(self, name: str, result: Tensor) -> _Failure | None:
        output = _Output(result, self.exact[name], self._from_inputs[name], self._from_steps[name])
        narrowed = self._observed.narrowing(self._fmt) is not None
        if failure := _not_finite(output) or _too_far(output, self._fmt, self._noise, narrowed):
            return failure
        failure = _over_ceiling(output, self._fmt)
        if failure and not self._cancels_by_nature(name):
            return failure
        return _spread_lost(output)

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

    def cause(self, failure: _Failure, result: Tensor) -> str:
        observed, fmt = self._observed, self._fmt
        if observed.first_overflow and not result.double().isfinite().all():
            return f"{observed.first_overflow}. Rescale that step, or do it in a dtype with more range."
        if failure.fault is _Fault.OTHER and (narrowing := observed.narrowing(fmt)):
            narrow, place = narrowing
            return f"A value is narrowed to {narrow.name}{place}. If that is meant, pass precision={narrow.name!r}."
        if failure.fault is _Fault.OFFSET:
            return (
                f"The elements share an offset, and differ too little for {fmt.name} to keep them apart. Do the last "
                "steps in a wider dtype, or leave the offset out: return logits, or centre the data."
            )
        narrow_values = NarrowValues()
        self._call.run(_op_by_op(Observed(narrow_values)))
        if narrow_values.cause:
            return narrow_values.cause
        if failure.fault is _Fault.OTHER:
            return (
                "No cast explains it. Look for an intermediate value that underflows, a sum kept in 16 bits, or TF32 "
                "(on CUDA, convolutions use it by default: pass precision='tf32' to allow it)."
            )
        worst = Cancellations(fmt.roundoff)
        if failure.fault is _Fault.SENSITIVITY:
            # Noise tells terms that happen to be equal from those that always are, as in x - x.max().
            with suppress(Exception):
                self._call.run_in_fp64(Perturbed(observed.draws, self._written_for, 0, self._input_noise, worst))
            if worst.total_loss:
                return f"The result rests on rounding error: {worst.total_loss}. {_REARRANGE}"
            return (
                f"On these inputs, one rounding to {fmt.name} can move the result this far. Look for an "
                "ill-conditioned step, a large angle or exponent, or a choice that flips, and use a wider dtype for it."
            )
        self._call.run_in_fp64(Promotion([worst], Locator(), observed.draws, self._written_for))
        where = f": {worst.description}" if worst.description else ""
        return f"The formula is unstable, not the problem{where}. {_REARRANGE}"


def _copy(x: Tensor) -> Tensor:
    """Return a copy with the same strides, since a compiled kernel may be wrong for those alone."""
    plain = x.detach()
    if type(plain) is Tensor and is_dense(plain) and not (plain.is_contiguous() or plain.is_conj() or plain.is_neg()):
        copy = plain.new_empty(0).set_(plain.untyped_storage().clone(), plain.storage_offset(), x.shape, x.stride())
    else:
        copy = plain.clone()
    return copy.requires_grad_(x.requires_grad)


def _tensors(tree: Any) -> dict[str, Tensor]:
    found = named_values(tree)
    return {name: torch.view_as_real(x) if x.is_complex() else x for name, x in found if isinstance(x, Tensor)}


def _narrowest(tree: Any) -> Format:
    dtypes = {x.dtype.to_real() for x in tensors_in(tree)}
    return max((format_of(dtype) for dtype in dtypes if dtype.is_floating_point), key=lambda fmt: fmt.roundoff)


def _not_finite(output: _Output) -> _Failure | None:
    lost = unequal(output.result, output.exact) & ~(output.result.double() - output.exact).isfinite()
    if not lost.any():
        return None
    places = f"{int(lost.sum()):,} of {lost.numel():,} places"
    return _Failure(f"it is NaN or infinite where FP64 is not, or the reverse, in {places}", _Fault.OTHER)


def _too_far(output: _Output, fmt: Format, noise: float, narrowed: bool) -> _Failure | None:
    """Judge the error by the effect of simulated rounding."""
    exact, error = output.exact.nan_to_num(0, 0, 0), output.error
    last_rounding = noise * exact.abs() / 2 + max(fmt.min_subnormal, format_of(output.result.dtype).min_subnormal)
    inherent, stepwise = output.from_inputs.hypot(last_rounding), output.from_steps.hypot(last_rounding)
    size = norm(exact) or 1.0
    allowed = min(
        _STABILITY_MARGIN * norm(inherent),
        _ROUNDING_MARGIN * norm(stepwise),
        max(_LARGE_ERROR * norm(exact), _LARGE_ERROR_MARGIN * norm(inherent)),
    )
    stable = norm(stepwise) <= _STABILITY_MARGIN * norm(inherent)
    if stable and not narrowed and fmt in (FP32, FP64):
        allowed = max(allowed, _KERNEL_SLACK * fmt.roundoff * norm(exact))
    if norm(error) > allowed:
        problem = f"its relative error is {norm(error) / size:.1e}, and rounding excuses {allowed / size:.1e}"
        return _Failure(problem, _Fault.FORMULA if norm(error) <= _ROUNDING_MARGIN * norm(stepwise) else _Fault.OTHER)
    # A formula can ruin the small elements and leave the norm alone, as log(1 + x) does.
    ruined = (error > 2 * _STABILITY_MARGIN * inherent) & (stepwise > _STABILITY_MARGIN * inherent)
    if ruined.sum() > _SHARE_OF_ELEMENTS * ruined.numel():
        factor = (error / inherent)[ruined].median().item()
        share = f"{ruined.double().mean():.0%} of its elements"
        return _Failure(f"{share} are about {factor:,.0f} times further off than need be", _Fault.FORMULA)
    return None


def _over_ceiling(output: _Output, fmt: Format) -> _Failure | None:
    """Object to an error that makes the result useless, however well rounding explains it."""
    size, error = norm(output.exact.nan_to_num(0, 0, 0)), norm(output.error)
    # FP8, and a result that underflows, can lose this much in one rounding.
    formats = fmt, format_of(output.result.dtype)
    floor = max(4 * each.roundoff * size + each.min_subnormal * math.sqrt(output.exact.numel()) for each in formats)
    if size == 0 or error <= max(_CEILING * size, floor):
        return None
    problem = f"its relative error is {error / size:.1e}, and rounding never excuses more than {_CEILING:.0%}"
    return _Failure(problem, _Fault.SENSITIVITY)


def _spread_lost(output: _Output) -> _Failure | None:
    """Object if the error hides the differences between the elements, though the result's dtype could hold them.

    The spread is about the mean of all elements. The rows of an untrained model differ too little to judge by.
    """
    exact = output.exact[output.exact.isfinite()]
    if len(exact) < 16:
        return None
    size, spread, error = norm(exact), norm(exact - exact.mean()), norm(output.error)
    storing = format_of(output.result.dtype).roundoff * size
    # Without a spread that the dtype can hold, the result is a constant, such as the sum of a softmax.
    if not 16 * storing < spread < size / _OFFSET or error <= max(_CEILING * spread, 8 * storing):
        return None
    problem = (
        f"its error is {error / spread:.0%} of the spread of its elements, though {error / size:.1e} of their size"
    )
    return _Failure(problem, _Fault.OFFSET)


def _require_same_draws(real: _Returned, eager: _Returned) -> None:
    if not all(map(torch.equal, real.random_states, eager.random_states)):
        raise FplintError(
            "assert_accurate cannot judge fn: its compiled code draws other random numbers than the FP64 reference "
            "can. Call eval() on the model, or compile with options={'fallback_random': True}"
        )


def _compiler_cause(uncompiled_error: float) -> str:
    return (
        f"Run op by op, it passes with an error of {uncompiled_error:.1e}. So the fault is in code that only an "
        "ordinary call runs: what torch.compile or torch.jit made of it, or a fused fast path. Try another backend. "
        "If the backend is meant to use a narrower format, pass that as precision. A function that gives another "
        "result on every call fails in this way too."
    )
