"""Run the hardware checks within a time limit, and write their figures to one file.

Other arguments go to pytest, as in `-k convolution`. The exit status is 0 if every check passed or was skipped, 1 if
any failed or was not reached, and 2 if none could run.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

# The most valuable first, in case the time runs out: what no GPU has confirmed, and then what one has.
FILES = ("emulation", "low_bit", "watching", "native_profile", "compare_devices", "tensor_cores")
LAST = ("compiled-transformer", "architecture")  # each of these takes seconds


class Refusal(Exception):
    """No check can run here."""


class Results:
    """Prints what happens, and keeps the file up to date, since the run may be killed."""

    def __init__(self, path):
        self.path, self.machine, self.checks, self.started = path, {}, {}, time.monotonic()

    def begin(self, machine, names):
        self.machine = machine
        self.checks = {name: {"outcome": "not run"} for name in sorted(names, key=rank)}
        print(f"{len(names)} checks on {machine['device']}, with torch {machine['versions']['torch']}", flush=True)
        self.save()

    def record(self, name, result):
        self.checks[name] = result
        self.save()
        if result["outcome"] not in ("running", "skipped"):
            print(f"{result['outcome']:9} {result['seconds']:5.1f} s  {name}", flush=True)
        if result["outcome"] != "skipped" and "reason" in result:
            print("    " + result["reason"].replace("\n", "\n    "), flush=True)

    def having(self, outcome):
        return [name for name, result in self.checks.items() if result["outcome"] == outcome]

    @property
    def counts(self):
        return Counter(result["outcome"] for result in self.checks.values())

    def save(self):
        seconds = round(time.monotonic() - self.started, 1)
        data = {"schema": 1, **self.machine, "seconds": seconds, "counts": self.counts, "checks": self.checks}
        partial = self.path.with_name(f"{self.path.name}.partial")
        partial.write_text(json.dumps(data, indent=1, allow_nan=False) + "\n")
        partial.replace(self.path)

    def summarise(self):
        print()
        for reason, count in Counter(self.checks[name]["reason"] for name in self.having("skipped")).items():
            print(f"{count} skipped, and so unconfirmed: {reason}")
        for outcome in ("failed", "crashed", "timed out"):
            for name in self.having(outcome):
                print(f"{outcome}: {name}")
        counts = ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items())
        print(f"{counts}, in {time.monotonic() - self.started:.0f} s. The figures are in {self.path}.")
        if not self.machine["is_gpu"]:
            print("No figure is from a GPU: the CPU stood in for one.")


def rank(name):
    place = next((place for place, file in enumerate(FILES) if name.startswith(f"test_{file}.py")), len(FILES))
    return any(word in name for word in LAST), place


def run_worker(results, pending, options, pytest_args):
    """Run the pending checks, or all if that is None, until the worker ends, dies or hangs."""
    from worker import work

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(theirs, options.folder, options.stand_in, pytest_args))
    process.start()
    theirs.close()
    end, running, since = results.started + options.seconds, None, 0.0
    try:
        while ours.poll(max(0, (min(end, since + options.check_seconds) if running else end) - time.monotonic())):
            kind, *details = ours.recv()
            if kind == "refusal":
                raise Refusal(*details)
            if kind == "collected":
                if pending is None:
                    results.begin(*details)
                ours.send(pending or list(results.checks))
            elif kind == "started":
                running, since = details[0], time.monotonic()
                results.record(running, {"outcome": "running"})
            else:
                results.record(*details)
                running = None
        outcome, reason = "timed out", "it was stopped at the limit for one check, or for the whole run"
    except (EOFError, ConnectionError):
        process.join(5)
        outcome, reason = "crashed", f"the process ended with status {process.exitcode}"
    finally:
        process.kill()
        process.join(5)
    if running:
        results.record(running, {"outcome": outcome, "seconds": round(time.monotonic() - since, 1), "reason": reason})


def run(results, options, pytest_args):
    if missing := [name for name in ("torch", "numpy", "pytest", "click") if not find_spec(name)]:
        raise Refusal(f"this Python lacks {', '.join(missing)}. Install that, or name another: make gpu PYTHON=...")
    if not os.access(options.output.parent, os.W_OK) or (options.output.exists() and not options.output.is_file()):
        raise Refusal(f"cannot write {options.output}")
    run_worker(results, None, options, pytest_args)
    if not results.checks:
        raise Refusal("no check was found, or pytest did not start")
    before = len(results.checks)
    while (
        0 < len(pending := results.having("not run")) < before and time.monotonic() < results.started + options.seconds
    ):
        # The other cases of a check that hung may hang too.
        hung = {name.partition("[")[0] for name in results.having("timed out")}
        pending.sort(key=lambda name: name.partition("[")[0] in hung)
        before = len(pending)
        run_worker(results, pending, options, pytest_args)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("gpu-checks.json"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=460, help="the limit for the run (%(default)s)")
    parser.add_argument("--check-seconds", type=float, default=120, help="the limit for one check (%(default)s)")
    parser.add_argument("--stand-in", action="store_true", help="try the checks' code on the CPU, under emulation")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help=argparse.SUPPRESS)
    options, pytest_args = parser.parse_known_args()
    results = Results(options.output)
    try:
        run(results, options, pytest_args)
    except Refusal as refusal:
        print(f"No check was run: {refusal}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        if not results.checks:
            return 2
    results.summarise()
    return 1 if results.counts.keys() - {"passed", "skipped"} else 0 if results.counts["passed"] else 2


if __name__ == "__main__":
    sys.exit(main())
