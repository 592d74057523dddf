"""What every view says about training: the answer, the loop to paste, and a sentence for each result."""

from collections.abc import Mapping

from fplint.domain.formats import FP16
from fplint.domain.recipes import RECIPES
from fplint.domain.results import Profile
from fplint.domain.training import Caution, Curve, LossScaling, TrainingResult

_SCHEMES = {
    "nearest": "plain bf16",
    "stochastic": "bf16 with stochastic rounding",
    "ecc": "bf16 with an int8 error correction",
    "kahan": "bf16 with Kahan summation",
    "master": "FP32 master weights",
}
_VERDICTS = {"keeps": "keep their updates", "slows": "learn less", "stalls": "stall"}
_RATES = {
    "given": "as given",
    "schedule": "the schedule's peak",
    "optimizer": "its own rate; if a schedule changes it, give the peak with --lr",
    "assumed": "give yours with --lr",
}


def share(value: float) -> str:
    """Never rounded to all or to none."""
    return "<1%" if 1e-9 < value < 0.005 else ">99%" if 0.995 <= value < 1 - 1e-9 else f"{value:.0%}"


def scale(value: float) -> str:
    """A power of two."""
    numerator, denominator = value.as_integer_ratio()
    return f"{value:.0f}" if 1 <= value <= 1024 else f"2^{numerator.bit_length() - denominator.bit_length()}"


def answer(profile: Profile) -> str:
    """One sentence for the headline."""
    if (training := profile.training) is None:
        return ""
    verdict, lost = training.verdicts["bf16"], share(training.lost_updates["bf16"])
    assumed = f" with {training.optimizer.name} (assumed)" if training.optimizer.assumed else ""
    if verdict == "keeps":
        return f"At this learning rate{assumed}, bf16 weights would keep their updates."
    outcome = "would stall" if verdict == "stalls" else "would learn less"
    return f"Keep the weights in FP32: pure bf16 weights {outcome}{assumed}, as a step fails to move {lost} of them."


def code(profile: Profile) -> list[str]:
    """A training step under the plan. A plan with overrides has been applied, and brings its own autocast."""
    plan, recipe = profile.plan, RECIPES[profile.plan.recipe]
    forward = ["loss = loss_fn(model(*inputs), targets)"]
    if recipe.kind == "autocast":
        forward = [f'with torch.autocast("cuda", dtype=torch.{recipe.format.dtype}):', f"    {forward[0]}"]
    if FP16.name not in (recipe.format.name, *plan.overrides.values()):
        if recipe.kind == "autocast":
            return [*forward, "loss.backward()"]
        return [] if plan.overrides else [f'torch.set_float32_matmul_precision("{recipe.name}")']
    if profile.training and profile.training.optimizer.needs_closure:
        factor = profile.training.loss_scale
        return [
            *forward,
            f"(loss * {factor!r}).backward()  # in the closure, where GradScaler cannot be used",
            f"for p in model.parameters(): p.grad = None if p.grad is None else p.grad / {factor!r}",
        ]
    return [
        'scaler = torch.amp.GradScaler("cuda")  # once, before the loop',
        *forward,
        "scaler.scale(loss).backward()",
        "scaler.step(optimizer); scaler.update()",
    ]


def setup(training: TrainingResult) -> str:
    optimizer = training.optimizer
    name = f"{optimizer.name} (assumed, since none was found)" if optimizer.assumed else optimizer.name
    if optimizer.lr is None:
        return f"{name}, which chooses its own learning rate"
    return f"{name} at lr {optimizer.lr:.3g} ({_RATES[optimizer.lr_source]})"


def verdict(training: TrainingResult, fmt: str) -> str:
    """What weights in this format do."""
    return _VERDICTS[training.verdicts[fmt]]


def idle(training: TrainingResult) -> str:
    return f"{share(training.idle)} of the weights get no step in FP32 either." if training.idle >= 0.005 else ""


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
    lost = f"{share(scaling.lost)} of the elements flush to zero"
    if scaling.lost_when_scaled >= 0.005:
        lost += f", {share(scaling.lost_when_scaled)} at the highest scale"
    if scaling.verdict == "underflows":
        return f"Without a loss scale fp16 gradients underflow ({lost}). {works}."
    return f"fp16 gradients fit without a loss scale for now ({lost}), but shrink in training. {works}."


def storage(training: TrainingResult) -> str:
    found = training.storage
    cheapest, advised = (
        f"{_SCHEMES[name]} ({found.schemes[name].bytes} bytes per parameter)"
        for name in (found.cheapest, found.advised)
    )
    sentence = f"The cheapest storage that keeps the updates is {cheapest}"
    if advised != cheapest:
        sentence += f", but fplint knows no such {training.optimizer.name}. Use {advised}"
    return sentence + (":" if found.code else ", as the plan does.")


def caution(found: Caution) -> str:
    formats = "every format, FP32 too" if "fp32" in found.formats else f"pure {' and '.join(found.formats)}"
    return f"In {formats}, {found.message}"


def curve_name(name: str) -> str:
    return f"pure {name}" if name in RECIPES and RECIPES[name].kind == "cast" else name


def curve_remarks(curves: Mapping[str, Curve]) -> list[str]:
    """Why a run stopped early, or lags behind."""
    stopped = [f"{curve_name(name)} stopped: {curve.failure}." for name, curve in curves.items() if curve.failure]
    return stopped + [
        f"Under {name} the scaler skipped {curve.skipped} of the steps, as it does until it has found its scale."
        for name, curve in curves.items()
        if curve.skipped and not curve.failure
    ]
