"""The linter's speed beside its floor and its peers, as ratios within one run.

    python benchmarks/lint_speed.py [--torchfix ENV/bin/torchfix] [--limit FILES] [--repeats N]

The corpus is the modeling files of the installed Transformers. Every time is that of a whole process with its
workers: CPU time, except for --jobs, where only wall time can show a gain.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import distribution, version
from pathlib import Path

CHECK = [sys.executable, "-m", "fplint", "check", "--select", "ALL", "--output-format", "concise"]
PARSE = "import sys, libcst\nfor name in sys.argv[1:]: libcst.parse_module(open(name, 'rb').read())"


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


def whole_corpus(files: list[str], torchfix: str | None, repeats: int) -> None:
    cold = measure([*CHECK, "--no-cache", "--jobs", "1", *files], repeats)
    parser = measure([sys.executable, "-c", PARSE, *files], repeats)
    row("cold lint / libcst's parser alone", cold.cpu, parser.cpu, "target: at most 2")
    if torchfix:
        peer = measure([torchfix, "--select", "ALL", "--jobs", "1", *files], 1)
        row("TorchFix / cold lint", peer.cpu, cold.cpu, "target: at least 10")
    ruff = measure(
        [
            sys.executable,
            "-m",
            "ruff",
            "check",
            "--isolated",
            "--no-cache",
            "--select",
            "ALL",
            "-q",
            "--statistics",
            *files,
        ],
        repeats,
    )
    row("cold lint / Ruff with all of its rules", cold.cpu, ruff.cpu)

    two = measure([*CHECK, "--no-cache", "--jobs", "2", *files], repeats)
    row("one job / two jobs (wall time)", cold.wall, two.wall, "target: at least 1.6")
    measure([*CHECK, *files], 1)
    cached = measure([*CHECK, "--jobs", "1", *files], max(repeats, 3))
    row("cold lint / cached", cold.cpu, cached.cpu, "target: at least 20")
    if not cold.output == two.output == cached.output:
        sys.exit("one job, two jobs and the cache gave different findings")


def one_file(files: list[Path]) -> None:
    small = nearest_in_length(files, 300)
    floor = measure([sys.executable, "-c", "import libcst"], 10)
    whole = measure([*CHECK, "--no-cache", str(small)], 10)
    row(f"one file of {count_lines(small)} lines / import libcst", whole.cpu, floor.cpu, "target: at most 2.5")

    # Start-up is taken off both, or it would flatter the ratio.
    base = nearest_in_length(files, 2000)
    times = []
    for copies in (0, 1, 10):
        repeated = base.with_name(f"repeated_{copies}.py")
        repeated.write_bytes(base.read_bytes() * copies)
        times.append(measure([*CHECK, "--no-cache", str(repeated)], 5).cpu)
    empty, once, tenfold = times
    row(f"ten times {count_lines(base)} lines in one file / once", tenfold - empty, once - empty, "target: at most 12")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torchfix", type=os.path.abspath, help="its program, in an environment of its own")
    parser.add_argument("--limit", type=int, help="take this many files, evenly spaced")
    parser.add_argument("--repeats", type=int, default=1, help="runs over the corpus; TorchFix always runs once")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # A copy of the whole package, so that imports resolve as they do in a checkout.
        package = Path(scratch, "transformers")
        installed = str(distribution("transformers").locate_file("transformers"))
        shutil.copytree(installed, package, ignore=shutil.ignore_patterns("__pycache__"))
        os.chdir(scratch)
        os.environ["FPLINT_CACHE_DIR"] = str(Path(scratch, "cache"))
        # pip compiles what it installs, but not a checkout: let a first run write fplint's bytecode.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        measure([*CHECK, str(package / "__init__.py")], 1)
        files = modeling_files(package)
        count = min(options.limit or len(files), len(files))
        chosen = [files[index * len(files) // count] for index in range(count)]
        lines = sum(map(count_lines, chosen))
        print(f"{count} files, {lines:,} lines of Transformers {version('transformers')}; libcst {version('libcst')}")
        whole_corpus([str(path) for path in chosen], options.torchfix, options.repeats)
        one_file(files)


if __name__ == "__main__":
    main()
