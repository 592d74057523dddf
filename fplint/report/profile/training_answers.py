"""Say of the advised plan whether it trains, needs a loss scale, and keeps its updates."""

from collections.abc import Iterator

from fplint.domain.recipes import RECIPES
from fplint.domain.results import STAY_PUT, UNDERFLOWS, Outcome, Profile
from fplint.domain.training import TrainingResult
from fplint.domain.wording import count, listed
from fplint.report.profile import training_words, words
from fplint.report.profile.training_words import share

_SCALE = "GradScaler multiplies the loss so that fp16 can hold the gradients"


def answers(profile: Profile, *, keeps_today: bool) -> dict[str, str]:
    """Return each answer under its question. They are about today's setting, where that is the advice."""
    plan, current, training = profile.plan, profile.current, profile.training
    if training is None or profile.outcome.failure or not (plan.meets_budget or profile.checked):
        return {}
    outcome = current.outcome if current and keeps_today else profile.outcome
    stored = plan.recipe if RECIPES[plan.recipe].kind == "cast" else None
    if current and (keeps_today or (profile.checked and not plan.widen_to_fp32)):
        stored = stored or current.stored
    return {
        "Does it train?": _trains(profile, training, curve_of(profile, keeps_today=keeps_today)),
        "Does it need a loss scale?": _loss_scale(profile, outcome, training),
        "Does it keep its updates?": _updates(profile, training, stored),
    }


def curve_of(profile: Profile, *, keeps_today: bool) -> str:
    """Return the name of the advised setting's loss curve. Today has one of its own only if it is no recipe."""
    if not (keeps_today and profile.current and profile.training):
        return words.PLAN if profile.plan.overrides else profile.plan.recipe
    recipe = f"autocast-{profile.current.autocast}" if profile.current.autocast else profile.current.flag
    return words.TODAY if words.TODAY in profile.training.curves else recipe


def about_today(profile: Profile) -> Iterator[str]:
    """Say why the 16-bit weights that are trained today fail, if they do."""
    current, training = profile.current, profile.training
    if not (training and current and current.stored) or current.outcome.verdict == "within budget":
        return
    faults = [each.message for each in training.cautions if current.stored in each.formats]
    if training.verdicts[current.stored] in ("slows", "stalls") or STAY_PUT in (current.outcome.reason or ""):
        faults.insert(0, f"many steps of {training_words.setup(training)} are small enough to be rounded away")
    if faults:
        yield f"With today's {current.stored} weights, {listed(faults)}."


def underflows_today(profile: Profile) -> bool:
    return profile.current is not None and profile.current.outcome.reason == UNDERFLOWS


def _trains(profile: Profile, training: TrainingResult, name: str) -> str:
    if not profile.plan.meets_budget:
        return f"No ({words.verdict(profile.outcome, profile.budget)})."
    if training.idle == 1:
        return "No: at this learning rate no weight moves, even in FP32."
    exact = training.curves["fp64"].losses if training.curves else ()
    if exact and not exact[-1] - exact[0] <= abs(exact[0]):
        return f"No: the loss goes from {exact[0]:.3g} to {exact[-1]:.3g} even in FP64. Check the learning rate."
    if name in training.curves and (gap := training_words.curve_gaps(training.curves)[name]) is not None:
        steps = count(training_words.steps(training.curves), "real step")
        return f"Yes: after {steps}, its loss is {abs(gap):.2%} from FP64's."
    if training.diverged:
        return (
            f"Its gradient is good, but a trial diverged after step {training.measured_at[1]}: check the learning rate."
        )
    return "So far: its gradient is accurate. --steps 50 would train it for real."


def _loss_scale(profile: Profile, outcome: Outcome, training: TrainingResult) -> str:
    found = training.loss_scaling
    if outcome.headroom is None:
        return "No: leave out GradScaler."
    if found and found.verdict == "fits":
        if underflows_today(profile):  # the script divides its loss, for gradient accumulation
            return f"Yes: {_SCALE}."
        return f"Not yet, but keep one, since gradients shrink: {_SCALE}."
    if found and found.verdict == "no scale fits":
        return training_words.loss_scaling(found)
    if found is None or found.verdict == "forward fails":  # only plain autocast was tried without one
        return f"Use one: {_SCALE}."
    lost = f"{share(found.lost or 0)} of the gradient rounds to zero"
    return f"Yes: {_SCALE}. Without it, {'they overflow' if found.verdict == 'overflows' else lost}."


def _updates(profile: Profile, training: TrainingResult, stored: str | None) -> str:
    cautions = [each.message for each in training.cautions if (stored or "fp32") in each.formats]
    but = f" But {listed(cautions)}." if cautions else ""
    if stored:
        verdict = f"{stored} weights {training_words.verdict(training, stored)} under {training_words.setup(training)}"
        return f"{'Yes' if training.verdicts[stored] == 'keeps' else 'No'}: {verdict}.{but}"
    fmt = training.storage.format
    if profile.current is None and training.verdicts[fmt] in ("slows", "stalls"):  # the user may be casting the model
        lost = f"In {fmt}, a step of {training_words.setup(training)} would miss {share(training.lost_updates[fmt])}"
        return f"Yes, while the weights stay in FP32.{but} {lost} of them."
    return f"Yes, since its weights are in FP32.{but}"
