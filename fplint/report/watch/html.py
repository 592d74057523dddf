"""Render a watched run as a page that needs no other file, with its numbers plotted over the steps."""

import math
from collections.abc import Iterator, Sequence

from fplint.domain.hazards import HAZARDS
from fplint.domain.watching import WatchedRun
from fplint.report.profile.html import templates_in
from fplint.report.profile.html.axes import Linear, Logarithmic
from fplint.report.profile.html.training import Lines
from fplint.report.watch import words

_CHARTS = {
    "headroom": "Headroom: 65,504 over the largest fp16 value",
    "loss_scale": "Loss scale",
    "lost_updates": "Share of 16-bit weights that a step leaves unchanged",
}


def page(run: WatchedRun) -> str:
    template = templates_in(__package__).get_template("run.html")
    return template.render(run=run, said=words, kinds=HAZARDS, charts=dict(_charts(run)))


def _charts(run: WatchedRun) -> Iterator[tuple[str, Lines | None]]:
    for name, title in _CHARTS.items():
        points = [(each.step, value) for each in run.samples if (value := getattr(each, name)) is not None]
        points = [(step, value) for step, value in points if math.isfinite(value)]
        axis = (
            Linear(0, 1, 0.25) if name == "lost_updates" else Logarithmic.covering([1, *(each for _, each in points)])
        )
        yield title, _lines(points, axis, max(run.steps - 1, 1)) if points else None


def _lines(points: Sequence[tuple[int, float]], axis: Linear | Logarithmic, last: int) -> Lines:
    drawn = (f"{100 * step / last:.2f},{100 - 100 * axis.at(value):.2f}" for step, value in (points[0], *points))
    steps = {step: step / last for step in sorted({round(last * quarter / 4) for quarter in range(5)})}
    return Lines(steps, axis.ticks, {"": " ".join(drawn)})
