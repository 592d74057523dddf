"""Result dtypes of emulated autocast against CUDA's, over the sample inputs of torch's own op database.

The oracle is a CUDA device if there is one, and otherwise fake tensors that claim to be on one.
Needs `pip install expecttest`, which that database imports.
"""

import warnings
from collections import Counter
from itertools import islice

import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.common_methods_invocations import op_db

from fplint.ops.flags import autocast_set
from fplint.ops.private import tree_leaves, tree_map_only
from fplint.runtime.emulate import emulate

SAMPLES = 2
RECIPES = {"autocast-bf16": torch.bfloat16, "autocast-fp16": torch.float16}


def dtypes(op, call, move):
    """None if the call fails."""
    try:
        args, kwargs = tree_map_only(torch.Tensor, move, call)
        return [leaf.dtype for leaf in tree_leaves(op(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    except Exception:
        return None


def oracle(op, call, dtype):
    torch.set_autocast_dtype("cuda", dtype)
    with autocast_set(True):
        torch.set_autocast_enabled("cpu", False)
        if torch.cuda.is_available():
            return dtypes(op, call, torch.Tensor.cuda)
        with FakeTensorMode():
            return dtypes(op, call, lambda x: torch.empty(x.shape, dtype=x.dtype, device="cuda"))


def calls(op, dtype):
    for sample in islice(op.sample_inputs("cpu", torch.float32), SAMPLES):
        call = ((sample.input, *sample.args), sample.kwargs)
        yield call
        yield tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.dtype == torch.float32 else x, call)


def main(ops=op_db):
    warnings.simplefilter("ignore")
    counts, notes = Counter(), set()
    for op in ops:
        if torch.float32 not in op.dtypes:
            continue
        for recipe, dtype in RECIPES.items():
            for call in calls(op, dtype):
                expected = oracle(op, call, dtype)
                with emulate(recipe):
                    actual = dtypes(op, call, torch.clone)
                if expected is None:
                    verdict = "only the oracle fails" if actual else "both fail"
                else:
                    verdict = "same" if actual == expected else "only emulation fails" if actual is None else "differ"
                counts[verdict] += 1
                if verdict not in ("same", "both fail"):
                    notes.add((verdict, op.full_name))
    for verdict, count in counts.most_common():
        print(f"{verdict}: {count}", *sorted(name for each, name in notes if each == verdict))


if __name__ == "__main__":
    main()
