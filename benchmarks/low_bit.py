"""Low-bit sensitivities against a real run for each layer, and the plans that they give at 5 bits a weight.

python benchmarks/low_bit.py [MODEL]
"""

import argparse
import copy
import math
import warnings
from pydoc_data.topics import topics

import models
import torch
from scipy.stats import spearmanr

import fplint
from fplint.domain.schemes import SCHEMES
from fplint.profiler.plan.knapsack import Option, choose

NARROW, WIDE = "int4-weights", "int8-weights"
BITS = 5  # for each weight of the layers that are quantised, scales included


def centred(logits):
    return logits.double() - logits.double().mean(-1, keepdim=True)


def error_alone(model, name, scheme, ids, expected):
    """Run the model with this one layer quantised by torchao."""
    layer = model.get_submodule(name)
    plan = {"recipe": "highest", "overrides": {"0": scheme}}
    model.set_submodule(name, fplint.apply(torch.nn.Sequential(copy.deepcopy(layer)), plan))
    error = (centred(model(ids).logits) - expected).norm() / expected.norm()
    model.set_submodule(name, layer)
    return float(error)


def plan_by(errors, shapes):
    """Return the planner's choice for the tightest limit on these errors that fits, and its bits for each weight."""
    layers = [
        [Option(SCHEMES[name].weight.bytes(*shapes[layer]), row[name] ** 2, name) for name in (NARROW, WIDE)]
        for layer, row in errors.items()
    ]
    weights = sum(math.prod(shapes[layer]) for layer in errors)
    low, high, found = 0.0, 2 * sum(options[0].variance for options in layers), None
    for _ in range(24):
        choice = choose(layers, limit := (low + high) / 2, 0.0, tie=0.0)
        if choice and (bits := 8 * sum(each.cost for each in choice) / weights) <= BITS:
            high, found = limit, (dict(zip(errors, (each.override for each in choice), strict=True)), bits)
        else:
            low = limit
    return found


def divergence(model, overrides, texts):
    quantised = fplint.apply(copy.deepcopy(model), {"recipe": "highest", "overrides": overrides})
    rows = []
    for ids in texts:
        expected, found = (each(ids).logits[0].double().log_softmax(-1) for each in (model, quantised))
        rows.append((expected.exp() * (expected - found)).sum(-1))
    return float(torch.cat(rows).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="smollm2-base")
    name = parser.parse_args().model
    warnings.filterwarnings("ignore", "this device has no kernel")
    model, ids = models.load(name), models.tokens(name, " ".join(models.TEXTS[:3]))
    report = fplint.profile(model, ids, formats=[NARROW, WIDE, "nvfp4"], gpu="b200", optimize="memory")
    torch.set_grad_enabled(False)
    expected = centred(model(ids).logits)
    print(f"{name}, {ids.numel()} tokens. Rank correlation with a run for each layer:")
    for scheme in (NARROW, "nvfp4"):
        layers = [layer for layer in report.layers if scheme in layer.sensitivity]
        measured = [error_alone(model, layer.name, scheme, ids, expected) for layer in layers]
        ours, local = (
            spearmanr(measured, [getattr(layer, kind)[scheme] for layer in layers])[0]
            for kind in ("sensitivity", "local_error")
        )
        print(f"  {scheme:13} {len(layers)} layers: sensitivity {ours:.3f}, local error {local:.3f}", flush=True)

    layers = [layer for layer in report.layers if NARROW in layer.sensitivity]
    shapes = {layer.name: model.get_submodule(layer.name).weight.shape for layer in layers}
    held_out = {
        "prose": [models.tokens(name, text) for text in models.TEXTS[3:]],
        "Python's manual": [models.tokens(name, topics[key])[:, :256] for key in ("objects", "naming", "exceptions")],
    }
    plans = {
        "by sensitivity": plan_by({layer.name: layer.sensitivity for layer in layers}, shapes),
        "by local error": plan_by({layer.name: layer.local_error for layer in layers}, shapes),
    }
    for kind, texts in held_out.items():
        print(f"KL divergence from FP32 on held-out text ({kind}, {sum(map(torch.numel, texts))} tokens):")
        found = {how: divergence(model, overrides, texts) for how, (overrides, _) in plans.items()}
        for how, (_, bits) in plans.items():
            print(f"  {how}, {bits:.2f} bits: {found[how]:.3f}")
        for scheme in (NARROW, WIDE):
            print(f"  all {scheme}: {divergence(model, dict.fromkeys(shapes, scheme), texts):.3f}")
        print(f"  sensitivity over local error: {found['by sensitivity'] / found['by local error']:.2f}", flush=True)


if __name__ == "__main__":
    main()
