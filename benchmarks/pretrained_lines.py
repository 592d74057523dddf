"""Where bf16's error comes from in two pretrained models, with no hint.

    python benchmarks/pretrained_lines.py [distilgpt2] [smollm2]

SmolLM2 gets 1,500 tokens, which needs about 13 GB and ten minutes.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import models

import fplint


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["distilgpt2", "smollm2"])
    for name in parser.parse_args().names:
        is_long = name == "smollm2"
        ids = models.tokens(name, topics["types"] if is_long else models.TEXTS[0])[:, :1500]
        # A loose budget spares the long input the search for a repair.
        report = fplint.profile(models.load(name), ids, formats="bf16", explain="bf16", budget=0.5 if is_long else 1e-2)
        blame, plan = report.blame["bf16"], report.plan
        print(f"{name}, {ids.numel():,} tokens: bf16 errs by {blame.error:.1e}")
        for line in blame.lines[:12]:
            print(f"  {line.share:4.0%} {Path(line.file).name}:{line.line} {line.reason} ({line.layer})")
        print(f"  {plan.recipe} with {dict(plan.overrides)} errs by {plan.error:.1e}", flush=True)


if __name__ == "__main__":
    main()
