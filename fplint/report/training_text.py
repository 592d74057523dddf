"""The training part of a profile's text."""

from collections.abc import Iterator, Mapping

from click import style

from fplint.domain.results import Profile
from fplint.domain.training import Curve, TrainingResult
from fplint.report import training_words as words
from fplint.report.profile_words import count, folded, some
from fplint.report.table import paragraph, table

_CURVE_ROWS, _NAMES = 6, 2  # at most
_COLOURS = {"keeps": "green", "slows": "yellow", "stalls": "red"}


def section(profile: Profile, width: int) -> list[str]:
    if (training := profile.training) is None:
        return []
    title, *rest = paragraph(f"Training with {words.setup(training)}", width, rest="  ")
    lines = [style("Training", bold=True) + title.removeprefix("Training"), *rest, *_updates(training, width)]
    remarks = [*map(words.caution, training.cautions)]
    remarks += [words.loss_scaling(training.loss_scaling)] if training.loss_scaling else []
    for remark in (*remarks, words.storage(training)):
        lines += paragraph(remark, width, "  - ")
    lines += [style(f"      {line}", fg="cyan") for line in training.storage.code]
    return [*lines, *_curves(training.curves, width)]


def _updates(training: TrainingResult, width: int) -> Iterator[str]:
    first, last = training.measured_at
    rows = [
        [name, words.share(lost), words.share(min(training.progress[name], 1.0)), words.verdict(training, name)]
        for name, lost in training.lost_updates.items()
    ]
    head, *lines = table([["Weights in", f"Unmoved at steps {first}-{last}", "Progress", ""], *rows], "<>><", width)
    yield style(head, dim=True)
    for line, cells, verdict in zip(lines, rows, training.verdicts.values(), strict=True):
        yield line.removesuffix(cells[-1]) + style(cells[-1], fg=_COLOURS[verdict])
    yield from paragraph(f"{_worst_layers(training)} {words.idle(training)}".strip(), width, "  - ")


def _worst_layers(training: TrainingResult) -> str:
    lost = {layer.name: layer.lost["bf16"] - layer.idle for layer in training.layers}
    worst = max(lost.values())
    names = [name for name in sorted(lost, key=lambda name: -lost[name]) if lost[name] >= worst - 0.05]
    if worst < 0.25 or len(names) == len(lost):
        return ""
    return f"bf16 loses most, up to {words.share(worst)}, in {some(folded(names), _NAMES)}."


def _curves(curves: Mapping[str, Curve], width: int) -> Iterator[str]:
    if not curves:
        return
    steps = max(len(curve.losses) for curve in curves.values())
    shown = sorted({round(row * (steps - 1) / (_CURVE_ROWS - 1)) for row in range(_CURVE_ROWS)}) if steps else []
    rows = [
        [str(step + 1), *(f"{each.losses[step]:#.5g}" if step < len(each.losses) else "-" for each in curves.values())]
        for step in shown
    ]
    yield ""
    yield style("Loss", bold=True) + f" over {count(steps, 'real step')} from one start"
    head, *lines = table([["Step", *map(words.curve_name, curves)], *rows], "<" + ">" * len(curves), width)
    yield style(head, dim=True)
    yield from lines
    for remark in words.curve_remarks(curves):
        yield from paragraph(remark, width, "  - ")
