"""How many public commits that fixed a precision bug the linter catches.

    python benchmarks/real_fixes.py CLONES [-- --extend-select CODES]

CLONES holds a git clone of each repository in real_fixes.tsv, as `owner+name`. The lines there are those of the bug at
the fix's parent (model-labelled). A fix is caught if a finding or its cause is on one of them, and the file has fewer
findings of that rule at the fix. FP101, which is about speed, does not count.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Source, and what may say which precision a project runs in.
SUFFIXES = (".py", ".toml", ".yaml", ".yml", ".json", ".sh")


def findings(clone, commit, file, options):
    """Lint one file in its project, as both were at a commit."""
    git = ["git", "-C", str(clone)]
    names = subprocess.check_output([*git, "ls-tree", "-rz", "--name-only", commit]).split(b"\0")
    wanted = b"\0".join(name for name in names if name.endswith(tuple(map(str.encode, SUFFIXES))))
    with tempfile.TemporaryDirectory() as tree, tempfile.TemporaryDirectory() as scratch:
        git += [f"--work-tree={tree}"]
        index = {**os.environ, "GIT_INDEX_FILE": f"{scratch}/index"}  # the clone's own stays as it is
        subprocess.run([*git, "read-tree", commit], env=index, check=True)
        subprocess.run([*git, "checkout-index", "-z", "--stdin"], input=wanted, env=index, check=False)
        command = [sys.executable, "-Pm", "fplint", "check", "--no-cache", "--output-format", "json", *options, file]
        result = subprocess.run(command, cwd=tree, capture_output=True, check=False)
    if result.returncode > 1:
        sys.exit(f"{clone} at {commit}: {result.stderr.decode()}")
    return [finding for finding in json.loads(result.stdout) if finding["code"] != "FP101"]


def rows_of(finding, file):
    spans = [each for each in (finding, *finding["causes"]) if each.get("filename", finding["filename"]).endswith(file)]
    return {row for each in spans for row in range(each["location"]["row"], each["end_location"]["row"] + 1)}


def lines_in(text):
    spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    return {line for span in spans for line in range(span[0], span[-1] + 1)}


def caught_by(clone, fix, options):
    before = findings(clone, f"{fix['fix']}^", fix["file"], options)
    codes = {finding["code"] for finding in before if rows_of(finding, fix["file"]) & lines_in(fix["lines"])}
    after = findings(clone, fix["fix"], fix["file"], options) if codes else []
    return sorted(
        code for code in codes if sum(f["code"] == code for f in after) < sum(f["code"] == code for f in before)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clones", type=Path)
    parser.add_argument("--table", type=Path, default=Path(__file__).with_suffix(".tsv"))
    parser.add_argument("options", nargs="*", help="for fplint check")
    args = parser.parse_intermixed_args()
    with args.table.open() as table:
        fixes = list(csv.DictReader(table, delimiter="\t"))
    results = []
    for fix in fixes:
        clone = args.clones / fix["repository"].replace("/", "+")
        if clone.is_dir():
            results.append(caught_by(clone, fix, args.options))
        outcome = (" ".join(results[-1]) or "missed") if clone.is_dir() else "no clone"
        print(f"{outcome:9} {fix['repository']}@{fix['fix']}: {fix['bug']}", flush=True)
    print(f"{sum(map(bool, results))} of {len(results)} caught; {len(fixes) - len(results)} had no clone")


if __name__ == "__main__":
    main()
