"""fplint's own outputs replace no source file and no input."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from fplint.cli import main


@pytest.mark.parametrize(
    "command",
    [
        "profile model.py -o model.py",
        "profile model.py -o __init__.py",
        "profile model.py --save-plan link",
        "profile model.py --weights last.pt -o ./out/../last.pt",
        "profile model.py --inputs last.pt --save-plan last.pt",
        "profile model.py --check config.json --save-plan config.json",
        "profile model.py --weights out -o out/best.pt",
        "profile . -o config.json",
        "profile model.py -o config.json -- --config=config.json",
        "profile model.py -o new.json --save-plan new.json",
        "check . --write-baseline __init__.py",
        "check . --write-baseline link",
        "check script --write-baseline script",
    ],
)
def test_an_output_that_would_replace_source_or_an_input_is_refused(project, snapshot, command):
    Path("model.py").write_text("import torch\nmodel = torch.nn.Linear(4, 4)\n")
    for name in ("__init__.py", "script"):
        Path(name).touch()
    Path("link").symlink_to("__init__.py")
    before = snapshot(project)
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert (result.exit_code, "would replace" in result.stderr or "both name" in result.stderr) == (2, True)
    assert snapshot(project) == before


def test_a_pipe_and_an_open_file_are_written_to(project):
    Path("model.py").write_text("import torch\nmodel = torch.nn.Linear(4, 4)\n")
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    for command in ("check . --no-cache --write-baseline pipe", "profile model.py --save-plan pipe -o /dev/stdout"):
        with open("logs/train.log", "a") as log:
            subprocess.run([sys.executable, "-m", "fplint", *command.split()], stdout=log, check=True, timeout=120)
        assert json.loads(os.read(reader, 2**16))["schema"] == 1
    os.close(reader)
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)
    assert Path("logs/train.log").read_text().startswith("precious logs/train.logLinear")
