"""Write a profile's closing notes."""

import math
from collections.abc import Iterator

from fplint.domain.results import NO_WEIGHT, Profile
from fplint.domain.wording import count, listed, some
from fplint.report.profile import torchao_code
from fplint.report.profile.words import (
    error,
    folded,
    formats,
    label,
    layer_name,
    outcomes,
    place,
    size,
    times,
)

_MOST_REASONS = 4


def notes(profile: Profile) -> list[str]:
    """Return what a user should know: what was assumed or left uncovered, and where the answer is close."""
    found = [*_about_scores(profile), *_about_low_bit(profile)]
    if profile.batch_size:
        found.append(
            f"Speed and memory are estimated for batches of {profile.batch_size:,}: --batch-size changes that."
        )
    if profile.plan.meets_budget and profile.outcome.error > 0.8 * profile.budget:
        found.append("The plan is close to the budget, and other inputs may take it over: try more batches.")
    is_slower = profile.optimize == "speed" and (profile.outcome.speedup or 1) < 0.97
    if profile.plan.meets_budget and not profile.checked and is_slower:
        found.append("The plan is slower than plain FP32, which misses the budget: cuDNN uses TF32 by default.")
    if profile.checked and profile.current and profile.current.stored and not profile.plan.widen_to_fp32:
        found.append(f"The plan was applied to weights in {profile.current.stored}, since it does not widen them.")
    if profile.from_fp64:
        found.append("The model is FP64. Every setting starts by casting it to FP32.")
    if profile.uncovered:
        ops = dict.fromkeys(
            f"{each.op} ({place(each.file, each.line) or layer_name(each.layer)})" for each in profile.uncovered
        )
        found.append(f"Not covered, since fplint cannot see the matmuls inside: {some(ops)}.")
    return [*found, *profile.notes]


def details(profile: Profile) -> list[str]:
    """Return the notes on the method, and on settings that are not advised."""
    found = []
    if profile.current:
        found.append(f"What you run today: {profile.current.setting}.")
    if profile.outcome.held_out_error is not None and profile.budget < math.inf:
        batches = count(profile.held_out, "batch")
        found.append(f"On {batches} kept out of planning, the plan's error is {error(profile.outcome.held_out_error)}.")
    if profile.fp64 and profile.fp64.verdict == "within budget":
        found.append(f"In FP64 the model was run too, and its error is {error(profile.fp64.error)}.")
    failures: dict[str, list[str]] = {}
    for name, outcome in {**profile.recipes, **profile.uniform}.items():
        if outcome.failure:
            failures.setdefault(outcome.failure, []).append(name)
    found += [f"Under {listed(map(label, names))} the model raises: {failure}" for failure, names in failures.items()]
    for fmt in formats(profile):
        if corrected := {layer.name: layer.corrected[fmt] for layer in profile.layers if fmt in layer.corrected}:
            where = count(len(corrected), "layer") if fmt == "fp32" else some(folded(corrected), 2)
            found.append(
                f"The exact {'FMA' if fmt == 'fp32' else 'tensor-core'} model corrected {fmt} errors by up to "
                f"{times(max(corrected.values()))} in {where}."
            )
    return [*found, *profile.details]


def _about_scores(profile: Profile) -> Iterator[str]:
    if (scoring := profile.scoring) is None:
        return
    what = "minus the perplexity" if scoring.name == "perplexity" else f"that of {scoring.name}"
    unscored = any(each.verdict == "not scored" for each in outcomes(profile).values())
    yield f"The score is {what}, taken {scoring.calls} times{', and not for every setting' if unscored else ''}."
    moves = f"it moves by {scoring.noise:.2g} with the random seed, or when rounding happens to help"
    if scoring.noise > scoring.max_drop:
        yield (
            f"The drop that is allowed is within the score's own noise, so chance has a part in this verdict: {moves}. "
            "Score more data, or allow a larger drop."
        )
    elif profile.outcome.drop and abs(profile.outcome.drop) <= scoring.noise:
        yield f"The plan's {'drop' if profile.outcome.drop > 0 else 'gain'} is within the score's own noise: {moves}."


def _about_low_bit(profile: Profile) -> Iterator[str]:
    outcome = profile.outcome
    if outcome.held_bytes and outcome.weight_bytes and outcome.held_bytes > 1.01 * outcome.weight_bytes:
        is_unpacked = any(each.weight.scaling == "groups" for each in profile.plan.low_bit.values())
        why = (
            "emulated layers keep their weights in floating point"
            if profile.quantisation and not profile.quantisation.by_torchao
            else "torchao holds each INT4 weight in a whole byte, until an export packs two in one"
            if is_unpacked
            else "torchao pads the scales, and keeps zero points"
        )
        packed, held = size(outcome.weight_bytes), size(outcome.held_bytes)
        yield f"The plan's weights are {packed} when packed, but took {held} here: {why}."
    if profile.plan.low_bit and not profile.checked and not torchao_code.lines(profile):
        yield "This plan needs fplint.apply, since it also keeps layers in a wider format, which torchao cannot do."
    left: dict[str, dict[str, list[str]]] = {}
    for layer in profile.layers:
        for name, reason in layer.cannot_take.items():
            if reason != NO_WEIGHT:
                left.setdefault(reason, {}).setdefault(layer.name, []).append(name)
    for reason, layers in list(left.items())[:_MOST_REASONS]:
        schemes = ", ".join(dict.fromkeys(name for names in layers.values() for name in names))
        yield f"Layer {some(folded(layers))} cannot take {schemes}: {reason}."
    if len(left) > _MOST_REASONS:
        yield "Other layers cannot be quantised either: the JSON report gives each one's reason."
