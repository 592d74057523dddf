"""Write what every view says about training: the answer, the loop to paste, and a sentence for each result."""

import math
from collections.abc import Mapping

from fplint.domain.recipes import RECIPES
from fplint.domain.results import Profile
from fplint.domain.training import Caution, Curve, LossScaling, TrainingResult

_SCHEMES = {
    "nearest": "plain {}",
    "stochastic": "{} with stochastic rounding",
    "ecc": "{} with an int8 error correction",
    "kahan": "{} with Kahan summation",
    "master": "FP32 master weights",
}
_VERDICTS = {"keeps": "keep most updates", "slows": "lose many updates", "stalls": "stall", "breaks": "turn NaN"}
_RATES = {
    "given": "as given",
    "schedule": "the schedule's peak",
    "optimizer": "its own; --lr sets a schedule's peak",
    "assumed": "--lr sets yours",
}


def share(value: float) -> str:
    """Format a share as a percentage, without rounding it to all or to none."""
    return "<1%" if 1e-9 < value < 0.005 else ">99%" if 0.995 <= value < 1 - 1e-9 else f"{value:.0%}"


def scale(value: float) -> str:
    """Format a loss scale, which is a power of two."""
    return f"{value:.0f}" if 1 <= value <= 1024 else f"2^{math.log2(value):.0f}"


def _power(value: float) -> str:
    return f"2.0**{math.log2(value):.0f}"


def answer(profile: Profile) -> str:
    """Return the headline's sentence about training."""
    if (training := profile.training) is None:
        return ""
    fmt = training.storage.format
    verdict, lost = training.verdicts[fmt], share(training.lost_updates[fmt])
    assumed = f" with {training.optimizer.name} (assumed)" if training.optimizer.assumed else ""
    if training.idle == 1:
        return "At this learning rate no weight moves, even in FP32."
    if verdict == "breaks":
        return f"Pure {fmt} weights would turn NaN at the first step{assumed}."
    if verdict == "keeps":
        but = ", but see the cautions" if any(fmt in each.formats for each in training.cautions) else ""
        return f"At this learning rate{assumed}, {fmt} weights would keep most of their updates{but}."
    return f"Pure {fmt} weights would {_VERDICTS[verdict]}{assumed}: a step fails to move {lost} of them."


def code(profile: Profile) -> list[str]:
    """Return a training step under the plan. A plan with overrides has been applied before it."""
    plan, recipe, training = profile.plan, RECIPES[profile.plan.recipe], profile.training
    if training is None:
        return []
    forward = ["loss = loss_fn(model(*inputs), targets)"]
    if plan.overrides:
        forward = ["output = model(*inputs)  # with no autocast around it", "loss = loss_fn(output.float(), targets)"]
    elif recipe.kind == "autocast":
        if training.loss_refuses_autocast:
            forward = ["output = model(*inputs)", "loss = loss_fn(output.float(), targets)  # BCE refuses autocast"]
        elif training.loss_outside_autocast:
            forward = ["output = model(*inputs)", "loss = loss_fn(output, targets)"]
        region = f'with torch.autocast("cuda", dtype=torch.{recipe.format.dtype}):'
        forward = [region, f"    {forward[0]}", *forward[1:]]
    is_flag = recipe.kind == "flag" and not plan.overrides
    flag = [f'torch.set_float32_matmul_precision("{recipe.name}")'] if is_flag else []
    if profile.outcome.headroom is None:  # no fp16, be it the plan's or the model's own
        return [*forward, "loss.backward()"] if recipe.kind == "autocast" else flag
    if training.optimizer.needs_closure:
        factor = _power(training.loss_scale)
        return [
            *flag,
            *forward,
            f"(loss * {factor}).backward()  # in the closure, where GradScaler cannot be used",
            f"for p in model.parameters(): p.grad = None if p.grad is None else p.grad / {factor}",
        ]
    first = training.loss_scaling and training.loss_scaling.init_scale
    return [
        *flag,
        f'scaler = torch.amp.GradScaler("cuda"{f", init_scale={_power(first)}" if first else ""})  # before the loop',
        *forward,
        "scaler.scale(loss).backward()",
        "scaler.step(optimizer); scaler.update()",
    ]


def setup(training: TrainingResult) -> str:
    optimizer = training.optimizer
    name = f"{optimizer.name} (assumed)" if optimizer.assumed else optimizer.name
    if optimizer.lr is None:
        return f"{name}, which chooses its own learning rate"
    return f"{name} at lr {optimizer.lr:.3g} ({_RATES[optimizer.lr_source]})"


def verdict(training: TrainingResult, fmt: str) -> str:
    """Say what weights in this format do."""
    return _VERDICTS[training.verdicts[fmt]]


def idle(training: TrainingResult) -> str:
    """Say what else, besides 16 bits, is behind the share of lost updates."""
    remarks = {
        f"{share(training.idle)} of the weights get no step in FP32 either.": training.idle >= 0.005,
        "The optimizer itself keeps steps that are too small for 16 bits.": training.optimizer.keeps_small_steps,
        "The loss fell tenfold on the repeated batches, so fresh data may lose less.": training.memorised,
        f"The run diverged after step {training.measured_at[1]}: the rate may need a warm-up.": training.diverged,
    }
    return " ".join(remark for remark, holds in remarks.items() if holds)


def loss_scaling(scaling: LossScaling) -> str:
    if scaling.lost is None or scaling.lost_when_scaled is None or scaling.highest is None:
        return "No loss scale helps fp16 here: under autocast-fp16 the model fails or is not finite at every scale."
    if scaling.lowest is None:
        return (
            f"No loss scale suits fp16: above {scale(scaling.highest)} it overflows, and there "
            f"{share(scaling.lost_when_scaled)} of the gradient's elements still flush to zero."
        )
    works = f"Scales from {scale(scaling.lowest)} to {scale(scaling.highest)} work"
    if scaling.verdict == "overflows":
        return f"Without a loss scale fp16 gradients overflow. {works}."
    lost = f"{share(scaling.lost)} flush to zero"
    if scaling.lost_when_scaled >= 0.005:
        lost += f", {share(scaling.lost_when_scaled)} when scaled"
    if scaling.verdict == "underflows":
        return f"Without a loss scale fp16 gradients underflow ({lost}). {works}."
    return f"fp16 gradients fit without a loss scale for now{f' ({lost})' if scaling.lost >= 0.005 else ''}. {works}."


def storage(training: TrainingResult) -> str:
    found = training.storage
    cheapest, advised = (
        f"{_SCHEMES[name].format(found.format)} ({found.schemes[name].bytes} bytes per parameter)"
        for name in (found.cheapest, found.advised)
    )
    if found.cheapest == "master":
        return f"Nothing cheaper than the plan's {cheapest} keeps the updates."
    sentence = f"If memory is short, the cheapest storage that keeps the updates is {cheapest}"
    if advised != cheapest:
        sentence += f". fplint knows no {training.optimizer.name} with these settings for it, so use {advised}"
    return sentence + (":" if found.code else ", as the plan does.")


def caution(found: Caution) -> str:
    return f"In {_formats(found)}, {found.message}."


def cautions(training: TrainingResult) -> str:
    """Return all the cautions, with those about the same formats in one sentence."""
    groups: dict[str, list[str]] = {}
    for found in training.cautions:
        groups.setdefault(_formats(found), []).append(found.message)
    return " ".join(f"In {formats}, {', and '.join(messages)}." for formats, messages in groups.items())


def _formats(found: Caution) -> str:
    return "every format, FP32 too" if "fp32" in found.formats else f"pure {' and '.join(found.formats)}"


def curve_name(name: str) -> str:
    return f"pure {name}" if name in RECIPES and RECIPES[name].kind == "cast" else name


def curve_remarks(curves: Mapping[str, Curve]) -> list[str]:
    """Say why a run stopped early, or lags behind."""
    stopped = [f"{curve_name(name)} stopped: {curve.failure}." for name, curve in curves.items() if curve.failure]
    if abs(gap := curve_gaps(curves).get("highest") or 0.0) > 0.05:
        stopped.append(
            f"Even highest ends {gap:+.0%} from FP64: this run amplifies any difference, so its gaps say little."
        )
    return stopped + [
        f"Under {name} the scaler skipped {curve.skipped} of the steps, as it does until it has found its scale."
        for name, curve in curves.items()
        if curve.skipped and not curve.failure
    ]


def curve_gaps(curves: Mapping[str, Curve]) -> dict[str, float | None]:
    return {name: curve.gap(curves["fp64"]) for name, curve in curves.items()}
