import errno
import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import pytest

from fplint.workspace import checking, workers
from fplint.workspace.sources import MAX_SOURCE_BYTES

DEEP = {
    "crashes the parser": "x = f'{" + "a or " * 50_000 + "a}'\n",
    "long sum": "x = " + "1 + " * 50_000 + "1\n",
    "adjacent strings": "x = " + "'a' " * 3000 + "\n",
    "elifs": "if a: pass\n" + "elif a: pass\n" * 3000,
    "brackets": "x = " + "[" * 3000 + "]" * 3000 + "\n",
    "too large": "#" * MAX_SOURCE_BYTES + "\n",
}


@pytest.mark.parametrize("kind", DEEP)
def test_a_file_past_the_limits_is_one_finding_and_the_run_goes_on(project, kind):
    project.write("a.py", "import torch\n" + DEEP[kind])
    project.write("b.py")
    assert [item["code"] for item in project.json("--jobs", "1")] == ["FP003", "FP503"]


def test_an_import_that_crashes_the_parser_does_not_cost_the_importer(project):
    project.write("policy.py", project.POLICY + DEEP["crashes the parser"])
    project.write("train.py", f"{project.TRAIN}y = {project.CALL}\n")
    assert "train.py:9 FP503" in project.found("train.py")


@pytest.mark.parametrize(
    ("content", "code", "cause"),
    [
        (b"x = '\xe9'\n", "FP002", "UTF-8"),
        (b"\n\nx = '\xe9'\n", "FP002", "UTF-8"),
        ("x = 1\n".encode("utf-16"), "FP002", "UTF-8"),
        (b"# coding: klingon\n", "FP002", "klingon"),
        (b"# coding: rot13\n", "FP002", "rot13"),
        (b"x = 1\0\n", "FP001", ""),
    ],
)
def test_bytes_that_are_not_source(project, content, code, cause):
    project.write("a.py", content)
    [item] = project.json()
    assert item["code"] == code
    assert cause in item["message"] + item["help"]


def test_the_newest_syntax_is_checked_on_any_python(project):
    new = 'type A[T = int] = list[T]\ns = f"{d["k"]}", t"{s}"\ntry: pass\nexcept A, B: pass\n'
    project.write("a.py", f"import torch\n{new}y = {project.CALL}\nz = {project.CALL}  # noqa: FP503\n")
    assert project.found() == ["a.py:6 FP503"]


def test_unreadable_files_and_pipes_are_findings(project, monkeypatch):
    read_bytes = Path.read_bytes

    def deny(path):  # file modes do not stop root, who runs many CI jobs
        if path.name == "secret.py":
            raise PermissionError(errno.EACCES, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", deny)
    os.mkfifo("pipe.py")
    project.write("secret.py")
    project.write("z.py")
    assert project.found() == ["pipe.py:1 FP002", "secret.py:1 FP002", "z.py:2 FP503"]


def test_the_number_of_jobs_changes_nothing(project):
    for number in range(12):
        project.write(f"m{number}.py", project.BUG + "x = 1\n" * (300 * (number % 3 == 0)))
    outputs = {project.check("--no-cache", "--jobs", jobs).output for jobs in "124"}
    assert len(outputs) == 1
    assert outputs.pop().count("FP503") == 12


def test_a_closed_pipe_is_quiet(project):
    project.write("a.py")
    reader, writer = os.pipe()
    os.close(reader)
    process = project.start(stdout=writer)
    os.close(writer)
    assert process.communicate()[1] == "1 finding in 1 file; 1 fixable with --fix.\n"
    assert process.returncode == 1


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_to_a_full_disk_is_an_error(project):
    project.write("a.py")
    with Path("/dev/full").open("w") as full:
        process = project.start(stdout=full)
    assert process.communicate()[1] == "fplint: error: cannot write the output: No space left on device\n"
    assert process.returncode == 2


def test_a_full_disk_loses_no_source_and_no_baseline(project, monkeypatch):
    source = project.write("a.py")
    project.check("--write-baseline", "known.json", "--no-cache")
    before = {path: path.read_bytes() for path in project.root.glob("*") if path.is_file()}

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    for args in (["--fix"], ["--write-baseline", "known.json", "--ignore", "FP503"]):
        result = project.check("--no-cache", *args)
        assert result.exit_code == 2
        assert "No space left" in result.stderr
    assert {path: path.read_bytes() for path in project.root.glob("*") if path.is_file()} == before
    assert source.read_text() == project.BUG


def test_ctrl_c_ends_the_run_and_its_workers_quietly(project):
    text = project.BUG + "x = f(1, 2)\n" * 500
    paths = [project.write(f"m{number}.py", text) for number in range(200)]
    # A run in the background of a shell inherits an ignored SIGINT.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = project.start("--fix", "--jobs", "2", start_new_session=True, preexec_fn=listen)
    while process.poll() is None and not (project.root / ".fplint_cache").exists():
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGINT)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    assert {path.read_text() for path in paths} == {text}


def test_a_worker_that_is_killed_costs_only_its_file(project, monkeypatch):
    lint = checking.lint_source
    monkeypatch.setattr(
        checking, "lint_source", lambda text, *a, **k: lint(text, *a, **k) if text else os.kill(os.getpid(), 9)
    )
    project.write("a.py", "")
    project.write("b.py")
    assert project.found("--jobs", "2") == ["a.py:1 FP003", "b.py:2 FP503"]


def test_a_file_that_would_take_for_ever_is_given_up(project, monkeypatch):
    monkeypatch.setattr(workers, "MAX_CPU_SECONDS", 0.05)
    monkeypatch.setattr(checking, "lint_source", lambda *_, **__: sum(range(10**12)))
    project.write("a.py")
    assert project.found() == ["a.py:1 FP003"]


def test_two_runs_at_once_fix_each_file_once(project):
    paths = [project.write(f"m{number}.py") for number in range(30)]
    processes = [project.start("--fix", "--jobs", "1") for _ in range(2)]
    assert [(process.communicate()[0], process.returncode) for process in processes] == [("", 0), ("", 0)]
    assert {path.read_text() for path in paths} == {project.FIXED}
    assert project.found() == []


def test_two_runs_at_once_both_reach_the_baseline(project):
    processes = [project.start(project.write(name).name, "--write-baseline", "known.json") for name in ("a.py", "b.py")]
    assert [(process.communicate()[0], process.returncode) for process in processes] == [("", 0), ("", 0)]
    assert list(json.loads((project.root / "known.json").read_text())["findings"]) == ["a.py", "b.py"]
