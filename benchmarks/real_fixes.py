"""How many public commits that fixed a precision bug the linter catches.

    python benchmarks/real_fixes.py CLONES [--set NAME] [--whole]

CLONES holds a git clone of each repository in real_fixes.tsv, as `owner+name`. The lines there are those of the bug at
the fix's parent (model-labelled). A fix is caught if a finding or its cause is on one of them, and the file has fewer
findings of that rule at the fix. FP101, which is about speed, does not count. Only the bug's file is checked, in its
project. --whole checks every file, which also shows a finding elsewhere that has its cause on the bug's lines.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

# Source, and what may say which precision a project runs in.
SUFFIXES = (".py", ".toml", ".yaml", ".yml", ".json", ".sh", ".bash", ".slurm", ".sbatch")
SUSPECTS = "FP7"


def findings(clone, commit, path):
    """Lint a path in its project, as both were at a commit."""
    git = ["git", "-C", str(clone)]
    names = subprocess.check_output([*git, "ls-tree", "-rz", "--name-only", commit]).split(b"\0")
    wanted = b"\0".join(name for name in names if name.endswith(tuple(map(str.encode, SUFFIXES))))
    with tempfile.TemporaryDirectory() as tree, tempfile.TemporaryDirectory() as scratch:
        git += [f"--work-tree={tree}"]
        index = {**os.environ, "GIT_INDEX_FILE": f"{scratch}/index"}  # the clone's own stays as it is
        subprocess.run([*git, "read-tree", commit], env=index, check=True)
        subprocess.run([*git, "checkout-index", "-z", "--stdin"], input=wanted, env=index, check=False)
        command = [sys.executable, "-Pm", "fplint", "check", "--no-cache", "--output-format", "json", path]
        command += ["--extend-select", SUSPECTS]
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


def caught_by(clone, fix, path):
    def in_file(commit):
        return [(each["code"], rows) for each in findings(clone, commit, path) if (rows := rows_of(each, fix["file"]))]

    before = in_file(f"{fix['fix']}^")
    codes = {code for code, rows in before if rows & lines_in(fix["lines"])}
    if not codes:
        return []
    gone = Counter(code for code, _ in before) - Counter(code for code, _ in in_file(fix["fix"]))
    return sorted(codes & gone.keys())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clones", type=Path)
    parser.add_argument("--table", type=Path, default=Path(__file__).with_suffix(".tsv"))
    parser.add_argument("--set", help="only the fixes of this set")
    parser.add_argument("--whole", action="store_true")
    args = parser.parse_args()
    with args.table.open() as table:
        rows = csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE)
        fixes = [fix for fix in rows if args.set in (None, fix["set"])]
    results = {}
    for fix in fixes:
        clone = args.clones / fix["repository"].replace("/", "+")
        outcome = "no clone"
        if clone.is_dir():
            codes = caught_by(clone, fix, "." if args.whole else fix["file"])
            results.setdefault(fix["set"], []).append(codes)
            outcome = " ".join(codes) or "missed"
        print(f"{outcome:9} {fix['repository']}@{fix['fix']}: {fix['bug']}", flush=True)
    for name, caught in results.items():
        by_default = sum(any(not code.startswith(SUSPECTS) for code in codes) for codes in caught)
        print(f"{name}: {by_default} of {len(caught)} by default, {sum(map(bool, caught))} with the suspects")


if __name__ == "__main__":
    main()
