"""Render a profile's tables of recipes and layers for a terminal."""

from collections.abc import Callable, Iterator, Mapping

from click import style

from fplint.domain.results import Outcome, Profile
from fplint.domain.schemes import SCHEMES
from fplint.report.profile import words
from fplint.report.table import paragraph, table

_LAYERS = 5  # at most
_COLOURS = {
    "within budget": "green",
    "over budget": "yellow",
    "low headroom": "yellow",
    "loses updates": "yellow",
    "unsafe": "red",
    "fails": "red",
    "not scored": None,
}


def recipes(profile: Profile, outcomes: Mapping[str, Outcome], width: int, *, has_key: bool) -> Iterator[str]:
    """Yield the table of settings. Without `has_key`, the legend is left out, and so are the columns that need it."""
    if not outcomes:
        return
    native = profile.execution == "native"
    columns: dict[tuple[str, str], Callable[[Outcome], str]] = {
        ("Error", "measured" if native else "emulated"): lambda each: words.error(None if each.failure else each.error),
        ("Speed", "timed" if profile.is_timed else "est."): lambda each: words.times(each.speedup),
        ("Memory", "est."): lambda each: words.times(words.memory(each, profile)),
    }
    if words.shows_weights(profile):
        columns["Weights", ""] = lambda each: words.size(each.weight_bytes)
    if profile.scoring:
        columns["Score", ""] = lambda each: words.score(each.score)
    elif has_key and any(each.top1_agreement is not None for each in outcomes.values()):
        columns["Top-1", "same"] = lambda each: "-" if each.top1_agreement is None else f"{each.top1_agreement:.1%}"
        if (profile.reference_metric is None and not words.shows_weights(profile)) or width >= 90:
            columns["KL", ""] = lambda each: words.error(each.kl)
    if profile.reference_metric is not None:
        columns["Your", "metric"] = lambda each: "-" if each.metric is None else f"{each.metric:.3g}"

    def row(name: str, each: Outcome) -> list[str]:
        return [words.row_label(name), *(cell(each) for cell in columns.values()), words.verdict(each, profile.budget)]

    heads = [["Setting", *(top for top, _ in columns), "Verdict"], ["", *(under for _, under in columns), ""]]
    rows = [row(name, each) for name, each in outcomes.items()]
    lines = table([*heads, *rows], f"<{'>' * len(columns)}<", width + 16)
    yield from (style(line, dim=True) for line in lines[:2])
    for line, cells, each in zip(lines[2:], rows, outcomes.values(), strict=True):
        yield line.removesuffix(cells[-1]) + style(cells[-1], fg=_COLOURS[each.verdict])
    if has_key:
        key = words.key(profile, [top for top, _ in columns])
        yield from (style(line, dim=True) for line in paragraph(key, width, "  "))


def layers(profile: Profile, width: int) -> Iterator[str]:
    shown = words.by_sensitivity(profile)[:_LAYERS]
    if not shown:
        return
    formats = [name for name in words.formats(profile) if name != "fp32"] or ["fp32"]
    title = style("Most sensitive layers", bold=True)
    yield f"{title} ({len(shown)} of {len(profile.layers)}): the error if that layer alone uses a format"
    columns = len(formats) + (2 if any(SCHEMES[name].is_low_bit for name in formats) else 3)  # their names are long
    rows = [
        [
            words.layer_name(layer.name),
            *(words.error(layer.sensitivity.get(name)) for name in formats),
            words.format_label(layer.recommended),
            words.place(layer.file, layer.line),
        ]
        for layer in shown
    ]
    rows = [row[:columns] for row in (["Layer", *map(words.format_label, formats), "Plan", "Source"], *rows)]
    head, *lines = table(rows, f"<{'>' * len(formats)}<<"[:columns], width)
    yield style(head, dim=True)
    yield from lines
