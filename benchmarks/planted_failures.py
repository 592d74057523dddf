"""Whether the watcher gives the cause and the line of a failure that comes late in a run.

    python benchmarks/planted_failures.py [--seed S] [--show]

Each script trains a small network, and fails at a random late step or over a few steps. The line that goes wrong
first ends with "#". The cause is checked apart from fplint: with `torch.float64` for every dtype, only the `precision`
scripts stay finite.
"""

import argparse
import contextlib
import io
import random
import runpy
import tempfile
from pathlib import Path

import fplint

SCRIPT = """\
import torch
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 32), nn.Linear(32, 4)
    def forward(self, x, level):
        h = self.first(x){first}
        {hidden}
        return self.last(F.dropout(h, 0.1))

torch.manual_seed({seed})
half, short = {dtypes}
torch.set_default_dtype(torch.promote_types(half, torch.float32))
model, failed = Net(), None
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range({late} + 40):
    level, late = max(step - {late} + 20, 0) / 20, step == {late}
    x, y = torch.randn(32, 16), torch.rand(32, 4)
    {batch}
    out = model(x, level)
    {loss}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if failed is None and not all(each.isfinite().all() for each in (loss, *model.parameters())):
        failed = step
"""
USUAL = {"first": "", "hidden": "h = F.gelu(h)", "batch": "pass", "loss": "loss = F.mse_loss(out, y)"}
PLANTED = {
    "precision": {
        "squares in a norm": {
            "hidden": "h = (h * 400**level).to(half); s = h.pow(2).sum(-1, keepdim=True) #; "
            "h = (h * (s / (s + 1))).tanh().to(x)"
        },
        "softmax by hand": {"hidden": "e = (h + 100 * level).exp() #; h = e / e.sum(-1, keepdim=True)"},
        "attention scores": {"hidden": "q = (h * 300**level).to(half); a = q @ q.T #; h = h + a.softmax(-1).to(h) @ h"},
        "saturated sigmoid": {
            "loss": "p = (out + 7 * level).to(short).sigmoid(); loss = -(y * torch.log(1 - p)).mean() #"
        },
        "epsilon that is 0": {
            "hidden": "h = (h * (level < 1)).to(half); n = h / (h.abs().amax(-1, keepdim=True) + 1e-8) #; h = n.to(x)"
        },
        "cosine past 1": {
            "hidden": "u = F.normalize(h).to(short); c = (u * u).sum(-1, keepdim=True) * min(level, 0.9999); "
            "h = h + c.acos() #"
        },
        "summed loss": {"loss": "each = (out - y).pow(2).to(half) + 600 * level; loss = each.sum() #"},
    },
    "maths": {
        "log of a negative": {"loss": "margin = 1.5 - level * 2 + out.tanh(); loss = -margin.log().mean() #"},
        "root of zero": {"loss": "gap = (out - y) * (not late); loss = gap.pow(2).sum(-1).sqrt().mean() #"},
        "empty mask": {
            "loss": "keep = y > (2 if late else 0.5); loss = ((out - y).pow(2) * keep).sum() / keep.sum() #"
        },
        "row masked whole": {
            "hidden": "a = h.masked_fill(torch.arange(32) < (32 if level == 1 else 8), -torch.inf); "
            "h = h * a.softmax(-1) #"
        },
        "deviation of one": {
            "loss": "some = out[: 1 if late else 8]; loss = F.mse_loss(out, y) + some.std(0).mean() #"
        },
        "power of a negative": {"hidden": "b = h.sigmoid() + 1 - 1.5 * level; h = b**1.5 #"},
        "every label ignored": {
            "loss": "label = y.argmax(-1).masked_fill(torch.tensor(late), -100); loss = F.cross_entropy(out, label) #"
        },
    },
    "data": {
        "NaN in an input": {"batch": "x[3, 5] = torch.nan if late else 0", "first": " #"},
        "infinity in an input": {"batch": "x[0] /= 0 if late else 1", "first": " #"},
        "NaN in a target": {"batch": "y[7, 1] = torch.nan if late else 0", "loss": "loss = F.mse_loss(out, y) #"},
        "constant column, standardised": {
            "batch": "x[:, 2] *= not late; x = (x - x.mean(0)) / x.std(0)",
            "first": " #",
        },
        "infinite sample weight": {
            "batch": "weight = 1 / torch.full((32, 1), 1.0 - late)",
            "loss": "each = (out - y).pow(2); loss = (each * weight).mean() #",
        },
        "log of a zero count": {"batch": "x = (x.abs() * (not late)).log()", "first": " #"},
    },
}


def source_of(parts, seed, late, dtypes):
    indents = {"hidden": 8, "batch": 4, "loss": 4, "first": 0}
    parts = {name: text.replace("; ", "\n" + " " * indents[name]) for name, text in (USUAL | parts).items()}
    return SCRIPT.format(**parts, seed=seed, late=late, dtypes=dtypes)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print each explanation")
    options = parser.parse_args()
    rng, rights = random.Random(options.seed), []
    with tempfile.TemporaryDirectory() as folder:
        for cause, name, parts in ((cause, *each) for cause, kinds in PLANTED.items() for each in kinds.items()):
            path, given = Path(folder, f"train{len(rights)}.py"), (parts, rng.randrange(2**31), rng.randrange(100, 300))
            path.write_text(source_of(*given, "torch.float64, torch.float64"))
            assert (runpy.run_path(str(path))["failed"] is None) == (cause == "precision"), name
            path.write_text(source := source_of(*given, "torch.float16, torch.bfloat16"))
            with contextlib.redirect_stderr(io.StringIO()), fplint.watch() as watch:
                step = runpy.run_path(str(path))["failed"]
            found, line = watch.failure, [each.endswith("#") for each in source.splitlines()].index(True) + 1
            right = (found.cause == cause, found.line == line, found.step == step) if found else (False,) * 3
            rights.append((*right, cause == "precision" and bool(found and found.repair)))
            print(f"{name:<32}{cause:<10} step {step}: {'right' if all(right) else f'WRONG: {found}'}", flush=True)
            if options.show and found:
                print(f"    {found.reason}", *([found.repair.edit] if found.repair else []), *found.notes)
    causes, lines, steps, repairs = map(sum, zip(*rights, strict=True))
    print(f"Of {len(rights)}: {causes} causes, {lines} lines and {steps} steps are right.", end=" ")
    print(f"{repairs} of {len(PLANTED['precision'])} precision failures have a repair.")


if __name__ == "__main__":
    main()
