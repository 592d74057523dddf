"""Render a watched run as a page that needs no other file, with its numbers plotted over the steps."""

import math
from collections.abc import Iterator

from fplint.domain.hazards import HAZARDS
from fplint.domain.watching import WatchedRun
from fplint.report.profile.html import templates_in
from fplint.report.profile.html.axes import Linear, LineChart, Logarithmic, line_chart
from fplint.report.watch import words

_CHARTS = {
    "headroom": "Headroom: 65,504 over the largest fp16 value",
    "loss_scale": "Loss scale",
    "lost_updates": "Share of 16-bit weights that a step leaves unchanged",
}


def page(run: WatchedRun) -> str:
    template = templates_in(__package__).get_template("run.html")
    return template.render(run=run, said=words, kinds=HAZARDS, charts=dict(_charts(run)))


def _charts(run: WatchedRun) -> Iterator[tuple[str, LineChart | None]]:
    for name, title in _CHARTS.items():
        points = [(each.step, value) for each in run.samples if (value := getattr(each, name)) is not None]
        points = [(step, value) for step, value in points if math.isfinite(value)]
        values = [value for _, value in points]
        axis = Linear(0, 1, 0.25) if name == "lost_updates" else Logarithmic.covering([1, *values])
        yield title, line_chart([points], axis, max(run.steps - 1, 1)) if points else None
