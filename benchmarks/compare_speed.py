"""What comparing two implementations costs, as ratios within one run.

python benchmarks/compare_speed.py [passes] [layers] [memory]

Transformers' SmolLM2-135M is compared with the port in `ports/llama.py`, on 128 tokens. Times are CPU times.
"""

import argparse
import copy
import ctypes
import gc
import multiprocessing
import re
import tempfile
from functools import partial
from pathlib import Path

import models
import ports
import torch
from profile_speed import seconds

import fplint

CASES = {
    "honest, FP32": (torch.float32, None),
    "a bug in the first layer, FP32": (torch.float32, "scale"),
    "the last norm left out, FP32": (torch.float32, "no final norm"),
    "honest, bf16": (torch.bfloat16, None),
    "a bug in the first layer, bf16": (torch.bfloat16, "scale"),
}


def smollm2(dtype, bug):
    model, ids = models.load("smollm2").to(dtype), models.tokens("smollm2", " ".join(models.TEXTS))[:, :128]
    with tempfile.TemporaryDirectory() as folder:
        planted = (each.plant(folder)[0] for each in ports.bugs() if (each.port, each.name) == ("llama", bug))
        port = next(planted, ports.module("llama"))
    return model, port.Port(model).to(dtype), ids, partial(port.call, model)


def passes():
    for title, case in CASES.items():
        model, port, ids, call = smollm2(*case)
        wide = copy.deepcopy(model).double().requires_grad_(False)
        forward = sorted(seconds(partial(wide, ids, use_cache=False)) for _ in range(5))[2]
        del wide
        cost = sorted(seconds(partial(fplint.compare, call, port, ids)) for _ in range(3))[1]
        with torch.no_grad():
            own = seconds(partial(call, ids)) + seconds(partial(port, ids))
        print(
            f"{title}: {cost / forward:.1f} FP64 forward passes, of which calling each side once is {own / forward:.1f}"
        )


def layers():
    def cost(depth):
        a, b, inputs = ports.sides(ports.module("llama"), num_hidden_layers=depth)
        return seconds(lambda: fplint.compare(a, b, *inputs))

    shallow = sorted(cost(30) for _ in range(3))[1]
    print(f"Ten times the layers (30 to 300) take {cost(300) / shallow:.1f}x the time")


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _peak(title):
    model, port, ids, call = smollm2(*CASES[title])
    a, b, inputs = ports.sides(ports.module("llama"))
    fplint.compare(a, b, *inputs)  # so that imports are not counted
    weights = sum(x.nbytes for side in (model, port) for x in side.parameters())
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the comparison could reuse what loading left behind
    before = _resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    fplint.compare(call, port, ids)
    peak = weights + _resident("VmHWM") - before
    print(f"{title}: the weights and what the comparison adds peak at {peak / weights:.2f}x the weights")


def memory():
    for title in CASES:
        process = multiprocessing.get_context("spawn").Process(target=_peak, args=(title,))
        process.start()
        process.join()


def main():
    parts = {each.__name__: each for each in (passes, layers, memory)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
