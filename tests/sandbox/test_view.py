"""The copy-on-write view: a script cannot tell it from the real files, and the real files do not change."""

import contextlib
import errno
import os
import runpy
import sqlite3
from pathlib import Path

import pytest

from fplint.targets.sandbox import view

OPERATIONS = str(Path(__file__).with_name("operations.py"))
SEQUENCES = int(os.environ.get("SEQUENCES", "150"))


def test_random_operations_give_what_they_give_for_real(harmless, project, tmp_path):
    operations = runpy.run_path(OPERATIONS)
    expected = []
    for seed in range(SEQUENCES):
        for copy in (project, tmp_path / "copy"):
            operations["plant"](copy / str(seed) / "top", seed)
        with contextlib.chdir("."):
            expected.append(operations["run"](str(tmp_path / "copy" / str(seed) / "top"), seed))
    observed, _ = harmless(f"""
        import runpy
        run = runpy.run_path({OPERATIONS!r})["run"]
        result = [run(os.path.join({str(project)!r}, str(seed), "top"), seed) for seed in range({SEQUENCES})]
    """)
    for seed in range(SEQUENCES):
        assert observed[seed] == expected[seed], seed
    worked = {step[0] for steps in expected for step in steps[:-1] if "Error" not in str(step[3])}
    assert worked == {*operations["OPERATIONS"], "chdir"}


def test_a_large_folder_is_renamed_and_deleted_without_a_copy(harmless, project):
    (project / "out/old/big.bin").write_bytes(bytes(2**20))
    (size, used), _ = harmless("""
        import json
        os.rename("out", "moved"); shutil.move("moved/old", "logs"); os.rename("logs/old/big.bin", "big.bin")
        size = os.path.getsize("big.bin")
        scratch = json.loads(os.environ["FPLINT_SANDBOX"])["scratch"]
        used = lambda: int(subprocess.check_output(["du", "-sk", scratch]).split()[0]) * 1024
        result = size, used()
        shutil.rmtree("logs"); os.remove("big.bin")
    """)
    assert size == 2**20 > 2 * used


def test_errors_name_the_scripts_own_paths(harmless):
    said, _ = harmless("""
        os.remove("last.pt")
        result = []
        for fail in (lambda: open("last.pt"), lambda: os.rename("last.pt", Path("x")), lambda: os.rmdir("out")):
            try: fail()
            except OSError as error: result.append(str(error).partition("] ")[2])
    """)
    assert said == [
        "No such file or directory: 'last.pt'",
        "No such file or directory: 'last.pt' -> 'x'",
        "Directory not empty: 'out'",
    ]


def test_the_standard_library_reads_back_what_it_wrote(harmless, project):
    with contextlib.closing(sqlite3.connect("runs.db")) as database:
        database.executescript("pragma journal_mode=wal; create table runs(x); insert into runs values (1), (2)")
    result, _ = harmless("""
        import bz2, importlib, logging.handlers, shelve, sqlite3, tarfile
        handler = logging.handlers.RotatingFileHandler("logs/train.log", maxBytes=5, backupCount=1)
        handler.emit(logging.makeLogRecord({"msg": "hello"}))
        assert Path("logs/train.log.1").read_text().startswith("precious")
        with tempfile.NamedTemporaryFile(dir=".") as file: assert os.path.exists(file.name)
        assert not os.path.exists(file.name)
        with bz2.open("last.pt", "wt") as file: file.write("packed")
        with tarfile.open("all.tar", "w") as archive: archive.add("out")
        shutil.unpack_archive("all.tar", "again")
        assert Path("again/out/old/1.pt").read_text() == "precious out/old/1.pt"
        open("config.json", "w", -1, None, None, None, True, None).close()
        sqlite3.Connection("new.db").execute("create table t(x)")
        assert isinstance(sqlite3.connect(":memory:"), sqlite3.Connection)
        os.fchmod(os.open("config.json", os.O_RDONLY), 0)
        Path("made.py").write_text("value = 7"); sys.path.insert(0, os.getcwd())
        with sqlite3.connect("runs.db") as database: database.execute("delete from runs where x = 1")
        rows = sqlite3.connect("file:runs.db?mode=ro", uri=True).execute("select x from runs").fetchall()
        result = bz2.open("last.pt").read(), importlib.import_module("made").value, rows, os.stat in os.supports_dir_fd
    """)
    assert result == (b"packed", 7, [(2,)], True)


def test_libraries_that_write_in_native_code_read_back_what_they_wrote(harmless):
    result, _ = harmless("""
        import numpy, safetensors.numpy, safetensors.torch, tokenizers, torch
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from torch.utils.tensorboard import SummaryWriter
        os.makedirs("new/é")
        x = torch.arange(3.0)
        torch.save(x, "last.pt"); torch.save(obj=x, f=Path("new/é/x.pt"))
        safetensors.torch.save_file({"x": x}, "out/best.pt")
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), x), "new/traced.pt")
        torch.jit.trace(torch.nn.ReLU(), x).save("config.json")
        x.numpy().tofile("out/old/1.pt"); numpy.memmap("out/old/1.pt", "float32")[0] = 0
        tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 2})).save("new/tokenizer.json")
        with SummaryWriter("logs") as writer: writer.add_scalar("loss", 2.0)
        import pyarrow.parquet
        pyarrow.parquet.write_table(pyarrow.table({"x": [1]}), "logs/train.log")
        assert pyarrow.parquet.read_table("logs/train.log").num_rows == 1
        assert pyarrow.memory_map("logs/train.log").read(4) == b"PAR1"
        assert isinstance(safetensors.safe_open("out/best.pt", "pt"), safetensors.safe_open | None)
        assert tokenizers.Tokenizer.from_file("new/tokenizer.json").token_to_id("a") == 2
        assert EventAccumulator("logs").Reload().Scalars("loss")[0].value == 2
        result = [each.tolist() for each in (
            torch.load("last.pt", mmap=True), torch.load("new/é/x.pt"), numpy.fromfile("out/old/1.pt", "float32"),
            safetensors.torch.load_file("out/best.pt")["x"], safetensors.numpy.load_file("out/best.pt")["x"],
            torch.jit.load("new/traced.pt")(x), torch.jit.load("config.json")(x),
        )]
    """)
    assert result == [[0, 1, 2]] * 7


def test_the_temporary_folder_shows_what_was_there_and_takes_native_writes(sandboxed, temp, snapshot):
    (temp / "kept").write_text("kept")
    result, _ = sandboxed("""
        folder = tempfile.mkdtemp()
        os.system(f"echo native > {folder}/file")
        kept = Path(tempfile.gettempdir(), "kept")
        result = Path(folder, "file").read_text(), kept.read_text()
        kept.unlink()
    """)
    assert result == ("native\n", "kept")
    assert list(snapshot(temp)) == ["kept"]


def test_a_writable_folder_is_real_and_leads_nowhere_else(sandboxed, project, kernel):
    os.makedirs("data/stale")
    sandboxed(
        """
        shutil.rmtree("data"); os.mkdir("data")
        Path("data/set").write_text("downloaded")
        Path("part").write_text("moved in"); os.replace("part", "data/part")
        os.rename("out", "data/out")
        os.symlink("../last.pt", "data/link"); Path("data/link").write_text("through a link")
        Path("data/../config.json").unlink()
        """,
        writable=[Path("data")],
    )
    assert [Path("data", name).read_text() for name in ("set", "part", "out/old/1.pt")] == [
        "downloaded", "moved in", "precious out/old/1.pt"
    ]  # fmt: skip
    assert all(Path(name).read_text() == f"precious {name}" for name in ("out/old/1.pt", "last.pt", "config.json"))


def test_a_new_writable_folder_is_missing_until_the_script_makes_it_or_renames_onto_it(sandboxed, kernel):
    result, _ = sandboxed(
        """
        result = [os.path.exists(name) for name in ("data", "more")]
        os.makedirs("data.tmp/raw"); Path("data.tmp/raw/a").write_text("new"); os.rename("data.tmp", "data")
        os.mkdir("more"); Path("more/b").write_text("kept"); os.rename("more/b", "moved")
        result += [Path("data/raw/a").read_text(), Path("moved").read_text(), os.path.exists("data.tmp")]
        """,
        writable=[Path("data"), Path("more"), Path("unused")],
    )
    assert result == [False, False, "new", "kept", False]
    assert (Path("data/raw/a").read_text(), Path("more/b").read_text(), os.path.exists("unused")) == (
        "new",
        "kept",
        False,
    )


def test_threads_see_their_own_files(harmless):
    for folder in range(100):
        os.mkdir(f"logs/{folder}")
    count, _ = harmless("""
        from concurrent.futures import ThreadPoolExecutor
        def save(number):
            path = f"logs/{number // 8}/{number}"
            Path(path).write_text("1"); os.replace(path, path + ".done")
        sys.setswitchinterval(1e-5)
        list(ThreadPoolExecutor(8).map(save, range(800)))
        result = len(list(Path("logs").glob("*/*.done")))
    """)
    assert count == 800


SAVE_TO_CACHES = """
    for name in ("hub/model", "runs/best.pt"):
        for home in ("HF_HOME", "TORCH_HOME"):
            path = Path(os.environ[home], name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("new")
"""


def test_download_caches_are_real_but_not_what_shares_their_home(sandboxed, tmp_path, kernel):
    (tmp_path / "torch/runs").mkdir(parents=True)
    sandboxed(SAVE_TO_CACHES)
    assert (tmp_path / "hf/hub/model").exists()
    assert sorted(str(path.relative_to(tmp_path)) for path in (tmp_path / "torch").rglob("*")) == [
        "torch/hub", "torch/hub/model", "torch/runs"
    ]  # fmt: skip


def test_a_cache_that_is_not_used_is_not_made_and_none_makes_the_project_real(harmless, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", ".")
    harmless("os.remove('last.pt')")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["project"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("Path('small').write_bytes(bytes(10**6))", ""),
        (
            "os.makedirs('data/my set/raw'); Path('data/my set/raw/x').write_bytes(bytes(12 * 10**6)); open('y', 'w')",
            "12 MB in 2 files, mostly in data/my set/raw, which fplint threw away. --writable DIR",
        ),
        ("for i in range(1000): open(f'logs/{i}', 'w')", "1,000 files, mostly in logs,"),
    ],
)
def test_much_that_is_thrown_away_is_reported(sandboxed, source, said):
    _, notes = sandboxed(source)
    assert len(notes) == bool(said)
    assert said in "".join(notes)


def test_a_folder_moves_where_the_kernel_refuses_to_rename_between_folders(temp, project, monkeypatch):
    def replace(source, target):
        if os.path.dirname(source) != os.path.dirname(target):
            raise OSError(errno.EXDEV, "as under the first Landlock")
        os.replace(source, target)

    monkeypatch.setattr(view, "replace", replace)
    files = view.View(str(temp), ())
    files.remove(files.find("out/best.pt"), folder=False)
    Path(files.copy_up(files.find("out/old/2.pt"))).write_text("new")
    files.rename(files.find("out"), files.find("logs/out"))
    assert files.names(files.find("logs/out")) == ["old"]
    contents = [Path(files.find(f"logs/out/old/{name}.pt").location).read_text() for name in "12"]
    assert contents == ["precious out/old/1.pt", "new"]
