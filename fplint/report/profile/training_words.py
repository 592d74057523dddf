"""Write a sentence for each result of training, for every view."""

import math
from collections.abc import Mapping

from fplint.domain.training import STEPS, Caution, Curve, LossScaling, TrainingResult
from fplint.report.profile.words import label

_SCHEMES = {
    "nearest": "plain {}",
    "stochastic": "{} with stochastic rounding",
    "ecc": "{} with an int8 error correction",
    "kahan": "{} with Kahan summation",
    "master": "FP32 master weights",
}
SCHEME_MEANINGS = {
    "nearest": "each step is rounded to the nearest value",
    "stochastic": "each step is rounded up or down at random, so that small ones count on average",
    "ecc": "an extra byte for each weight keeps what rounding lost",
    "kahan": "a second 16-bit tensor keeps what rounding lost",
    "master": "the optimizer steps an FP32 copy",
}
_VERDICTS = {"keeps": "keep most updates", "slows": "lose many updates", "stalls": "stall", "breaks": "turn NaN"}
_RATES = {
    "schedule": " (the schedule's peak)",
    "assumed": " (--lr sets yours)",
}


def share(value: float) -> str:
    """Format a share as a percentage, without rounding it to all or to none."""
    return "<1%" if 1e-9 < value < 0.005 else ">99%" if 0.995 <= value < 1 - 1e-9 else f"{value:.0%}"


def scale(value: float) -> str:
    """Format a loss scale, which is a power of two."""
    return f"{value:.0f}" if 1 <= value <= 1024 else f"2^{math.log2(value):.0f}"


def setup(training: TrainingResult) -> str:
    optimizer = training.optimizer
    name = f"{optimizer.name} (assumed)" if optimizer.assumed else optimizer.name
    if optimizer.lr is None:
        return f"{name}, which chooses its own learning rate"
    return f"{name} at lr {optimizer.lr:.3g}{_RATES.get(optimizer.lr_source, '')}"


def verdict(training: TrainingResult, fmt: str) -> str:
    """Say what weights in this format do."""
    return _VERDICTS[training.verdicts[fmt]]


def idle(training: TrainingResult) -> str:
    """Say what else, besides 16 bits, is behind the share of lost updates."""
    remarks = {
        f"{share(training.idle)} of the weights get no step in FP32 either.": training.idle >= 0.005,
        "The optimizer itself keeps steps that are too small for 16 bits.": training.optimizer.keeps_small_steps,
        "The loss fell tenfold on the repeated batches, so fresh data may lose less.": training.memorised,
        "Each step is slow, so this is from steps {} to {}; later ones often lose more.".format(
            *training.measured_at
        ): (training.measured_at[1] < STEPS and not training.diverged and training.verdicts["bf16"] != "stalls"),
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
        f"{_SCHEMES[name].format(found.format)} "
        f"({found.schemes[name].bytes} bytes per parameter: {SCHEME_MEANINGS[name]})"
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


def steps(curves: Mapping[str, Curve]) -> int:
    return max((len(curve.losses) for curve in curves.values()), default=0)


def curve_name(name: str) -> str:
    return "FP64" if name == "fp64" else label(name)


def curve_remarks(curves: Mapping[str, Curve]) -> list[str]:
    """Say why a run stopped early, or lags behind."""
    stopped = [f"{curve_name(name)} stopped: {curve.failure}." for name, curve in curves.items() if curve.failure]
    if abs(gap := curve_gaps(curves).get("highest") or 0.0) > 0.05:
        stopped.append(
            f"Even FP32 ends {gap:+.0%} from FP64: this run amplifies any difference, so its gaps say little."
        )
    return stopped + [
        f"Under {label(name)} the scaler skipped {curve.skipped} of the steps, as it does until it has found its scale."
        for name, curve in curves.items()
        if curve.skipped and not curve.failure
    ]


def curve_gaps(curves: Mapping[str, Curve]) -> dict[str, float | None]:
    return {name: curve.gap(curves["fp64"]) for name, curve in curves.items()}
