"""Say in a few words, for an editor to show on a line, which format is planned for its layers and at what error."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from fplint.domain.measurements import Hint
from fplint.domain.recipes import RECIPES
from fplint.domain.results import Layer, Profile
from fplint.domain.schemes import IN_BF16, IN_FP32, IN_TF32
from fplint.domain.wording import some
from fplint.report.plain import plain
from fplint.report.profile.words import percent

_NAMES = {IN_FP32.name: "float32", IN_TF32.name: "TF32"}
_RECIPES = {"flag": "without autocast, in", "autocast": "under autocast to", "cast": "with its weights cast to"}
_LAYERS_NAMED = 4


def hints(profiles: Sequence[Profile]) -> Iterator[tuple[str, Hint]]:
    """Yield a hint, with its file, for each line that runs the first matmul of some layers."""
    for profile in profiles:
        by_line = defaultdict(list)
        for layer in profile.layers:
            if layer.file and layer.line:
                by_line[layer.file, layer.line].append(layer)
        for (file, line), layers in by_line.items():
            yield file, Hint(line, _label(layers, profile), "\n\n".join(_detail(layers, profile)))


def _label(layers: Sequence[Layer], profile: Profile) -> str:
    """Return the advice. VS Code cuts a line's hints off after 43 characters."""
    planned, errors = _by_format(layers), _worst_errors(layers)
    if not profile.plan.meets_budget:
        advice = "no plan fits"
    elif len(planned) > 1:
        worst = max(layer.sensitivity.get(layer.recommended, 0) for layer in layers)
        return f"use {' or '.join(map(_name, planned))} ({_effect(worst)})"
    elif (name := layers[0].recommended) == IN_FP32.name:
        advice = "keep float32"
    else:
        return f"use {_name(name)}" + (f" ({_effect(errors[name])})" if name in errors else "")
    narrow = next((name for name in (IN_BF16.name, *errors) if name in errors and name != IN_FP32.name), None)
    return advice + (f" ({_name(narrow)} here {_effect(errors[narrow])})" if narrow else "")


def _detail(layers: Sequence[Layer], profile: Profile) -> Iterator[str]:
    """Yield the paragraphs that explain the advice."""
    for name, each in _by_format(layers).items():
        yield f"The plan for {plain(profile.model)} runs {_layer_names(each)} in {_name(name)}."
    recipe = RECIPES[profile.plan.recipe]
    yield f"Where the plan makes no exception, the model runs {_RECIPES[recipe.kind]} {_name(recipe.scheme.name)}."
    errors = _worst_errors(layers)
    which = "this layer" if len(layers) == 1 else "the most sensitive of these layers"
    figures = ", ".join(f"{_name(name)} {_effect(error)}" for name, error in errors.items() if name != IN_FP32.name)
    if figures:
        yield f"If only {which} changes format: {figures}."
    allowed = f", and {_percent(profile.budget)} is allowed" if math.isfinite(profile.budget) else ""
    whole = f"Error is measured on {plain(profile.judged)}, against a run in float64."
    if math.isfinite(profile.outcome.error):
        whole += f" The whole plan's is {_percent(profile.outcome.error)}{allowed}."
    if not profile.plan.meets_budget:
        yield f"{whole} That plan is not good enough: the report says why."
    else:
        yield f"{whole} Other lines and speed decide the plan too: the report says why, and what to type."
    if IN_TF32.name in errors:
        yield "TF32 is float32 whose matmuls round their inputs to about three digits, which is faster on recent GPUs."


def _by_format(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    planned = defaultdict(list)
    for layer in layers:
        planned[layer.recommended].append(layer)
    return planned


def _worst_errors(layers: Sequence[Layer]) -> dict[str, float]:
    names = dict.fromkeys(name for layer in layers for name in layer.sensitivity)
    return {name: max(layer.sensitivity.get(name, 0) for layer in layers) for name in names}


def _layer_names(layers: Sequence[Layer]) -> str:
    names = [f"layer {layer.name}" if layer.name.isdigit() else plain(layer.name) or "this line" for layer in layers]
    return some(names, _LAYERS_NAMED)


def _name(scheme: str) -> str:
    return _NAMES.get(scheme, scheme)


def _effect(error: float) -> str:
    return f"adds {_percent(error)} error" if math.isfinite(error) else "overflows"


def _percent(share: float) -> str:
    return "<0.001%" if share < 1e-5 else percent(share)
