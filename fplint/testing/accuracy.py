"""Judging a function's result by how far rounding should move it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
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
from fplint.ops.private import uncompiled
from fplint.ops.promotion import Promotion
from fplint.ops.sites import Locator
from fplint.ops.state import restored, seeded
from fplint.report.comparison import inaccuracy_text
from fplint.testing.runs import Cancellations, Observed, Perturbed

_TRIALS = 4  # of each kind of noise; a few numbers say less in one trial, and get four times as many
_STABILITY_MARGIN = 16  # over the effect of rounding only the inputs
_ROUNDING_MARGIN = 3  # over the effect of rounding at every step
_KERNEL_SLACK = 1024  # roundoffs that an FP32 or FP64 kernel, an SVD say, may lose inside; TF32 loses 5,000
_SHARE_OF_ELEMENTS = 0.25  # that may lose their digits while the whole is accurate


def assert_accurate(
    fn: Callable[..., Any], /, *args: Any, precision: str | torch.dtype | None = None, **kwargs: Any
) -> None:
    """Assert that `fn(*args, **kwargs)` is as close to its value in FP64 as its precision allows.

    The tolerance is measured: `fn` is run again in FP64 with rounding-sized noise, to see how far that moves the
    result. So an ill-conditioned problem passes, and an unstable formula or a hidden cast does not. `fn` is a
    function or a module, and runs ten times or more. `precision`, such as "bf16" or "tf32", is the format that it is
    meant to work in: by default the narrowest dtype among its arguments, parameters and results.
    """
    __tracebackhide__ = True
    fn, observed = fn if isinstance(fn, torch.jit.ScriptModule) else uncompiled(fn), Observed()
    model = fn if isinstance(fn, torch.nn.Module) else None
    with seeded(None), restored(model):
        copies = map_tensors(cache(_copy), (args, kwargs))
        with observed:
            returned = fn(*copies[0], **copies[1])
    results = {name: x for name, x in _tensors(returned).items() if x.is_floating_point()}
    if not results:
        raise FplintError(f"assert_accurate needs a floating-point result, and fn returned {type(returned).__name__}")
    parameters = [] if model is None else list(model.parameters())
    fmt = format_named(str(precision)) if precision else _narrowest([args, kwargs, parameters, results])

    def run(mode: Promotion) -> dict[str, Tensor]:
        with seeded(None), restored(model):
            wide_args, wide_kwargs = map_tensors(mode.stand_in, (args, kwargs))
            with mode.active():
                returned = fn(*wide_args, **wide_kwargs)
        return _tensors(returned)

    accumulator = FP64 if fmt == FP64 else FP32
    draws, written_for = observed.draws, dtype_of(accumulator)
    exact = _reference(run, Promotion(draws=draws, written_for=written_for), results)
    # One rounding, and those that pile up in the accumulator of a long sum or over a long chain of ops.
    noise = fmt.roundoff + accumulator.roundoff * math.sqrt(max(observed.longest_sum, observed.ops)) / 4
    trials = range(_TRIALS * (4 if min(x.numel() for x in results.values()) < 16 else 1))
    from_inputs = _scatter(run, (Perturbed(draws, written_for, seed, noise, 0) for seed in trials), exact)
    from_steps = _scatter(run, (Perturbed(draws, written_for, seed, noise, noise) for seed in trials), exact)
    for name, result in results.items():
        output = _Output(result, exact[name], from_inputs[name], from_steps[name])
        if failure := _not_finite(output) or _too_far(output, fmt, noise, observed.narrowing(fmt) is not None):
            problem, unstable = failure
            cause = _instability(run, draws, written_for) if unstable else _other_cause(observed, fmt, output)
            distance = measure(result, exact[name], fmt)
            raise AssertionError(inaccuracy_text(Inaccuracy(name or "the result", fmt, problem, cause, distance)))


@dataclass(frozen=True)
class _Output:
    result: Tensor
    exact: Tensor
    from_inputs: Tensor  # how far each element moves if only the inputs are rounded: the problem's own sensitivity
    from_steps: Tensor  # and if every op's result is too: this formula's


_Run = Callable[[Promotion], dict[str, Tensor]]


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


def _tensors(tree: Any) -> dict[str, Tensor]:
    found = named_values(tree)
    return {name: torch.view_as_real(x) if x.is_complex() else x for name, x in found if isinstance(x, Tensor)}


def _narrowest(tree: Any) -> Format:
    dtypes = {x.dtype.to_real() for x in tensors_in(tree)}
    return max((format_of(dtype) for dtype in dtypes if dtype.is_floating_point), key=lambda fmt: fmt.roundoff)


def _reference(run: _Run, mode: Promotion, results: dict[str, Tensor]) -> dict[str, Tensor]:
    try:
        exact = run(mode)
    except Exception as error:
        raise FplintError(f"assert_accurate cannot run fn in FP64: {error}") from error
    for name, result in results.items():
        if name not in exact or exact[name].shape != result.shape:
            raise AssertionError(f"{name or 'the result'} has another shape in FP64: it depends on rounding")
    return {name: exact[name].double() for name in results}


def _scatter(run: _Run, modes: Iterator[Promotion], exact: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the root mean square of each element's movement over noisy runs."""
    totals, count = {name: torch.zeros_like(x) for name, x in exact.items()}, 0
    for mode in modes:
        try:
            moved = run(mode)
        except Exception:  # Noise can break a check on the inputs, that probabilities are at most 1, say.
            continue
        count += 1
        for name, x in exact.items():
            if name in moved and moved[name].shape == x.shape:
                totals[name] = totals[name].hypot((moved[name] - x).nan_to_num(0, 0, 0))
    if count == 0:
        raise FplintError("assert_accurate cannot derive a tolerance: fn raises whenever its inputs move by a rounding")
    return {name: total / math.sqrt(count) for name, total in totals.items()}


def _not_finite(output: _Output) -> tuple[str, bool] | None:
    lost = unequal(output.result, output.exact) & ~(output.result.double() - output.exact).isfinite()
    if not lost.any():
        return None
    return (
        f"it is NaN or infinite where FP64 is not, or the reverse, in {int(lost.sum()):,} of {lost.numel():,} places",
        False,
    )


def _too_far(output: _Output, fmt: Format, noise: float, narrowed: bool) -> tuple[str, bool] | None:
    """Return the problem, and whether the formula is at fault."""
    exact = output.exact.nan_to_num(0, 0, 0)
    error = (output.result.double() - output.exact).nan_to_num(0, 0, 0).abs()
    last_rounding = noise * exact.abs() / 2 + max(fmt.min_subnormal, format_of(output.result.dtype).min_subnormal)
    inherent, stepwise = output.from_inputs.hypot(last_rounding), output.from_steps.hypot(last_rounding)
    size = norm(exact) or 1.0
    allowed = min(_STABILITY_MARGIN * norm(inherent), _ROUNDING_MARGIN * norm(stepwise))
    stable = norm(stepwise) <= _STABILITY_MARGIN * norm(inherent)
    if stable and not narrowed and fmt in (FP32, FP64):
        allowed = max(allowed, _KERNEL_SLACK * fmt.roundoff * norm(exact))
    if norm(error) > allowed:
        problem = f"its relative error is {norm(error) / size:.1e}, and rounding excuses {allowed / size:.1e}"
        return problem, norm(error) <= _ROUNDING_MARGIN * norm(stepwise)
    # A formula can ruin the small elements and leave the norm alone, as log(1 + x) does.
    ruined = (error > 2 * _STABILITY_MARGIN * inherent) & (stepwise > _STABILITY_MARGIN * inherent)
    if ruined.sum() > _SHARE_OF_ELEMENTS * ruined.numel():
        factor = (error / inherent)[ruined].median().item()
        return (
            f"{ruined.double().mean():.0%} of its elements are about {factor:,.0f} times further off than need be",
            True,
        )
    return None


def _instability(run: _Run, draws: list[Tensor], written_for: torch.dtype) -> str:
    worst = Cancellations()
    run(Promotion([worst], Locator(), draws, written_for))
    where = f": {worst.description}" if worst.description else ""
    return (
        f"The formula is unstable, not the problem{where}. Rearrange it (log1p, expm1, logsumexp, "
        "subtracting the mean first), or do that step in a wider dtype."
    )


def _other_cause(observed: Observed, fmt: Format, output: _Output) -> str:
    if observed.first_overflow and not output.result.double().isfinite().all():
        return f"{observed.first_overflow}. Rescale that step, or do it in a dtype with more range."
    if narrowing := observed.narrowing(fmt):
        narrow, place = narrowing
        return f"A value is narrowed to {narrow.name}{place}. If that is meant, pass precision={narrow.name!r}."
    return (
        "No cast explains it. Look for an intermediate value that underflows, a sum kept in 16 bits, or TF32 "
        "(on CUDA, convolutions use it by default: pass precision='tf32' to allow it)."
    )
