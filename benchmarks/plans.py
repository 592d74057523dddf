"""Whether saved plans stay within their budgets on inputs that the profiler never saw.

python benchmarks/plans.py [--batches 2] [MODEL ...]

The error is computed here, against `model.double()`, under emulation of the A100.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import models
import torch

import fplint

BUDGETS = (2e-3, 1e-2, 4e-2)
NEW_INPUTS = range(4, 8)


def error(output, exact):
    if "logits" in output:
        value, exact = (each.logits.double() - each.logits.double().mean(-1, keepdim=True) for each in (output, exact))
    else:
        value, exact = output.last_hidden_state.double(), exact.last_hidden_state
    return ((value - exact).norm() / exact.norm()).nan_to_num(torch.inf).item()


@torch.no_grad()
def errors_when_applied(model, path, inputs, exact):
    applied = fplint.apply(copy.deepcopy(model), path)
    with fplint.emulate(fplint.Plan.load(path).recipe, gpu="a100"):
        outputs = [applied(**each) for each in inputs]
    return list(map(error, outputs, exact))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(models.NAMES))
    parser.add_argument("--batches", type=int, choices=range(1, 5), default=2, help="how many the profiler is given")
    args = parser.parse_args()
    print("model          budget  recipe         overrides  speed-up (est.)  reported  worst new  holds")
    held = []
    for name in args.models:
        model, inputs = models.load(name), [models.batch(name, number) for number in NEW_INPUTS]
        with torch.no_grad():
            wide = copy.deepcopy(model).double()
            exact = [wide(**{key: x.double() if x.is_floating_point() else x for key, x in b.items()}) for b in inputs]
        del wide
        seen = [models.batch(name, number) for number in range(args.batches)]
        for budget in BUDGETS:
            plan = fplint.profile(model, batches=seen, budget=budget, gpu="a100").plan
            with tempfile.TemporaryDirectory() as folder:
                plan.save(path := Path(folder, "plan.json"))
                worst = max(errors_when_applied(model, path, inputs, exact))
            held.append(worst <= budget)
            print(
                f"{name:14} {budget:6.0e}  {plan.recipe:14} {len(plan.overrides):9}  {plan.speedup:15.1f}"
                f"  {plan.error:8.1e}  {worst:9.1e}  {'yes' if held[-1] else 'NO'}",
                flush=True,
            )
    print(f"{sum(held)} of {len(held)} plans stay within budget on each of {len(NEW_INPUTS)} new inputs")


if __name__ == "__main__":
    main()
