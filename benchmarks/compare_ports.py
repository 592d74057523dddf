"""How often `fplint.compare` finds and locates a bug in a port, and whether it accuses an honest one.

    python benchmarks/compare_ports.py [--bugs FILE] [--seed S] [--only TEXT] [--show]

A bug counts if plain `.double()` copies of the port, with it and without, give different results. It is located if
the line that it changed is among the five or fewer that the report lists for the port.
"""

import argparse
import tempfile
from collections import Counter

import ports
import torch
import transformers
from ports import honest

import fplint

DTYPES = {
    "fp32, fp32": (torch.float32, torch.float32),
    "fp32, bf16": (torch.float32, torch.bfloat16),
    "bf16, bf16": (torch.bfloat16, torch.bfloat16),
}


def changes_the_result(bug, planted, seed):
    results = []
    for port in (ports.module(bug.port), planted):
        _, model, inputs = ports.sides(port, (torch.float64, torch.float64), seed)
        result = model(*(x.double() if x.is_floating_point() else x for x in inputs))
        results.append(torch.cat([x.flatten() for x in (result if isinstance(result, tuple) else [result])]))
    return torch.dist(*results) > 1e-12 * results[0].norm()


def planted_bugs(options):
    counts = {name: Counter() for name in DTYPES}
    with tempfile.TemporaryDirectory() as folder:
        for bug in ports.bugs(options.bugs):
            planted, line = bug.plant(folder)
            titles = {name: title for name in DTYPES if options.only in (title := f"{bug.port}: {bug.name} ({name})")}
            if titles and not changes_the_result(bug, planted, options.seed):
                print(f"no effect: {bug.port}: {bug.name}")
                continue
            for name, title in titles.items():
                a, b, inputs = ports.sides(planted, DTYPES[name], options.seed)
                report = fplint.compare(a, b, *inputs)
                first = report.to_dict()["first"] or {"lines": []}
                lines = [each["line"] for each in first["lines"] if each["side"] == "b"]
                found = report.verdict == "different"
                counts[name].update(bugs=1, found=found, located=line in lines, first=lines[:1] == [line])
                if line not in lines:
                    print(f"{'not located' if found else 'MISSED'}: {title} is at {line}, and the report has {lines}")
                if options.show:
                    print(f"\n== {title}, line {line}\n{report}")
    for name, count in counts.items():
        print(f"{name}: of {count['bugs']} bugs, {count['found']} found, {count['located']} located", end=", ")
        print(f"{count['first']} on the marked line")


def honest_pairs(options):
    verdicts = Counter()
    for title, make in honest.pairs({bug.port for bug in ports.bugs(options.bugs)}).items():
        if options.only in f"honest {title}":
            a, b, inputs, keywords = make(options.seed)
            report = fplint.compare(a, b, *inputs, **keywords)
            verdicts[report.verdict, "judged in part" if report.to_dict()["judged"] else "proven"] += 1
            if options.show or report.verdict == "different":
                print(f"\n== {'FALSE ALARM: ' if report.verdict == 'different' else ''}{title}\n{report}")
    print(f"{verdicts.total()} honest pairs:", ", ".join(f"{n} {' and '.join(kind)}" for kind, n in verdicts.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--bugs", default="bugs.toml", help="a file in benchmarks/ports")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="run the cases whose titles hold this text")
    parser.add_argument("--show", action="store_true", help="print each report")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    planted_bugs(options)
    honest_pairs(options)


if __name__ == "__main__":
    main()
