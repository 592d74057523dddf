"""Render a profile for a terminal: the answers, what to paste, and then as much of the causes as fits one screen."""

import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from click import style

from fplint.domain.blame import Blame, Line
from fplint.domain.gpus import GPUS
from fplint.domain.hazards import Hazard
from fplint.domain.results import Profile
from fplint.domain.wording import count, some
from fplint.report.plain import plain, quoted
from fplint.report.profile import answers, blame_words, remarks, snippets, tables, torchao_code, training_text, words
from fplint.report.table import paragraph

SCREEN = 30  # lines
_INLINE, _NAMES, _HAZARDS = 4, 4, 8  # at most


def text(profile: Profile, width: int = 80, saved_as: str | None = None, *, verbose: bool = False) -> str:
    """Return the report as text. It has colours, which `click.echo` drops off a terminal."""
    found = answers.answers(profile)
    code = _code(profile, width, saved_as) if found.needs_code else ()
    top = _joined([_opening(profile, found, width), code, _why(profile, found, width)])
    rest = _everything(profile, width) if verbose else _on_one_screen(profile, found, width, SCREEN - len(top) - 1)
    return "\n".join(_joined([top, *rest])) + "\n"


def _joined(sections: Iterable[Iterable[str]]) -> list[str]:
    return [line for section in map(list, sections) if section for line in ("", *section)][1:]


def _opening(profile: Profile, found: answers.Answers, width: int) -> Iterator[str]:
    yield from paragraph(f"{profile.model} on {GPUS[profile.gpu].label}: {answers.scope(profile)}.", width)
    yield ""
    colour = {True: "red", False: "green", None: None}[found.is_broken]
    yield from (style(line, fg=colour, bold=True) for line in paragraph(found.today, width))
    yield from (style(line, bold=True) for line in paragraph(found.advice, width))


def _code(profile: Profile, width: int, saved_as: str | None) -> Iterator[str]:
    plan, lines = profile.plan, snippets.code(profile, saved_as)
    if lines and torchao_code.lines(profile):
        if saved_as:
            lines.insert(0, f"# Or, with fplint: model = fplint.apply(model, {quoted(saved_as)})")
    elif "import fplint" in lines and (saved_as or len(plan.overrides) > _INLINE):
        lines = snippets.code(profile, saved_as or "plan.json")
        if not saved_as:
            lines[lines.index("import fplint")] += "  # run again with --save-plan plan.json first"
        lines += [line for each in words.overrides(plan, _NAMES) for line in paragraph(each, width - 4, "# ", "#   ")]
    return (style(f"    {line}", fg="cyan") for line in lines)


def _why(profile: Profile, found: answers.Answers, width: int) -> Iterator[str]:
    for question, answer in found.training.items():
        yield from paragraph(f"{question} {answer}", width, rest="  ")
    for sentences in found.why:
        yield from paragraph(sentences, width)
    warning = paragraph(" ".join(profile.warnings), width, "Warning: ", "  ")
    yield from (style(line, fg="yellow") for line in warning)


def _everything(profile: Profile, width: int) -> list[Iterable[str]]:
    blames, groups = blame_words.shown(profile.blame), words.hazards_by_line(profile.hazards)
    return [
        *(_blame(name, each, blame_words.top_lines(each.lines), profile, width) for name, each in blames.items()),
        _hazards(groups, _HAZARDS, width),
        tables.recipes(profile, words.outcomes(profile), width, has_key=True),
        training_text.section(profile.training, width) if profile.training else (),
        tables.layers(profile, width),
        _notes([*remarks.notes(profile), *remarks.details(profile)], width),
    ]


class _Section(NamedTuple):
    """Describes a section that can be shown in part, when the screen has no room for all of it."""

    render: Callable[[int], Iterable[str]]  # this many of its items
    items: int
    is_asked: bool = False


def _on_one_screen(profile: Profile, found: answers.Answers, width: int, room: int) -> list[Iterable[str]]:
    """Return what an option asked for, and why the program is broken. Then add items in turn while there is room."""
    blames, hazards = answers.causes(profile)
    groups, notes = words.hazards_by_line(hazards), remarks.notes(profile)

    def blamed(name: str) -> _Section:
        lines = blame_words.top_lines(blames[name].lines)
        is_asked = name == profile.explained
        return _Section(
            lambda count: _blame(name, blames[name], lines[:count], profile, width), len(lines) or 1, is_asked
        )

    own = [name for name in blames if answers.precedes_hazards(name, profile)]
    parts = [
        *map(blamed, own),
        _Section(lambda count: _hazards(groups[:count], count, width), len(groups)),
        *(blamed(name) for name in blames if name not in own),
        _Section(lambda count: _notes(notes[:count], width), len(notes), bool(profile.asked or profile.scoring)),
    ]
    is_fine = profile.plan.meets_budget and not found.is_broken  # then any cause can wait
    first = None if is_fine else next((part for part in parts if part.items), None)
    counts = [part.items if part.is_asked else int(part is first) for part in parts]

    def sections() -> list[Iterable[str]]:
        return [part.render(count) if count else () for part, count in zip(parts, counts, strict=True)]

    for _ in range(max(part.items for part in parts)):
        for place, part in enumerate(parts):
            if counts[place] < part.items:
                counts[place] += 1
                if len(_joined(sections())) + 2 > room:  # the last line, and a blank one
                    counts[place] -= 1
    left = len(groups) + len(notes) - counts[len(own)] - counts[-1]
    more = f"{count(left, 'more note')}, " if left else ""
    return [
        tables.recipes(profile, answers.asked_rows(profile), width, has_key=False),
        training_text.curves(answers.own_curves(profile), width),
        *sections(),
        [style(f"--verbose shows {more}every setting that was tried, and the layers.", dim=True)],
    ]


def _blame(name: str, blame: Blame, lines: Sequence[Line], profile: Profile, width: int) -> Iterator[str]:
    yield style(blame_words.title(name, blame), bold=True)
    for line in lines:
        source = plain(linecache.getline(line.file or "", line.line or 0).strip())
        head = f"{line.share:>6.0%}  {words.place(line.file, line.line) or blame_words.layer(line)}"
        room = max(width - len(head) - 2, 16)
        source = source if len(source) <= room else source[: room - 3] + "..."
        yield plain(head) + (f"  {style(source, fg='cyan')}" if source else "")
        yield from paragraph(blame_words.explanation(line), width, " " * 8, " " * 8)
    for sentence in filter(None, (*blame.notes, blame_words.repair(name, blame, profile))):
        yield from paragraph(sentence, width, "  ", "    ")


def _hazards(groups: Sequence[Sequence[Hazard]], most: int, width: int) -> Iterator[str]:
    for group in groups[:most]:
        worst, layers = group[0], words.folded(hazard.layer for hazard in group if hazard.layer)
        where = ", in ".join(filter(None, (words.place(worst.file, worst.line), some(layers, _NAMES))))
        sentence = f"Under {words.under(worst)}, at {where or 'the root'}: {worst.message} ({worst.code})."
        yield from paragraph(sentence, width, rest="  ")
    if len(groups) > most:
        yield f"--output-format concise lists {count(len(groups) - most, 'more place')}."


def _notes(notes: Iterable[str], width: int) -> Iterator[str]:
    return (style(line, dim=True) for note in notes for line in paragraph(note, width, "- "))
