"""Sensitivity by adjoint probes against `--method exact`, on pretrained models.

python benchmarks/sensitivity.py [--formats bf16] [MODEL ...]
"""

import argparse

import models
import numpy as np
from scipy.stats import spearmanr

import fplint


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["distilbert", "distilgpt2", "resnet-50", "flan-t5-small"])
    parser.add_argument("--formats", default="bf16")
    args = parser.parse_args()
    print("model          format  layers  method   rank correlation  within 2x  worst factor")
    for name in args.models:
        model, inputs = models.load(name), models.batch(name, 0)
        probed, exact = (fplint.profile(model, **inputs, formats=args.formats, method=m) for m in ("adjoint", "exact"))
        for fmt in args.formats.split(","):
            pairs = np.array([[each.sensitivity[fmt] for each in report.layers] for report in (probed, exact)])
            agree = pairs[0] == pairs[1]  # both zero, or both overflow
            factors = np.ones(len(agree))
            factors[~agree] = pairs.max(0)[~agree] / pairs.min(0)[~agree]
            print(
                f"{name:14} {fmt:7} {len(factors):6}  {probed.to_dict()['method']:8} {spearmanr(*pairs)[0]:16.3f}"
                f"  {(factors <= 2).mean():9.1%}  {factors.max():12.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
