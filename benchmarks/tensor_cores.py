"""Compare the tensor-core model, bit for bit, with dot products captured on real GPUs.

    python benchmarks/tensor_cores.py FOLDER

FOLDER holds files named <gpu>-<format>-<accumulator>.npz, each with float32 arrays `a` and `b` (cases by terms),
`c`, and `d`, the GPU's result. Khattak and Mikaitis publish such captures with their MATLAB-tensor-core models.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from fplint.numerics import tensor_core_dot


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    files = sorted(parser.parse_args().folder.glob("*-*-*.npz"))
    if not files:
        parser.error("the folder holds no <gpu>-<format>-<accumulator>.npz file")
    matched = total = 0
    for file in files:
        gpu, fmt, accumulate = file.stem.split("-")
        with np.load(file) as cases:
            ours = tensor_core_dot(cases["a"], cases["b"], cases["c"].ravel(), gpu, fmt, accumulate).numpy()
            same = ours.view(np.int32) == cases["d"].ravel().view(np.int32)
        print(f"{file.stem:18} {same.sum():6,} of {same.size:,}")
        matched, total = matched + same.sum(), total + same.size
    print(f"{'all':18} {matched:6,} of {total:,} match bit for bit")
    return int(matched != total)


if __name__ == "__main__":
    sys.exit(main())
