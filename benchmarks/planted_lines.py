"""Whether the profiler blames a planted lossy line, and whether its repair does what it says.

    python benchmarks/planted_lines.py [--models N] [--seed S] [--show]

Each model is a random stack of ordinary lines with one lossy line among them, profiled in bf16. To check a repair, the
source is rewritten as its sentence says, and run by plain PyTorch on the CPU against the FP64 model.
"""

import argparse
import ast
import copy
import random
import runpy
import tempfile
from pathlib import Path

import torch
from torch import nn

import fplint

ORDINARY = [
    ["h = self.{linear}(h)", "h = F.gelu(h)"],
    ["g = self.{linear}(h)", "h = h + torch.tanh(g)"],
    ["h = F.layer_norm(h, h.shape[-1:])"],
    ["g = self.{linear}(h)", "h = h * torch.sigmoid(g)", "h = h * 2"],
    ["q = self.{linear}(h)", "h = h + F.scaled_dot_product_attention(q, h, h, is_causal=True)"],
    ["g = h.pow(2).mean(-1, keepdim=True)", "h = h * torch.rsqrt(g + 1e-6)"],
    ["h = h + 0.3 * h.roll(1, 1)"],
]
# The lossy line ends with "#". {big} is a number of a few hundred.
PLANTED = {
    "running sum": [
        "total = torch.zeros(h.shape[0], h.shape[2], dtype=h.dtype)",
        "g = h.abs()",
        "for step in range(4 * h.shape[1]):",
        "    total = total + g[:, step % h.shape[1]] #",
        "h = h * (total[:, None] / 256)",
    ],
    "moving average": [
        "state = torch.ones(h.shape[0], h.shape[2], dtype=h.dtype)",
        "for step in range(3 * h.shape[1]):",
        "    state = 0.995 * state + 0.005 * h[:, step % h.shape[1]] #",
        "h = h * state[:, None]",
    ],
    "offset": ["g = h + {big} #", "h = g - g.mean(-1, keepdim=True).round()"],
    "one-pass variance": [
        "g = 0.5 * h + 4",
        "spread = (g * g).mean(-1, keepdim=True) - g.mean(-1, keepdim=True) ** 2 #",
        "h = h * spread * 4",
    ],
    "angles": [
        "angle = (torch.arange(h.shape[1], dtype=h.dtype)[:, None] + {big}) * 0.37 #",
        "h = h + torch.sin(angle)",
    ],
    "log of one plus": ["g = 0.01 * torch.sigmoid(h)", "g = torch.log(1 + g) #", "h = h * (200 * g)"],
    "one minus cos": ["g = 0.1 * torch.tanh(h)", "g = 1 - torch.cos(g) #", "h = h + 300 * g"],
    "saturated sigmoid": ["p = torch.sigmoid(0.3 * h + 4.5) #", "g = 1 - p", "h = h * (80 * g)"],
    "literal decay": [
        "decay = torch.tensor(0.997, dtype=h.dtype) #",
        "h = h * 4 * decay ** {big}",
    ],
    "FP8 cache": ["kept = (h * 0.01).to(torch.float8_e4m3fn) #", "h = kept.to(h.dtype) * 100"],
    "differences of a prefix sum": ["g = (h + 3).cumsum(1) #", "h = g.diff(dim=1, prepend=g[:, :1] * 0) - 3"],
    "large logits": ["g = 3 * h + {big} #", "h = h + 8 * g.softmax(-1)"],
    "exp minus one": ["g = torch.exp(0.02 * h) - 1 #", "h = 50 * g"],
    "gate near one": ["keep = 1 - 0.004 * torch.sigmoid(h) #", "h = h * 2 * keep ** {big}"],
}
WIDTH, TOKENS = 32, 64


def source_of(kind, rng):
    """Return a model's source, and the number of its lossy line."""
    blocks = [rng.choice(ORDINARY) for _ in range(rng.randint(2, 5))]
    blocks.insert(rng.randint(0, len(blocks)), PLANTED[kind])
    big = rng.randrange(200, 500)
    body = [line.format(linear=f"linear{at}", big=big) for at, block in enumerate(blocks) for line in block]
    lines = [
        *("import torch", "import torch.nn.functional as F", "class Model(torch.nn.Module):"),
        *("    def __init__(self):", "        super().__init__()"),
        *(f"        self.linear{at} = torch.nn.Linear({WIDTH}, {WIDTH})" for at in range(len(blocks) + 1)),
        "    def forward(self, h):",
        *(f"        {line}" for line in (*body, f"h = self.linear{len(blocks)}(h)", "return h")),
    ]
    return "\n".join(lines) + "\n", next(at for at, line in enumerate(lines, 1) if line.endswith("#"))


def up(value):
    if isinstance(value, nn.Linear):
        return lambda x: nn.functional.linear(x, value.weight.float(), value.bias.float())
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def down(value):
    if isinstance(value, nn.Linear):
        return lambda x: nn.functional.linear(x, value.weight.bfloat16(), value.bias.bfloat16())
    return value.bfloat16() if isinstance(value, torch.Tensor) and value.dtype == torch.float32 else value


class ByHand(ast.NodeTransformer):
    """Casts what a line of the repair reads up to FP32, and what any other line reads back down."""

    def __init__(self, lines):
        self.lines = lines

    def visit_Name(self, node):
        is_read = isinstance(node.ctx, ast.Load) and node.id not in ("torch", "F", "self", "range")
        return self.cast(node) if is_read else node

    def visit_Attribute(self, node):
        if node.attr.startswith("float8") and node.lineno in self.lines:
            return ast.parse("torch.float32", mode="eval").body
        return self.cast(node) if node.attr.startswith("linear") else self.generic_visit(node)

    def visit_Return(self, node):
        return node

    def cast(self, node):
        return ast.Call(ast.Name("up" if node.lineno in self.lines else "down", ast.Load()), [node], [])


def error_by_hand(source, model, x, lines, tensors=(), inputs=False):
    """Return the error in bf16, with these lines, these weights and perhaps the inputs in FP32."""
    tree, names, plain = ast.parse(source), {"up": up, "down": down}, {}
    ByHand(lines).visit(tree.body[-1].body[-1])
    exec(ast.unparse(ast.fix_missing_locations(tree)), names)
    exec(source.replace("torch.float8_e4m3fn", "torch.float64"), plain)
    edited = copy.deepcopy(model)
    for name, weight in edited.named_parameters():
        weight.data = weight.data if name in tensors else weight.data.bfloat16()
    with torch.no_grad():
        reference = plain["Model"].forward(copy.deepcopy(model).double(), x.double())
        found = names["Model"].forward(edited, x if inputs else x.bfloat16())
    return float((found - reference).norm() / reference.norm())


def lossy_model(kind, rng, path):
    """Return a model whose error the planted lines at least triple. A norm after them can undo their harm."""
    for _ in range(100):
        source, planted = source_of(kind, rng)
        path.write_text(source)
        torch.manual_seed(rng.randrange(2**31))
        model, x = runpy.run_path(str(path))["Model"](), torch.randn(4, TOKENS, WIDTH)
        first = planted - next(at for at, line in enumerate(PLANTED[kind]) if line.endswith("#"))
        block = range(first, first + len(PLANTED[kind]))
        if error_by_hand(source, model, x, ()) > 3 * error_by_hand(source, model, x, block):
            return source, planted, model, x
    raise SystemExit(f"no model loses much to its {kind}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print the source and report of each miss")
    options = parser.parse_args()
    rng, on_top, repaired, agreeing = random.Random(options.seed), 0, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for number in range(options.models):
            kind = list(PLANTED)[number % len(PLANTED)]
            source, planted, model, x = lossy_model(kind, rng, Path(folder, f"model{number}.py"))
            report = fplint.profile(copy.deepcopy(model), x, explain="bf16", formats="bf16", budget=2e-2)
            blame = report.blame["bf16"]
            is_top = bool(blame.lines) and blame.lines[0].line == planted
            share = sum(line.share for line in blame.lines if line.line == planted)
            row, agrees = (
                f"{kind:<28} error {blame.error:.1e}, {share:4.0%} planted, {'top' if is_top else 'MISSED'}",
                True,
            )
            if blame.repair:
                wide = {each.line for each in blame.repair.lines}
                by_hand = error_by_hand(source, model, x, wide, blame.repair.tensors, "the inputs" in blame.repair.edit)
                agrees = abs(by_hand / blame.repair.error - 1) <= 0.2
                row += f"; {len(wide)} lines wide give {blame.repair.error:.1e}, by hand {by_hand:.1e}"
                repaired, agreeing = repaired + 1, agreeing + agrees
            on_top += is_top
            print(row, flush=True)
            if options.show and not (is_top and agrees):
                print(source, report)
    print(
        f"On top in {on_top} of {options.models}. Of {repaired} repairs, {agreeing} are within 20% when made by hand."
    )


if __name__ == "__main__":
    main()
