import pytest

from fplint.workspace import cache, checking, rules
from fplint.workspace.neighbours import RecordingNeighbours


@pytest.fixture
def linted(project, monkeypatch):
    """Run `check`, and return the names of the files that were linted and not taken from the cache."""
    log = project.root.parent / "log"
    lint = checking.lint_source

    def logging_lint(*args, filename, **options):
        with log.open("a") as stream:
            print(filename.rpartition("/")[2], file=stream)
        return lint(*args, filename=filename, **options)

    def run(*args):
        log.write_text("")
        project.check(*args)
        return sorted(log.read_text().split())

    monkeypatch.setattr(checking, "lint_source", logging_lint)
    return run


@pytest.mark.parametrize("kind", ["full", "json", "sarif"])
def test_a_cached_run_lints_nothing_and_prints_the_same(project, linted, kind):
    project.write("a.py")
    project.write("b.py", project.HALF)
    project.notebook("c.ipynb", "md:title", project.BUG)
    cold = project.check("--output-format", kind).stdout
    assert linted() == []
    assert project.check("--output-format", kind).stdout == cold


def test_no_cache_neither_reads_nor_writes(project, linted):
    project.write("a.py")
    linted("--no-cache")
    assert not (project.root / ".fplint_cache").exists()
    linted()
    assert linted("--no-cache") == ["a.py"]


def test_a_change_to_the_file_or_the_settings_invalidates(project, linted):
    project.write("a.py")
    project.write("b.py")
    linted()
    project.write("a.py", project.BUG.replace("1 +", "2 +"))
    assert linted() == ["a.py"]
    project.settings('per-file-ignores = { "b.py" = ["FP503"] }')
    assert linted() == ["b.py"]
    assert project.found() == []


def test_a_module_that_appears_changes_or_goes_invalidates_its_importer(project):
    project.write("train.py", project.TRAIN)
    unset = ["train.py:4 FP101"]
    assert project.found("train.py") == unset
    policy = project.write("policy.py", project.POLICY)
    assert project.found("train.py") == []
    project.write("policy.py", "")
    assert project.found("train.py") == unset
    project.write("policy.py", project.POLICY)
    assert project.found("train.py") == []
    policy.unlink()
    assert project.found("train.py") == unset


def test_a_change_to_a_rule_invalidates(project, linted, monkeypatch):
    rules.all_rules()
    rule = project.write("../rules/rule.py", "old")
    monkeypatch.setattr(cache, "rules_folder", lambda: rule.parent)
    monkeypatch.setattr(cache, "_program", cache._program.__wrapped__)
    project.write("a.py")
    assert (linted(), linted()) == (["a.py"], [])
    rule.write_text("new")
    assert linted() == ["a.py"]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"FP503", b"FP504"), bytes.upper]
)
def test_a_corrupt_entry_is_a_miss_and_is_replaced(project, linted, damage):
    project.write("a.py")
    linted()
    [entry] = (project.root / ".fplint_cache").glob("[!.]*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert project.found() == ["a.py:2 FP503"]
    assert linted() == []


def test_a_cache_that_cannot_be_written_is_no_error(project):
    project.write("a.py")
    project.write(".fplint_cache", "a file in its place")
    assert project.found() == ["a.py:2 FP503"]


@pytest.mark.parametrize(
    ("importer", "name", "found"),
    [
        ("scripts/train.py", "helper", "scripts/helper.py"),
        ("scripts/train.py", "top", "top.py"),
        ("scripts/train.py", "pkg.sub.mod", "src/pkg/sub/mod.py"),
        ("scripts/train.py", "pkg", "src/pkg/__init__.py"),
        ("scripts/train.py", "outside", None),
        ("src/pkg/sub/mod.py", ".", "src/pkg/sub/__init__.py"),
        ("src/pkg/sub/mod.py", "..logging", "src/pkg/logging.py"),
        ("src/pkg/sub/mod.py", "." * 99 + "a", None),
        ("src/pkg/main.py", "logging", None),
        ("env/site-packages/own/a.py", "own.b", "env/site-packages/own/b.py"),
        ("env/site-packages/own/a.py", "other", None),
    ],
)
def test_which_module_an_import_means(project, importer, name, found):
    names = "scripts/helper top ../outside src/pkg/__init__ src/pkg/logging src/pkg/sub/__init__ src/pkg/sub/mod"
    for module in [*names.split(), *(f"env/site-packages/{name}" for name in ("own/__init__", "own/b", "other"))]:
        project.write(f"{module}.py", f"{module}.py")
    assert RecordingNeighbours(project.root / importer, None).imported_text(name) == found
