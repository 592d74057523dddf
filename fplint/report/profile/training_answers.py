"""Say of the advised plan whether it trains, needs a loss scale, and keeps its updates."""

from collections.abc import Iterator

from fplint.domain.recipes import RECIPES
from fplint.domain.results import Profile
from fplint.domain.training import TrainingResult
from fplint.report.profile import training_words, words
from fplint.report.profile.training_words import share

_SCALE = "GradScaler multiplies the loss so that fp16 can hold the gradients"


def answers(profile: Profile) -> dict[str, str]:
    """Return each answer under its question."""
    if (training := profile.training) is None or profile.outcome.failure:
        return {}
    return {
        "Does it train?": _trains(profile, training),
        "Does it need a loss scale?": _loss_scale(profile, training),
        "Does it keep its updates?": _updates(profile, training),
    }


def about_today(profile: Profile) -> Iterator[str]:
    """Say why the 16-bit weights that are trained today fail, if they do."""
    current, training = profile.current, profile.training
    if not (training and current and current.stored) or current.outcome.verdict not in ("loses updates", "unsafe"):
        return
    faults = [each.message for each in training.cautions if current.stored in each.formats]
    if "stay put" in (current.outcome.reason or ""):
        faults.insert(0, f"many steps of {training_words.setup(training)} are small enough to be rounded away")
    if faults:
        yield f"With today's {current.stored} weights, {words.listed(faults)}."


def steps(training: TrainingResult) -> int:
    return max((len(curve.losses) for curve in training.curves.values()), default=0)


def _trains(profile: Profile, training: TrainingResult) -> str:
    if not profile.plan.meets_budget:
        return f"No ({words.verdict(profile.outcome, profile.budget)})."
    if training.idle == 1:
        return "No: at this learning rate no weight moves, even in FP32."
    name = words.PLAN if profile.plan.overrides else profile.plan.recipe
    if name in training.curves and (gap := training_words.curve_gaps(training.curves)[name]) is not None:
        return f"Yes: after {words.count(steps(training), 'real step')}, its loss is {abs(gap):.2%} from FP64's."
    if training.diverged:
        return (
            f"Its gradient is good, but a trial diverged after step {training.measured_at[1]}: check the learning rate."
        )
    return "So far: its gradient is accurate. --steps 50 would train it for real."


def _loss_scale(profile: Profile, training: TrainingResult) -> str:
    found = training.loss_scaling
    if profile.outcome.headroom is None:
        return "No: leave out GradScaler."
    if found is None or found.verdict == "fits":
        return f"Not yet, but keep one, since gradients shrink: {_SCALE}."
    if found.lowest is None or found.highest is None:
        return training_words.loss_scaling(found)
    lost = f"{share(found.lost or 0)} of the gradient rounds to zero"
    return f"Yes: {_SCALE}. Without it, {'they overflow' if found.verdict == 'overflows' else lost}."


def _updates(profile: Profile, training: TrainingResult) -> str:
    recipe, current = RECIPES[profile.plan.recipe], profile.current
    is_left_narrow = current and profile.checked and not profile.plan.widen_to_fp32
    stored = recipe.name if recipe.kind == "cast" else current.stored if current and is_left_narrow else None
    cautions = [each.message for each in training.cautions if (stored or "fp32") in each.formats]
    but = f" But {words.listed(cautions)}." if cautions else ""
    if stored:
        verdict = f"{stored} weights {training_words.verdict(training, stored)} under {training_words.setup(training)}"
        return f"{'Yes' if training.verdicts[stored] == 'keeps' else 'No'}: {verdict}.{but}"
    fmt = training.storage.format
    if current is None and training.verdicts[fmt] in ("slows", "stalls"):  # the user may be casting the model
        lost = f"In {fmt}, a step of {training_words.setup(training)} would miss {share(training.lost_updates[fmt])}"
        return f"Yes, while the weights stay in FP32.{but} {lost} of them."
    return f"Yes, since its weights are in FP32.{but}"
