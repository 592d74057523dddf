"""Lay out the chart of error against speed, with each label put where it covers nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from fplint.domain.results import Profile, Verdict
from fplint.report.profile import words
from fplint.report.profile.html import layers
from fplint.report.profile.html.axes import Linear, Logarithmic


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    def overlap(self, other: "Box") -> float:
        width = min(self.right, other.right) - max(self.left, other.left)
        height = min(self.bottom, other.bottom) - max(self.top, other.top)
        return max(width, 0) * max(height, 0)

    def nearest(self, x: float, y: float) -> tuple[float, float]:
        return min(max(x, self.left), self.right), min(max(y, self.top), self.bottom)


# About as wide as a phone, so that the text is never scaled far from its size.
FRAME = Box(58, 8, 392, 262)
_INFINITE_ROW = 30
_LETTER, _LINE, _MARK = 7.0, 14, 9  # a label's letter and height, and the room around a point
_WAYS = ((1, 0), (-1, 0), (0, 1), (0, -1), *product((1, -1), (1, -1, 0.4, -0.4, 0.2, -0.2)))  # to a label, in turn


@dataclass(frozen=True)
class Point:
    name: str
    verdict: Verdict
    chosen: bool
    x: float
    y: float
    moved: bool = False  # aside, from under a point with another verdict


@dataclass(frozen=True)
class Label:
    point: Point
    box: Box

    @property
    def leader(self) -> tuple[float, float] | None:
        """Return where a line from the point ends, if the label had to go far from it."""
        end = self.box.nearest(self.point.x, self.point.y)
        return end if math.dist(end, (self.point.x, self.point.y)) > 2 * _MARK else None


@dataclass(frozen=True)
class Chart:
    speeds: dict[str, float]  # ticks
    errors: dict[str, float]
    budget: float
    budget_text: str
    labels: list[Label]
    missing: list[str]  # failed, or without a speed


def chart(profile: Profile) -> Chart:
    outcomes = words.outcomes(profile)
    drawn = {name: (each.speedup, each) for name, each in outcomes.items() if each.speedup and not each.failure}
    speed = Linear.covering([0, 1, *(speedup * 1.05 for speedup, _ in drawn.values())])
    limit = layers.limit(profile)
    errors = [each.error for _, each in drawn.values()]
    room = 30 if max(errors, default=0) > limit.error else 1  # for labels above the budget
    error = Logarithmic.covering([limit.error, room * limit.error, *errors])
    infinite = any(not math.isfinite(each.error) for _, each in drawn.values())
    height = FRAME.bottom - FRAME.top - (_INFINITE_ROW if infinite else 0)

    def x(share: float) -> float:
        return round(FRAME.left + share * (FRAME.right - FRAME.left), 1)

    def y(share: float) -> float:
        return round(FRAME.bottom - share * height, 1)

    top_row = FRAME.top + _MARK
    places: dict[tuple[float, float, Verdict], list[str]] = {}
    for name, (speedup, each) in drawn.items():
        level = y(error.at(each.error)) if math.isfinite(each.error) else top_row
        places.setdefault((x(speed.at(speedup)), level, each.verdict), []).append(name)
    points = [
        Point(", ".join(dict.fromkeys(map(words.label, names))), verdict, words.chosen(profile) in names, across, level)
        for (across, level, verdict), names in places.items()
    ]
    budget, budget_text = y(error.at(limit.error)), f"{limit.name} {words.error(limit.error)}"
    taken = [
        Box(FRAME.left, budget - 1, FRAME.right, budget + 1),
        Box(FRAME.left, budget - _LINE - 2, FRAME.left + _LETTER * (len(budget_text) + 1), budget),
    ]
    return Chart(
        speeds={f"{text}x": x(share) for text, share in speed.ticks.items()},
        errors={text: y(share) for text, share in error.ticks.items()} | ({"inf": top_row} if infinite else {}),
        budget=budget,
        budget_text=budget_text,
        labels=_labelled(_apart(points), taken, budget),
        missing=list(dict.fromkeys(words.label(name) for name in outcomes if name not in drawn)),
    )


def _apart(points: Sequence[Point]) -> list[Point]:
    """Place the plan first, and move points aside so that no verdict is hidden under another."""
    placed: list[Point] = []
    for point in sorted(points, key=lambda each: (not each.chosen, each.x)):
        others = [(each.x, each.y) for each in placed if each.verdict != point.verdict]
        while any(math.dist((point.x, point.y), other) < _MARK for other in others):
            point = replace(point, x=point.x + 4, moved=True)
        placed.append(point)
    return placed


def _labelled(points: Sequence[Point], taken: Sequence[Box], budget: float) -> list[Label]:
    """Put each label in turn in the nearest free place, or else in the one where it covers least.

    A label stays on its point's side of the budget, where there is room for it.
    """
    taken = [*taken, *(Box(each.x - _MARK, each.y - _MARK, each.x + _MARK, each.y + _MARK) for each in points)]
    labels = []
    for point in sorted(points, key=lambda each: (not each.chosen, -each.x)):
        box = min(
            _places(point),
            key=lambda place: (sum(map(place.overlap, taken)), (place.top < budget) != (point.y < budget)),
        )
        taken.append(box)
        labels.append(Label(point, box))
    return labels


def _places(point: Point) -> Iterator[Box]:
    width = min(_LETTER * (len(point.name) + 0.5), FRAME.right - FRAME.left)
    for distance in range(_MARK + 2, 190, _LINE):
        for across, down in _WAYS:
            reach = distance / math.hypot(across, down)
            left = point.x + across * reach + (int(across) - 1) * width / 2
            top = point.y + down * reach + (int(down) - 1) * _LINE / 2
            left = min(max(left, FRAME.left + 2), FRAME.right - width)
            if FRAME.top <= top <= FRAME.bottom - _LINE:
                yield Box(left, top, left + width, top + _LINE)
