"""Render an experiment on weight updates as text and as JSON."""

import textwrap
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from fplint.domain.updates import Simulation, StorageOutcome

_WIDTH = 80
_PLOT_COLUMNS, _PLOT_ROWS = 13, 7


def updates_text(simulation: Simulation) -> str:
    paragraphs = [
        textwrap.fill(f"{_what_happens(simulation)} {_advice(simulation)}", _WIDTH),
        _table(simulation),
        textwrap.fill(_correction_warning(simulation), _WIDTH, break_on_hyphens=False),
        _plots(simulation.equal),
        textwrap.fill(_legend(simulation), _WIDTH),
    ]
    return "\n\n".join(filter(None, paragraphs))


def updates_json(simulation: Simulation) -> dict[str, Any]:
    experiment = simulation.experiment

    def figures(outcome: StorageOutcome) -> dict[str, float]:
        return {key: getattr(outcome, key) for key in ("progress", "bias", "noise", "clamped")}

    return {
        "schema": 1,
        **asdict(experiment),
        "format": experiment.format.name,
        "weight": simulation.weight,
        "spacing": simulation.spacing,
        "schemes": {
            name: {**figures(outcome), "bytes": outcome.bytes, "noisy": figures(simulation.noisy[name])}
            for name, outcome in simulation.equal.items()
        },
    }


def _what_happens(simulation: Simulation) -> str:
    experiment, progress = simulation.experiment, simulation.equal["nearest"].progress
    start = f"In {experiment.format.name} the spacing at {simulation.weight:g} is {simulation.spacing:.3g}"
    if progress == 0:
        return f"{start}, so a step of {experiment.step:g} is lost: it must exceed {simulation.spacing / 2:.3g}."
    return f"{start}, and steps of {experiment.step:g} rounded to nearest make {progress:.0%} of their progress."


def _advice(simulation: Simulation) -> str:
    """Name the cheapest scheme that works. Stochastic rounding is the noisiest, so name the cheapest quiet one too."""
    keeping = [name for name, outcome in simulation.equal.items() if outcome.keeps_updates]
    keeping = [name for name in keeping if simulation.noisy[name].keeps_updates]
    keeping.sort(key=lambda name: simulation.equal[name].bytes)
    if not keeping:
        return "No scheme keeps steps this small in a run this short."
    if keeping[0] == "nearest":
        return "No other scheme is needed."
    cheapest, *others = (f"{name} ({simulation.equal[name].bytes} bytes)" for name in keeping)
    quieter = f"; with less noise, {others[0]}" if keeping[0] == "stochastic" and others else ""
    return f"The cheapest scheme that keeps the steps is {cheapest}{quieter}."


def _legend(simulation: Simulation) -> str:
    experiment, correction = simulation.experiment, simulation.experiment.correction
    chance = max(outcome.uncertainty for outcome in (*simulation.equal.values(), *simulation.noisy.values()))
    margin = f" (where rounding is stochastic, give or take {2 * chance:.2f})" if chance > 0.025 else ""
    plural = "s" if experiment.steps > 1 else ""
    return (
        f"Emulated over {experiment.steps:,} step{plural}. Progress is movement achieved over "
        f"movement intended{margin}; bias and noise are the mean and the standard deviation of the final error, in "
        f"spacings. A noisy step has a standard deviation of {experiment.noise:g} times its mean. "
        f"ecc: range {correction.range:g}, outer rounding {correction.outer}, inner {correction.inner}."
    )


def _correction_warning(simulation: Simulation) -> str:
    correction, outcome = simulation.experiment.correction, simulation.equal["ecc"]
    if outcome.clamped > 0:
        return (
            f"The correction was clamped in {outcome.clamped:.0%} of the steps: stochastic rounding leaves errors of "
            "up to a whole spacing, a correction of range 0.5 holds only half of one, and what it drops biases the "
            "weight. Use --ecc-outer nearest, or --ecc-range 1."
        )
    if correction.inner == "nearest" and not outcome.keeps_updates:
        quantum = simulation.spacing * correction.range / 127
        return (
            f"The correction counts in units of {quantum:.2g}, and rounding it to nearest errs the same way at every "
            "equal step. Use --ecc-inner stochastic."
        )
    return ""


def _table(simulation: Simulation) -> str:
    def cells(outcome: StorageOutcome) -> str:
        bias, noise = outcome.bias / simulation.spacing, outcome.noise / simulation.spacing
        return f"{outcome.progress:z10.2f}{_short(bias):>7}{_short(noise):>7}{outcome.clamped:8.0%}"

    heading = f"{'progress':>10}{'bias':>7}{'noise':>7}{'clamped':>8}"
    rows = [
        f"{name:11}{outcome.bytes:5}{cells(outcome)}{cells(simulation.noisy[name])}"
        for name, outcome in simulation.equal.items()
    ]
    groups = "".join(f"  {f' {title} steps ':-^30}" for title in ("equal", "noisy"))
    return "\n".join([f"{'':16}{groups}", f"{'scheme':11}{'bytes':>5}{heading * 2}", *rows])


def _short(x: float) -> str:
    return f"{x:z.2f}" if abs(x) < 99 else f"{x:.0f}" if abs(x) < 99_999 else f"{x:.0e}"


def _plots(outcomes: Mapping[str, StorageOutcome]) -> str:
    """Draw one small plot for each scheme, side by side on one scale."""
    values = [value for outcome in outcomes.values() for value in outcome.trajectory]
    low, high = min(0.0, *values), max(1.0, *values)

    def height(value: float) -> int:
        return round((value - low) / (high - low) * (_PLOT_ROWS - 1))

    def line(outcome: StorageOutcome, row: int) -> str:
        times = (column / (_PLOT_COLUMNS - 1) for column in range(_PLOT_COLUMNS))
        points = ((time, outcome.trajectory[round(time * (len(outcome.trajectory) - 1))]) for time in times)
        return "".join("*" if height(held) == row else "." if height(time) == row else " " for time, held in points)

    labels = {_PLOT_ROWS - 1: high, 0: low}
    lines = ["Progress of one weight under equal steps (* held, . intended)"]
    for row in reversed(range(_PLOT_ROWS)):
        label = _short(labels[row]) if row in labels else ""
        lines.append(f"{label:>5}" + "".join(f" |{line(outcome, row)}" for outcome in outcomes.values()))
    lines.append(" " * 5 + "".join(f"  {name:{_PLOT_COLUMNS}}" for name in outcomes))
    return "\n".join(text.rstrip() for text in lines)
