"""Whether the verdicts of `fplint profile --train` come true when a small model is really trained.

    python benchmarks/training_verdicts.py [--steps N]

A student network learns a teacher's function from fresh batches. Each set-up is profiled on four batches, and then
trained in FP32 (three orders of the data, which give the noise), as the verdict warned, and with the code that the
report prints. 16-bit runs use CUDA's arithmetic under `fplint.emulate`. Storage advice needs its library.
"""

import argparse
import copy
import importlib.util
import statistics
import textwrap
from dataclasses import dataclass, replace

import torch
from torch import nn

import fplint
from fplint.profiler.options import Options
from fplint.profiler.pipeline import run_profile
from fplint.profiler.ranks import Ranks
from fplint.report.profile.snippets import code
from fplint.targets.sizing import fit
from fplint.targets.subjects import subject_of
from fplint.targets.training import training_of

WIDTH, BATCH = 16, 64
PLAIN = ["loss = loss_fn(model(*inputs), targets)", "loss.backward()", "optimizer.step()"]
UNSCALED = ['with torch.autocast("cuda", dtype=torch.float16):', f"    {PLAIN[0]}", *PLAIN[1:]]


@dataclass(frozen=True)
class Setup:
    name: str
    optimizer: object
    loss_weight: float = 1.0
    formats: str = "bf16"


SETUPS = [
    *(Setup(f"AdamW {lr:g}", lambda m, lr=lr: torch.optim.AdamW(m.parameters(), lr)) for lr in (3e-5, 3e-4, 3e-3)),
    *(Setup(f"SGD {lr:g}", lambda m, lr=lr: torch.optim.SGD(m.parameters(), lr, 0.9)) for lr in (5e-4, 5e-3, 1e-1)),
    Setup("SGD, loss x 1e-6", lambda m: torch.optim.SGD(m.parameters(), 3e4, 0.9), 1e-6, "fp16"),
    Setup("SGD, loss x 1e-11", lambda m: torch.optim.SGD(m.parameters(), 3e9, 0.9), 1e-11, "fp16"),
    Setup("SGD, loss x 1", lambda m: torch.optim.SGD(m.parameters(), 3e-2, 0.9), 1.0, "fp16"),
]


def teacher(x):
    return (x[:, :4] * 1.5).sin() + x[:, 4:8].tanh() * x[:, 8:12]


def student():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4))


def draw(seed, count, size=BATCH):
    return torch.randn(count, size, WIDTH, generator=torch.Generator().manual_seed(seed))


def held_out_loss(model):
    x = draw(99, 1, 4096)[0]
    return (copy.deepcopy(model).float()(x) - teacher(x)).square().mean().item()


def train(setup, steps, step=PLAIN, before=(), seed=1):
    """Runs lines of code as a user would paste them, and gives the final loss on held-out data."""
    model = student()
    names = {"torch": torch, "model": model, "optimizer": setup.optimizer(model)}
    names["loss_fn"] = lambda output, targets: setup.loss_weight * (output.float() - targets).square().mean()
    once = [line.replace('"cuda"', '"cpu"') for line in step if "GradScaler(" in line]
    each = [line for line in step if "GradScaler(" not in line]
    each += [] if any("step(" in line for line in each) else PLAIN[2:]
    exec("\n".join([*before, *once]), names)
    body = compile("\n".join(each), "step", "exec")
    for x in draw(seed, steps):
        names |= {"inputs": (x.to(model[0].weight.dtype),), "targets": teacher(x)}
        names["optimizer"].zero_grad()
        exec(body, names)
    return held_out_loss(model)


def profile(setup):
    batches = [subject_of(student(), (x,), {}).batches[0] for x in draw(0, 4)]
    training = training_of(lambda y, x: setup.loss_weight * (y - teacher(x)).square().mean(), setup.optimizer)
    subject = replace(subject_of(student(), batches[0].args, {}), batches=tuple(batches), training=training)
    options = Options.of(budget=None, gpu="a100", formats=setup.formats, method="adjoint", train=True)
    return run_profile(subject, options, Ranks(), fit)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=1000)
    steps, start = parser.parse_args().steps, held_out_loss(student())
    for setup in SETUPS:
        found = profile(setup)
        training = found.training
        finals = [train(setup, steps, seed=seed) for seed in (1, 2, 3)]
        runs = {}
        with fplint.emulate("highest"):
            if setup.formats == "bf16":
                verdict = f"{training.verdicts['bf16']}, {training.lost_updates['bf16']:.0%} lost"
                runs["pure bf16"] = train(setup, steps, before=["model.bfloat16()"])
            else:
                verdict = f"{training.loss_scaling.verdict}, {training.loss_scaling.lost:.0%} flushed"
                runs["fp16 unscaled"] = train(setup, steps, UNSCALED)
            runs[f"plan ({found.plan.recipe})"] = train(setup, steps, code(found))
        storage = training.storage
        library = storage.code and storage.code[0].startswith("import") and storage.code[0].split()[1]
        if setup.formats == "bf16" and library and importlib.util.find_spec(library):
            with torch.compiler.set_stance("force_eager"):
                runs[f"storage ({storage.advised})"] = train(setup, steps, before=storage.code)
        print(
            f"{setup.name}: {verdict}. FP32 goes from {start:.3f} to {finals[0]:.4f}, sd {statistics.stdev(finals):.4f}"
        )
        rows = [f"{name:24}{x:8.4f}{(start - x) / (start - finals[0]):7.0%} of FP32's fall" for name, x in runs.items()]
        print(textwrap.indent("\n".join(rows), "  "), flush=True)


if __name__ == "__main__":
    main()
