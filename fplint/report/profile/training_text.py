"""Render the training part of a profile's text."""

from collections.abc import Iterator, Mapping

from click import style

from fplint.domain.training import Curve, TrainingResult
from fplint.domain.wording import count, some
from fplint.report.profile import training_words as words
from fplint.report.profile.words import folded
from fplint.report.table import paragraph, table

_CURVE_ROWS, _NAMES = 6, 2  # at most
_TITLE = "Training in 16 bits"
_STANDS_OUT = 0.1  # a layer's share of lost updates, over the model's
_COLOURS = {"keeps": "green", "slows": "yellow", "stalls": "red", "breaks": "red"}


def section(training: TrainingResult, width: int) -> list[str]:
    title, *rest = paragraph(f"{_TITLE}, with {words.setup(training)}", width, rest="  ")
    lines = [style(_TITLE, bold=True) + title.removeprefix(_TITLE), *rest, *_updates(training)]
    scaling = words.loss_scaling(training.loss_scaling) if training.loss_scaling else ""
    about_updates = f"{_worst_layers(training)} {words.idle(training)}".strip()
    for remark in (about_updates, words.cautions(training), scaling, words.storage(training)):
        lines += paragraph(remark, width, "  - ")
    lines += [style(f"      {line}", fg="cyan") for line in training.storage.code]
    return [*lines, *([""] if training.curves else []), *curves(training.curves, width)]


def _updates(training: TrainingResult) -> Iterator[str]:
    for name, lost in training.lost_updates.items():
        verdict = style(words.verdict(training, name), fg=_COLOURS[training.verdicts[name]])
        progress = words.share(min(training.progress[name], 1.0))
        figures = f": a step misses {words.share(lost)}; they get {progress} of the way"
        yield f"  {name} weights {verdict}{' at the first step' if training.verdicts[name] == 'breaks' else figures}"


def _worst_layers(training: TrainingResult) -> str:
    """Name the layers that lose the most updates, if some stand out."""
    fmt = training.storage.format
    lost = {layer.name: layer.lost[fmt] - layer.idle for layer in training.layers}
    worst = max(lost.values())
    if worst < training.lost_updates[fmt] - training.idle + _STANDS_OUT:
        return ""
    names = [name for name in sorted(lost, key=lambda name: -lost[name]) if lost[name] >= worst - _STANDS_OUT / 2]
    which = "layer" if len(names) == 1 else "layers"
    return f"{fmt} loses most, up to {words.share(worst)}, in {which} {some(folded(names), _NAMES)}."


def curves(curves: Mapping[str, Curve], width: int) -> Iterator[str]:
    if not curves:
        return
    steps = words.steps(curves)
    shown = sorted({round(row * (steps - 1) / (_CURVE_ROWS - 1)) for row in range(_CURVE_ROWS)}) if steps else []
    rows = [
        [str(step + 1), *(f"{each.losses[step]:#.5g}" if step < len(each.losses) else "-" for each in curves.values())]
        for step in shown
    ]
    rows += [["vs FP64", *("-" if gap is None else f"{gap:+z.2%}" for gap in words.curve_gaps(curves).values())]]
    yield style("Loss", bold=True) + f" over {count(steps, 'real step')} from one start"
    head, *lines = table([["Step", *map(words.curve_name, curves)], *rows], "<" + ">" * len(curves), width)
    yield style(head, dim=True)
    yield from lines
    for remark in words.curve_remarks(curves):
        yield from paragraph(remark, width, "  - ")
