import shutil
import subprocess

import pytest


def checked(project, *args):
    return [line.partition(":")[0] for line in project.found(*args)]


def test_ignore_files_mean_what_they_mean_to_git(project, program):
    git = program("git")
    shutil.rmtree(".git")
    subprocess.run([git, "init", "-q"], check=True)
    project.write(
        ".gitignore", "\ufeffbuild/\r\n/top.py\r\ngen_*.py\r\n!gen_kept.py\r\n!\r\nruns/*\r\n!runs/best/\r\nx\\\n"
    )
    project.write("pkg/.gitignore", "!gen_local.py\ndeep/**/old.py\n")
    project.write("build/.gitignore", "!a.py\n")
    project.write(".git/info/exclude", "mine.py\n")
    names = "top mine gen_a gen_kept build/a pkg/top pkg/build pkg/gen_local pkg/gen_b pkg/deep/a/old pkg/old"
    for name in [*names.split(), "runs/a", "runs/best/a", "runs/last/a"]:
        project.write(f"{name}.py")

    def listed(folder):
        command = [git, "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard", f"{folder}/*.py"]
        return sorted(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())

    assert len(listed(".")) == 6
    assert sorted(checked(project)) == listed(".")
    assert sorted(checked(project, "pkg")) == listed("pkg")


def test_environments_and_editor_files_are_skipped(project):
    for name in ("env/lib/a.py", ".venv/a.py", ".ipynb_checkpoints/a.py", "._a.py", "notes.txt", "dist/a.py"):
        project.write(name)
    project.write("env/pyvenv.cfg", "")
    (project.root / ".#a.py").symlink_to("user@host.123")
    assert checked(project) == ["dist/a.py"]


def test_what_is_named_is_checked_though_ignored(project):
    project.write(".gitignore", "out/\n")
    project.settings('exclude = ["vendor"]')
    for name in ("out/deep/a.py", "vendor/a.py", "script"):
        project.write(name)
    assert checked(project) == []
    assert checked(project, "out/deep", "vendor", "script") == ["out/deep/a.py", "script", "vendor/a.py"]
    assert checked(project, "vendor/a.py") == ["vendor/a.py"]
    assert checked(project, "vendor/a.py", "script", "--force-exclude") == ["script"]


@pytest.mark.parametrize("pattern", ["old", "old/", "./old", "/old", "old/*", "old/**", "**/a.py", "old/a.py"])
def test_ways_to_write_an_exclusion(project, pattern):
    project.settings(f'exclude = ["{pattern}"]')
    project.write("old/a.py")
    project.write("new/b.py")
    assert checked(project) == ["new/b.py"]


def test_a_hook_and_a_walk_agree_under_nested_settings(project):
    project.settings('exclude = ["gen_*.py", "vendor"]')
    project.settings("", "own")
    project.settings("unknown = 1", "vendor")
    names = [project.write(name).as_posix() for name in ("gen_a.py", "own/gen_b.py", "vendor/c.py")]
    assert checked(project) == checked(project, "--force-exclude", *names) == ["own/gen_b.py"]
    assert project.check("--force-exclude", *names).exit_code == 1


def test_symbolic_links_neither_loop_nor_repeat(project):
    project.write("pkg/real.py")
    (project.root / "pkg/up").symlink_to(project.root)
    (project.root / "pkg/zlink.py").symlink_to("real.py")
    (project.root / "self.py").symlink_to("self.py")
    assert project.found(".", "pkg/real.py") == ["pkg/real.py:2 FP503", "self.py:1 FP002"]
