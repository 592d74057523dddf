"""Whether `fplint profile` reports on other people's models in 3 CPU minutes and 12 GB, and takes the time it expects.

python benchmarks/any_model.py RESULTS.jsonl [--transformers] [--kernelbench FOLDER] [--tuning] [--only REGEX]

FOLDER is `KernelBench/` in a clone of github.com/ScalingIntelligence/KernelBench. Each model first runs bare in 6 GB,
and is then profiled forward and, if it has weights, with --train. Runs that RESULTS already holds are not repeated, so
several processes can share the work through --only. It needs Linux.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import architectures

SECONDS, BARE_BYTES, BYTES = 180, 6 * 2**30, 12 * 2**30

ARCHITECTURE = """
import sys
sys.path.append({folder!r})
import architectures
def get_model(): return architectures.model({name!r})
def get_inputs(): return architectures.inputs({name!r})
"""
LOSS = """
def get_loss(output, *inputs): return (output - 0.5).square().mean()
"""
BARE = """
import runpy, sys, time, torch
names = runpy.run_path(sys.argv[1])
model = names["get_model"]() if "get_model" in names else names["Model"](*names["get_init_inputs"]())
inputs = names["get_inputs"]()
loaded = time.process_time()
with torch.no_grad():
    model.eval()(**inputs) if isinstance(inputs, dict) else model.eval()(*inputs)
print(loaded, sum(each.numel() for each in model.parameters()))
"""


def sources(args):
    """Yield each model's name, its file's text, and what to add to that for training, or None."""
    for name in architectures.names(held_out=not args.tuning) if args.transformers else ():
        yield f"transformers/{name}", ARCHITECTURE.format(folder=str(Path(__file__).resolve().parent), name=name), ""
    for path in sorted(args.kernelbench.glob("level[123]/*.py")) if args.kernelbench else ():
        number = int(path.name.partition("_")[0])
        if number % 5 in ((0,) if args.tuning else (1, 3)):
            yield f"{path.parent.name}/{path.stem}", path.read_text(), LOSS if number % args.train_every < 2 else None


def limited(command, memory):
    """Run Python on one thread. Return its exit status, output, errors, CPU seconds and peak GB."""

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 5))

    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        child = subprocess.Popen([sys.executable, *command], stdout=out, stderr=errors, env=env, preexec_fn=limit)
        _, status, usage = os.wait4(child.pid, 0)
        out.seek(0), errors.seek(0)
        return status, out.read(), errors.read(), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20


def profiled(path, flags, loading):
    command = ["-m", "fplint", "profile", str(path), "--output-format", "json", *flags]
    _, out, errors, seconds, gigabytes = limited(command, BYTES)
    found = {"seconds": round(seconds, 1), "loading": round(loading, 1), "gigabytes": round(gigabytes, 1)}
    if seconds >= SECONDS or "SIGXCPU" in errors:
        return found | {"outcome": "out of time, as it warned" if "will take about" in errors else "out of time"}
    if out.startswith("{"):
        report = json.loads(out)
        return found | {"outcome": "report", "expected": report["expected_seconds"], "method": report["method"]}
    return found | {"outcome": "traceback" if "Traceback" in errors else "refusal", "message": errors[-1500:]}


def runs_of(source, loss):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.py")
        path.write_text(source)
        status, out, errors, *_ = limited(["-c", BARE, str(path)], BARE_BYTES)
        if status:
            return {"bare": {"outcome": "does not run bare", "message": errors[-200:]}}
        loading, weights = map(float, out.split()[-2:])
        runs = {"forward": profiled(path, [], loading)}
        if weights and loss is not None:
            path.write_text(source + loss)
            runs["train"] = profiled(path, ["--train"], loading)
        return runs


def summarise(rows):
    for family in ("level", "transformers"):
        for mode in ("bare", "forward", "train"):
            runs = [row[mode] for row in rows if mode in row and row["name"].startswith(family)]
            if not runs:
                continue
            print(family.replace("level", "KernelBench"), mode, dict(Counter(run["outcome"] for run in runs)))
            if ratios := [(run["seconds"] - run["loading"]) / run["expected"] for run in runs if run.get("expected")]:
                print(f"  {sum(0.5 <= ratio <= 2 for ratio in ratios)} of {len(ratios)} within 2x of the expected time")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--kernelbench", type=Path)
    parser.add_argument("--tuning", action="store_true", help="the models that fplint was tuned on, and not the others")
    parser.add_argument("--train-every", type=int, default=1, metavar="N", help="train files 1, N, N + 1, 2N and so on")
    parser.add_argument("--only", default="")
    args = parser.parse_args()
    args.results.touch()

    def rows():
        return list(map(json.loads, args.results.read_text().splitlines()))

    for name, source, loss in sources(args):
        if re.search(args.only, name) and all(row["name"] != name for row in rows()):
            runs = runs_of(source, loss)
            print(name, *(f"{run['outcome']} {run.get('seconds', '')}" for run in runs.values()), sep="; ", flush=True)
            with args.results.open("a") as results:
                print(json.dumps({"name": name, **runs}), file=results)
    summarise(rows())


if __name__ == "__main__":
    main()
