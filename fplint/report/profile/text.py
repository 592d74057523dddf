"""Render a profile on one screen: the answer, the recipes, the plan, what to paste, then the details."""

import linecache
from collections.abc import Callable, Iterator

from click import style

from fplint.domain.blame import Blame
from fplint.domain.gpus import GPUS
from fplint.domain.results import Outcome, Profile
from fplint.domain.schemes import SCHEMES
from fplint.report.plain import plain, quoted
from fplint.report.profile import blame_words, torchao_code, training_text, words
from fplint.report.profile.remarks import remarks
from fplint.report.table import paragraph, table

_LAYERS, _HAZARDS, _INLINE, _NAMES = 5, 4, 6, 4  # at most
_COLOURS = {
    "within budget": "green",
    "over budget": "yellow",
    "low headroom": "yellow",
    "loses updates": "yellow",
    "unsafe": "red",
    "fails": "red",
    "not scored": None,
}


def text(profile: Profile, width: int = 80, saved_as: str | None = None) -> str:
    """Return the report as text. It has colours, which `click.echo` drops off a terminal."""
    sections = (
        _opening(profile, width),
        _recipes(profile, width),
        _plan(profile, width, saved_as),
        training_text.section(profile.training, width) if profile.training else (),
        *(_blame(name, blame, profile, width) for name, blame in blame_words.shown(profile).items()),
        _hazards(profile, width),
        _layers(profile, width),
        _notes(profile, width),
    )
    return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _opening(profile: Profile, width: int) -> Iterator[str]:
    headline = f"{profile.model} on {GPUS[profile.gpu].label}. {words.answer(profile)}"
    yield from (style(line, bold=True) for line in paragraph(headline, width))
    for warning in profile.warnings:
        yield from (style(line, fg="yellow") for line in paragraph(warning, width, "Warning: ", "  "))
    if profile.current:
        yield from paragraph(f"What you run today: {profile.current.setting}.", width, rest="  ")


def _recipes(profile: Profile, width: int) -> Iterator[str]:
    outcomes = words.outcomes(profile)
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
    elif any(each.top1_agreement is not None for each in outcomes.values()):
        columns["Top-1", "same"] = lambda each: "-" if each.top1_agreement is None else f"{each.top1_agreement:.1%}"
        if (profile.reference_metric is None and not words.shows_weights(profile)) or width >= 90:
            columns["KL", ""] = lambda each: words.error(each.kl)
    if profile.reference_metric is not None:
        columns["Your", "metric"] = lambda each: "-" if each.metric is None else f"{each.metric:.3g}"

    def row(name: str, each: Outcome) -> list[str]:
        return [name, *(cell(each) for cell in columns.values()), words.verdict(each, profile.budget)]

    heads = [["Recipe", *(top for top, _ in columns), "Verdict"], ["", *(under for _, under in columns), ""]]
    rows = [row(name, each) for name, each in outcomes.items()]
    lines = table([*heads, *rows], f"<{'>' * len(columns)}<", width + 16)
    yield from (style(line, dim=True) for line in lines[:2])
    for line, cells, each in zip(lines[2:], rows, outcomes.values(), strict=True):
        yield line.removesuffix(cells[-1]) + style(cells[-1], fg=_COLOURS[each.verdict])


def _plan(profile: Profile, width: int, saved_as: str | None) -> Iterator[str]:
    plan = profile.plan
    label = "Plan" if plan.meets_budget or profile.checked else "Closest"
    yield from paragraph(f"{label}: {words.plan_name(plan)}; {words.plan_facts(profile)}", width, rest="  ")
    lines = words.code(profile, saved_as)
    is_torchao = bool(lines and torchao_code.lines(profile))
    if (len(plan.overrides) > _INLINE or saved_as or profile.checked) and not is_torchao:
        for fmt in dict.fromkeys(plan.overrides.values()):
            names = words.folded(layer for layer, its in plan.overrides.items() if its == fmt)
            yield from paragraph(words.some(names, _NAMES), width, f"  {words.overridden_as(fmt)}: ", "    ")
    if is_torchao and saved_as:
        lines.insert(0, f"# Or, with fplint: model = fplint.apply(model, {quoted(saved_as)})")
    elif lines and len(plan.overrides) > _INLINE and plan.meets_budget and not saved_as and not is_torchao:
        lines = words.code(profile, "plan.json")
        lines[lines.index("import fplint")] += "  # run again with --save-plan plan.json first"
    if lines:
        yield ""
        yield from (style(f"    {line}", fg="cyan") for line in lines)


def _blame(name: str, blame: Blame, profile: Profile, width: int) -> Iterator[str]:
    yield style(blame_words.title(name, blame), bold=True)
    for line in blame_words.top_lines(blame.lines):
        source = plain(linecache.getline(line.file or "", line.line or 0).strip())
        head = f"{line.share:>6.0%}  {words.place(line.file, line.line) or blame_words.layer(line)}"
        room = max(width - len(head) - 2, 16)
        source = source if len(source) <= room else source[: room - 3] + "..."
        yield plain(head) + (f"  {style(source, fg='cyan')}" if source else "")
        yield from paragraph(blame_words.explanation(line), width, " " * 8, " " * 8)
    for sentence in filter(None, (*blame.notes, blame_words.repair(name, blame, profile))):
        yield from paragraph(sentence, width, "  ", "    ")


def _hazards(profile: Profile, width: int) -> Iterator[str]:
    groups = words.hazards_by_line(profile)
    if groups:
        more = f" ({_HAZARDS} of {len(groups)}; --output-format concise lists all)" if len(groups) > _HAZARDS else ""
        yield style("Hazards", bold=True) + more
    for worst, *others in groups[:_HAZARDS]:
        layers = words.some(words.folded(hazard.layer for hazard in (worst, *others)), _NAMES)
        parts = (worst.code, words.place(worst.file, worst.line), words.hazard_sentence(worst, layers))
        yield from paragraph(" ".join(filter(None, parts)), width, "  ", "    ")


def _layers(profile: Profile, width: int) -> Iterator[str]:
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
            layer.recommended,
            words.place(layer.file, layer.line),
        ]
        for layer in shown
    ]
    rows = [row[:columns] for row in (["Layer", *formats, "Plan", "Source"], *rows)]
    head, *lines = table(rows, f"<{'>' * len(formats)}<<"[:columns], width)
    yield style(head, dim=True)
    yield from lines


def _notes(profile: Profile, width: int) -> Iterator[str]:
    for remark in (words.basis(profile), *remarks(profile)):
        yield from (style(line, dim=True) for line in paragraph(remark, width, "- "))
