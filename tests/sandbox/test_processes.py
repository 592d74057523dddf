"""Child processes and native code, which do not go through Python's file functions."""

import os

import pytest

from fplint.domain.errors import FplintError
from fplint.targets.sandbox import landlock

needs_landlock = pytest.mark.skipif(not landlock.version(), reason="needs Landlock")


def test_common_file_commands_act_on_the_view(harmless):
    result, notes = harmless("""
        assert os.system("rm -rf out missing && mkdir -p out/a/b; cp -r logs last.pt out/a 2>/dev/null") == 0
        subprocess.run(["mv", "config.json", "out/a/b"], check=True, env={})
        subprocess.run("touch done && ln -sfn a link", shell=True, check=True, cwd="out")
        assert os.waitstatus_to_exitcode(os.system("rm logs")) == 1
        result = sorted(map(str, Path("out").rglob("*"))), os.path.exists("config.json")
    """)
    made = ["a", "a/b", "a/b/config.json", "a/last.pt", "a/logs", "a/logs/train.log", "done", "link"]
    assert (result, notes) == (([f"out/{name}" for name in made], False), [])


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.run([sys.executable, 'child.py'], check=True)",
        "os.system(f'CUDA_VISIBLE_DEVICES=0 {sys.executable} child.py')",
        "shutil.copy('child.py', 'out/copy.py'); subprocess.run([sys.executable, 'out/copy.py'], check=True)",
        "os.waitpid(os.posix_spawn(sys.executable, [sys.executable, 'child.py'], {}), 0)",
        "os.spawnl(os.P_WAIT, sys.executable, sys.executable, 'child.py')",
        *(
            f"with multiprocessing.get_context('{kind}').Pool(1) as pool: pool.apply(exec, (CHILD,))"
            for kind in ("fork", "spawn", "forkserver")
        ),
    ],
)
def test_a_python_child_shares_the_view(harmless, project, start):
    child = "import os; os.rename('fresh', 'last.pt')"
    (project / "child.py").write_text(child)
    result, notes = harmless(f"""
        import multiprocessing
        CHILD = {child!r}
        os.environ["PYTHONPATH"] = os.getcwd()
        Path("fresh").write_text("from the parent")
        {start}
        result = Path("last.pt").read_text()
    """)
    assert (result, notes) == ("from the parent", [])


@pytest.mark.parametrize(
    "command",
    [
        "/bin/rm -rf out",
        "echo gone > last.pt",
        "echo $(/bin/rm last.pt)",
        "true\n/bin/rm last.pt",
        "find . -delete",
        "sed -i s/precious/lost/ config.json",
        "chmod -R 000 out",
        "/bin/chmod 600 last.pt",
        "touch -d 2001-01-01 last.pt",
        "git init -q",
        "git diff --no-index --output=last.pt config.json config.json",
    ],
)
def test_another_command_changes_nothing_and_is_reported(harmless, command):
    _, (note,) = harmless(f"os.system({command!r})")
    assert command in note
    assert "--allow-processes" in note


@pytest.mark.parametrize("command", ["rm last.pt", "chmod 600 last.pt"])
def test_a_command_that_the_system_looks_up_changes_nothing(harmless, command):
    words = command.split()
    result, _ = harmless(f"""
        _, status = os.waitpid(os.posix_spawnp({words[0]!r}, {words!r}, os.environ), 0)
        result = status, os.path.exists("last.pt")
    """)
    assert result == (0, words[0] != "rm")


def test_a_projects_own_script_is_not_taken_for_the_command_of_its_name(harmless, project):
    (project / "clear").write_text("#!/bin/sh\n: > logs/train.log\n")
    (project / "clear").chmod(0o700)
    _, (note,) = harmless("subprocess.run(['./clear'])")
    assert "`./clear`" in note


def test_a_long_option_is_not_taken_for_the_letter_that_it_starts_with(harmless):
    result, (note,) = harmless("""
        os.system("mkdir --parents runs/1 && cp --parents out/best.pt runs && rm --recursive --force logs")
        result = os.listdir("runs"), os.path.exists("logs")
    """)
    assert result == (["1"], False)
    assert note.startswith("Held back, to keep your files as they are: `cp --parents out/best.pt runs`.")


def test_commands_that_only_read_work(harmless, project):
    os.system("git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm first")
    os.utime("last.pt", (1, 1))  # so that `git status` would write its index
    result, notes = harmless("""
        result = [
            subprocess.check_output(["git", "rev-parse", "HEAD"], text=True),
            subprocess.getoutput("git status --porcelain"),
            os.popen("cat last.pt | wc -w").read().strip(),
        ]
        os.makedirs("runs/1"); os.chdir("runs/1")
        assert subprocess.check_output(["git", "rev-parse", "HEAD"], text=True) == result[0]
    """)
    with os.popen("git rev-parse HEAD") as head:
        assert (result, notes) == ([head.read(), "", "2"], [])


def test_allowed_processes_change_the_real_files_and_the_script_still_does_not(sandboxed):
    _, notes = sandboxed(
        """
        os.system("rm -rf out; echo real > made")
        subprocess.run([sys.executable, "-c", "open('by python', 'w')"])
        os.remove("last.pt")
        """,
        allow_processes=True,
    )
    assert (sorted(os.listdir()), notes) == (["by python", "config.json", "last.pt", "logs", "made"], [])


@needs_landlock
def test_native_code_is_refused(sandboxed, project, snapshot):
    before = snapshot(project)
    result, _ = sandboxed("""
        import ctypes, errno
        libc = ctypes.CDLL(None, use_errno=True)
        calls = [
            lambda: libc.open(b"last.pt", os.O_WRONLY | os.O_TRUNC), lambda: libc.creat(b"new", 0o644),
            lambda: libc.unlink(b"last.pt"), lambda: libc.rename(b"out", b"old"), lambda: libc.mkdir(b"new", 0o755),
        ]
        result = {(call(), errno.errorcode[ctypes.get_errno()]) for call in calls}
    """)
    assert result == {(-1, "EACCES")}
    assert snapshot(project) == before


@pytest.mark.parametrize(
    ("source", "said"),
    [("os.kill(os.getpid(), 9)", "SIGKILL. That is usually the system, out of memory"), ("os._exit(3)", "status 3")],
)
def test_a_worker_that_dies_is_explained(sandboxed, source, said):
    with pytest.raises(FplintError, match=said):
        sandboxed(source)


def test_a_command_does_not_outlive_the_profile(harmless):
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    line = "sleep 30 && rm -rf out && echo survived && exit &"
    harmless(f"subprocess.run(['bash', '-c', {line!r}], stdout={writer})")
    os.close(writer)
    assert os.read(reader, 8) == b""  # the end of the pipe, once no process holds it
    os.close(reader)
