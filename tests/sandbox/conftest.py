import os
import textwrap
from functools import partial
from pathlib import Path

import pytest

from fplint.targets.sandbox import landlock
from fplint.targets.sandbox.supervisor import run_sandboxed


def _snapshot(root):
    """Every name under a folder, with its mode, time and contents."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in (*folders, *files)):
            status = path.lstat()
            contents = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path.relative_to(root))] = (status.st_mode, status.st_mtime_ns, contents)
    return found


@pytest.fixture
def snapshot():
    return _snapshot


@pytest.fixture
def temp(tmp_path_factory, monkeypatch):
    """The system's temporary folder."""
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def project(tmp_path, temp, monkeypatch):
    """The current folder, holding what an earlier run left. The caches are beside it."""
    root = tmp_path / "project"
    for name in ("out/best.pt", "out/old/1.pt", "logs/train.log", "last.pt", "config.json"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"precious {name}")
    monkeypatch.chdir(root)
    for variable, name in (("HF_HOME", "hf"), ("TORCH_HOME", "torch")):
        monkeypatch.setenv(variable, str(tmp_path / name))
    return root


@pytest.fixture(params=["landlock", "portable"])
def kernel(request, monkeypatch):
    """Runs a test with the kernel behind the view, and as on a system that has only the view."""
    if request.param == "portable":
        monkeypatch.setattr(landlock, "version", lambda: 0)
    elif not landlock.version():
        pytest.skip("needs Landlock")
    return request.param


@pytest.fixture
def sandboxed(project):
    """Runs source code in a sandbox. Returns its variable `result`, and the notes for the user."""

    def run(source, **options):
        imports = "import os, shutil, subprocess, sys, tempfile\nfrom pathlib import Path\nresult = None\n"
        job = partial(
            eval, "exec(source, scope) or scope['result']", {"source": imports + textwrap.dedent(source), "scope": {}}
        )
        return run_sandboxed(job, **options)

    return run


@pytest.fixture
def harmless(sandboxed, project, temp, kernel):
    """Like `sandboxed`, and checks that the project is unchanged and the scratch folder is gone."""

    def run(source, **options):
        before = _snapshot(project)
        outcome = sandboxed(source, **options)
        assert _snapshot(project) == before
        assert not list(temp.iterdir())
        return outcome

    return run
