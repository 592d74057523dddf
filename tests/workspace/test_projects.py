"""Small projects with a bug, each with its correct twins.

In projects/*.txt, `=== title` starts a project and `--- path` a file. Files above the first title are in every project.
`# FP401` marks each finding. `<<bad||good||good>>` gives changes that each make the project clean, and `[[bad||bad]]`
gives other ways to write the bug. A project with no `<<` is clean as it stands. `\\n` in a change is a new line.
"""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from fplint.workspace.answers import ProjectAnswers
from fplint.workspace.checking import check
from fplint.workspace.run import Run
from fplint.workspace.settings import Selection, SettingsFinder
from fplint.workspace.workers import Workers

PRELUDE = "import argparse, copy, torch; from torch import nn; import torch.nn.functional as F\n"
CHOICE = re.compile(r"<<(.*?)>>|\[\[(.*?)\]\]", re.DOTALL)


def versions(text):
    """Yields a label, the text and whether it has the bug: as written, and then with each change alone."""
    choices = list(CHOICE.finditer(text))
    options = {match.start(): (match[1] or match[2]).split("||") for match in choices}

    def written(changes):
        return CHOICE.sub(lambda match: changes.get(match.start(), options[match.start()][0]), text).replace(
            "\\n", "\n"
        )

    has_bug = any(match[1] for match in choices)
    yield "as written", written({}), has_bug
    for match in choices:
        for option in options[match.start()][1:]:
            yield " ".join(option.split())[:60], written({match.start(): option}), has_bug and not match[1]


def projects():
    for path in sorted(Path(__file__).parent.glob("projects/*.txt")):
        common, *blocks = re.split(r"(?m)^=== ", path.read_text(encoding="utf-8"))
        for block in blocks:
            title, _, body = block.partition("\n")
            for label, text, has_bug in versions(common + body):
                _, *parts = re.split(r"(?m)^--- (.*)\n", text)
                files = dict(zip(parts[::2], parts[1::2], strict=True))
                yield pytest.param(files, has_bug, id=f"{path.stem}: {title}: {label}")


def findings(paths):
    """Checks the files as a worker does, but in this process."""
    finder = SettingsFinder(Selection(ignore=("FP101", "FP107")))
    run = Run(finder, Workers(1), pytest.fail)
    answers = ProjectAnswers(finder, run.workers, None, {}, len(paths), {})
    jobs = (replace(run.job(path)[0], data=path.read_bytes()) for path in paths)
    return [(job.name, at.finding.start.row, at.finding.code) for job in jobs for at in check(job, answers).findings]


@pytest.mark.parametrize(("files", "has_bug"), list(projects()))
def test_a_project_gives_exactly_its_findings(project, files, has_bug):
    sources = {name: PRELUDE + text for name, text in files.items() if name.endswith(".py")}
    for name, text in (files | sources).items():
        project.write(name, text)
    marked = [
        (name, row, match[1])
        for name, text in sources.items()
        for row, line in enumerate(text.split("\n"), start=1)
        if (match := re.search(r"# (FP\d+)", line))
    ]
    assert findings([project.root / name for name in sources]) == (marked if has_bug else [])
