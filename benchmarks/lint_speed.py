"""The linter's speed beside its floor and its peers, as ratios within one run.

    python benchmarks/lint_speed.py [--torchfix ENV/bin/torchfix] [--limit MODELS] [--repeats N]

The project is the installed Transformers, which has evidence of half precision. For a project without any, the words
that spell it are replaced by others of the same length. Every time is that of a whole process with its workers: CPU
time, except for --jobs, where only wall time can show a gain.
"""

import argparse
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import distribution, version
from pathlib import Path

CHECK = [sys.executable, "-m", "fplint", "check", "--output-format", "concise"]
PARSE = "import sys, libcst\nfor name in sys.argv[1:]: libcst.parse_module(open(name, 'rb').read())"
HALF_WORDS = re.compile(rb"(?i)(?<=float)16|(?<=fp)16|(?<=bf)16|half|autocast|(?<![a-z])amp(?![a-z])|mixed_pre|Scaler")


@dataclass(frozen=True)
class Timing:
    cpu: float
    wall: float
    output: bytes


def measure(command: list[str], repeats: int) -> Timing:
    """Returns the least of several runs, which is the one that was disturbed least."""
    runs = []
    for _ in range(repeats):
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        run = subprocess.run(command, capture_output=True)
        wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        if run.returncode > 1 or b"Traceback" in run.stderr or b" FP004 " in run.stdout:
            sys.exit(f"{command[:4]} failed:\n{run.stdout.decode()[-2000:]}{run.stderr.decode()[-2000:]}")
        runs.append(Timing(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, wall, run.stdout))
    return Timing(min(run.cpu for run in runs), min(run.wall for run in runs), runs[0].output)


def row(what: str, numerator: float, denominator: float, target: str = "") -> None:
    print(
        f"{what:<48}{numerator:>9.2f} s /{denominator:>7.2f} s ={numerator / denominator:>7.2f}x   {target}", flush=True
    )


def count_lines(path: Path) -> int:
    return path.read_bytes().count(b"\n")


def modeling_files(package: Path) -> list[Path]:
    return sorted(package.glob("models/*/modeling_*.py"))


def nearest_in_length(files: list[Path], lines: int) -> Path:
    return min(files, key=lambda path: abs(count_lines(path) - lines))


def parsing(package: Path, repeats: int) -> Timing:
    return measure([sys.executable, "-c", PARSE, *map(str, package.rglob("*.py"))], repeats)


def with_scenarios(package: Path, torchfix: str | None, repeats: int) -> None:
    check = [*CHECK, str(package)]
    cold, parser = measure([*check, "--no-cache", "--jobs", "1"], repeats), parsing(package, repeats)
    row("cold lint with scenarios / libcst's parser", cold.cpu, parser.cpu, "target: at most 3")
    every = measure([*check, "--no-cache", "--jobs", "1", "--select", "ALL"], repeats)
    row("the same with all rules", every.cpu, parser.cpu)
    if torchfix:
        peer = measure([torchfix, "--select", "ALL", "--jobs", "1", str(package)], 1)
        row("TorchFix / cold lint", peer.cpu, cold.cpu, "target: at least 10")
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "ALL", "-q", "--statistics"]
    row("cold lint / Ruff with all of its rules", cold.cpu, measure([*ruff, str(package)], repeats).cpu)

    two = measure([*check, "--jobs", "2"], 1)  # which fills the cache
    row("one job / two jobs (wall time)", cold.wall, two.wall, "target: at least 1.6")
    cached = measure([*check, "--jobs", "1"], max(repeats, 3))
    row("cold lint / cached", cold.cpu, cached.cpu, "target: at least 20")
    if not cold.output == two.output == cached.output:
        sys.exit("one job, two jobs and the cache gave different findings")


def without_scenarios(package: Path, repeats: int) -> None:
    for path in package.rglob("*.py"):
        path.write_bytes(
            HALF_WORDS.sub(lambda word: b"32" if word[0] == b"16" else b"z" + word[0][:0:-1], path.read_bytes())
        )
    cold = measure([*CHECK, str(package), "--no-cache", "--jobs", "1"], repeats)
    row("cold lint without scenarios / libcst's parser", cold.cpu, parsing(package, repeats).cpu, "target: at most 2")


def changed_files(package: Path) -> None:
    """Changes files of several sizes in turn, with the cache warm."""
    floor = measure([sys.executable, "-c", "import libcst"], 10)
    files = sorted(modeling_files(package), key=count_lines)
    for share in (0.25, 0.5, 0.75):
        path = files[int(share * len(files))]
        for what, target in (("that file", path), ("the project", package)):
            times = []
            for _ in range(3):
                path.write_bytes(path.read_bytes() + b"changed = 1\n")
                times.append(measure([*CHECK, str(target)], 1).cpu)
            goal = "target: at most 4" if target is path else ""
            row(f"{count_lines(path)} lines changed, {what} / import libcst", min(times), floor.cpu, goal)


def one_file(files: list[Path]) -> None:
    """Checks files that are alone in their projects."""
    small = Path(tempfile.mkdtemp(dir="."), "model.py")
    shutil.copy(nearest_in_length(files, 300), small)
    small.with_name("pyproject.toml").touch()
    floor = measure([sys.executable, "-c", "import libcst"], 10)
    whole = measure([*CHECK, "--no-cache", str(small)], 10)
    row(f"one file of {count_lines(small)} lines / import libcst", whole.cpu, floor.cpu, "target: at most 2.5")

    # Start-up is taken off both, or it would flatter the ratio.
    base = nearest_in_length(files, 2000)
    times = []
    for copies in (0, 1, 10):
        small.write_bytes(base.read_bytes() * copies)
        times.append(measure([*CHECK, "--no-cache", str(small)], 5).cpu)
    empty, once, tenfold = times
    row(f"ten times {count_lines(base)} lines in one file / once", tenfold - empty, once - empty, "target: at most 12")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torchfix", type=os.path.abspath, help="its program, in an environment of its own")
    parser.add_argument("--limit", type=int, help="keep this many of its models, evenly spaced")
    parser.add_argument("--repeats", type=int, default=1, help="runs over the corpus; TorchFix always runs once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # A copy of the whole package, so that imports resolve as they do in a checkout.
        package = Path(scratch, "transformers")
        installed = str(distribution("transformers").locate_file("transformers"))
        shutil.copytree(installed, package, ignore=shutil.ignore_patterns("__pycache__"))
        os.chdir(scratch)
        Path("pyproject.toml").touch()
        os.environ["FPLINT_CACHE_DIR"] = str(Path(scratch, "cache"))
        # pip compiles what it installs, but not a checkout: let a first run write fplint's bytecode.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        measure([*CHECK, str(package / "__init__.py")], 1)
        models = sorted({path.parent for path in modeling_files(package)})
        count = min(options.limit or len(models), len(models))
        for folder in set(models) - {models[index * len(models) // count] for index in range(count)}:
            shutil.rmtree(folder)
        files = list(package.rglob("*.py"))
        size = f"{len(files):,} files, {sum(map(count_lines, files)):,} lines"
        print(f"{size} of Transformers {version('transformers')}; libcst {version('libcst')}")
        with_scenarios(package, options.torchfix, options.repeats)
        changed_files(package)
        one_file(modeling_files(package))
        without_scenarios(package, options.repeats)


if __name__ == "__main__":
    main()
