"""How often `fplint compare`, `torch.allclose` and `assert_close` tell rounding from bugs, on generated pairs.

    python benchmarks/compare_verdicts.py [--pairs N] [--seed S] [--misses]

Two generators of different design: matmuls over shapes, scales, data kinds and formats; and the outputs of layers.
No tool is told the format or the number of terms. Where fplint answers `only_if`, that format is then
stated, to get a tolerance. A planted bug that changes no element is drawn again.
"""

import argparse
import copy
import random
from collections import defaultdict

import torch
from torch import nn

from fplint.compare.results import compare
from fplint.domain.formats import BF16, FP16, TF32, format_named
from fplint.numerics import fp32_dot, tensor_core_dot
from fplint.numerics.rounding import round_to

DATA = {
    "normal": torch.randn,
    "uniform": torch.rand,
    "relu": lambda *shape: torch.randn(shape).relu(),
    "heavy-tailed": lambda *shape: torch.randn(shape) * torch.randn(shape).exp(),
    "uneven rows": lambda *shape: torch.randn(shape) * (1.5 * torch.randn(shape[0], 1)).exp(),
    "sparse": lambda *shape: torch.randn(shape) * (torch.rand(shape) < 0.2),
}
DTYPES = [torch.float32, torch.float32, torch.float16, torch.bfloat16]


def wrong_element(x):
    x = x.clone(memory_format=torch.contiguous_format)
    x.view(-1)[random.randrange(x.numel())] += (
        random.choice([-1, 1]) * random.uniform(0.2, 2) * x.float().square().mean().sqrt()
    )
    return x


def transposed_tile(x):
    x = x.clone(memory_format=torch.contiguous_format)
    rows = x.view(-1, x.shape[-1]) if x.ndim > 1 and min(x.shape) > 1 else x.view(-1)[: x.numel() // 4 * 4].view(-1, 4)
    size = min(random.choice([4, 8, 16]), *rows.shape)
    i, j = (random.randint(0, length - size) for length in rows.shape)
    rows[i : i + size, j : j + size] = rows[i : i + size, j : j + size].T.clone()
    return x


def matmul_pair(honest):
    m, n = random.choice([(8, 8), (16, 48), (32, 32), (64, 64), (128, 24), (200, 1), (1, 128)])
    k = random.choice([8, 32, 128, 512, 2048, 4096])
    data, dtype = random.choice(list(DATA)), random.choice(DTYPES)
    scale = 10 ** random.uniform(-2, 0) if dtype == torch.float16 else 10 ** random.uniform(-6, 6)
    a, b = DATA[data](m, k) * scale, DATA[data](n, k)
    base, about = a @ b.T, f"{m}x{k}x{n} {data} {dtype}"

    def product(a, b):
        return (a.to(dtype).float() @ b.to(dtype).float().T).to(dtype)

    def reordered():
        order = torch.randperm(k)
        return product(a[:, order], b[:, order])

    def operands(fmt, mode="nearest"):
        return round_to(a, fmt, mode) @ round_to(b, fmt, mode).T

    def dropped():
        keep = torch.arange(k) != (torch.rand(k) * (a.any(0) & b.any(0))).argmax()  # any term that is not all zero
        return product(a[:, keep], b[:, keep])

    kinds = {
        "order of summation": lambda: (product(a, b), reordered()),
        "FMA against pairwise": lambda: (fp32_dot(a[:, None], b), fp32_dot(a[:, None], b, order="pairwise")),
        "against FP64": lambda: (product(a, b), a.double() @ b.double().T),
        "lower format": lambda: (base, product(a, b).float() if dtype != torch.float32 else operands(TF32)),
        "lower operands only": lambda: (
            base,
            operands(random.choice([BF16, FP16 if dtype == torch.float16 else TF32])),
        ),
        "truncated TF32": lambda: (base, operands(TF32, "truncate")),
        "tensor cores": lambda: (base, tensor_core_dot(a[:, None], b, 0, "a100", random.choice(["tf32", "bf16"]))),
    }
    bugs = {
        "dropped term": lambda: (product(a, b), dropped()),
        "wrong element": lambda: (base, wrong_element(reordered())),
        "transposed tile": lambda: (base, transposed_tile(reordered())),
        "scale of 1.001 in FP32": lambda: (base, (a.flip(1) @ b.flip(1).T) * 1.001),
    }
    kind, make = random.choice(list((kinds if honest else bugs).items()))
    return kind, about, *make()


class Apply(nn.Module):
    def __init__(self, first, then):
        super().__init__()
        self.first, self.then = first, then

    def forward(self, x):
        return self.then(self.first(x))


def layer():
    """A name, a module and its input."""
    width, batch = random.choice([32, 96, 256]), random.choice([1, 3, 16])
    tokens, image = torch.randn(batch, 12, width), torch.rand(batch, 8, 12, 12)
    linear = nn.Linear(width, 64)
    layers = {
        "MLP": lambda: (nn.Sequential(linear, nn.GELU(), nn.Linear(64, 40)), tokens),
        "ReLU": lambda: (Apply(linear, torch.relu), tokens),
        "GELU": lambda: (Apply(linear, nn.GELU()), 3 * tokens),
        "tanh": lambda: (Apply(linear, torch.tanh), 4 * tokens),
        "softmax": lambda: (Apply(linear, nn.Softmax(-1)), random.choice([1, 4]) * tokens),
        "log-softmax": lambda: (Apply(linear, nn.LogSoftmax(-1)), tokens),
        "layer norm": lambda: (Apply(linear, nn.LayerNorm(64)), tokens + 1),
        "running sum": lambda: (Apply(linear, lambda y: y.flatten(1).cumsum(1)), tokens),
        "sum of squares": lambda: (Apply(linear, lambda y: y.square().sum((0, 1))), tokens),
        "convolution": lambda: (nn.Conv2d(8, 16, 3), image),
        "CNN": lambda: (nn.Sequential(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3), nn.MaxPool2d(2)), image),
        "LSTM": lambda: (Apply(nn.LSTM(width, 32, batch_first=True), lambda y: y[0]), tokens),
        "transformer": lambda: (nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 64) for _ in range(3))), tokens),
    }
    name = random.choice(list(layers))
    return name, *layers[name]()


def layer_pair(honest):
    name, module, x = layer()
    dtype = random.choice(DTYPES)
    base = module.eval()(x)

    def run(dtype, change=lambda weight: weight):
        other = copy.deepcopy(module)
        for weight in other.parameters():
            weight.copy_(change(weight))
        return other.to(dtype)(x.to(dtype))

    def dropped():
        other = copy.deepcopy(module)
        last = [weight for weight in other.parameters() if weight.ndim > 1][-1].flatten(1)
        last[:, random.randrange(last.shape[1])] = 0
        return other.to(dtype)(x.to(dtype))

    def autocast():
        with torch.autocast("cpu", torch.bfloat16):
            return module(x).float()

    kinds = {
        "against FP64": lambda: (run(dtype), run(torch.float64)),
        "lower format": lambda: (base, run(random.choice(DTYPES[2:])).float()),
        "autocast": lambda: (base, autocast()),
        "rounded weights": lambda: (base, run(torch.float32, lambda weight: round_to(weight, TF32))),
        "state dict": lambda: (module.state_dict(), copy.deepcopy(module).to(random.choice(DTYPES[2:])).state_dict()),
    }
    bugs = {
        "dropped term": lambda: (base, dropped()),
        "wrong element": lambda: (base, wrong_element(run(dtype))),
        "transposed tile": lambda: (base, transposed_tile(run(dtype))),
        "scale of 1.001 in FP32": lambda: (base, run(torch.float64).float() * 1.001),
    }
    kind, make = random.choice(list((kinds if honest else bugs).items()))
    return kind, f"{name} {tuple(x.shape)} {dtype}", *make()


def tensor_pairs(a, b):
    return zip(a.values(), b.values(), strict=True) if isinstance(a, dict) else [(a, b)]


def passes(a, b, **tolerance):
    """`assert_close`, by default with its tolerance for the narrower dtype."""
    for x, y in tensor_pairs(a, b):
        dtype = (max if tolerance else min)(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
        try:
            torch.testing.assert_close(x.to(dtype), y.to(dtype), **tolerance)
        except AssertionError:
            return False
    return True


def score(generator, honest, count, show_misses):
    rows, advice, conditional = defaultdict(list), [], 0
    while sum(map(len, rows.values())) < count:
        kind, about, *pair = generator(honest)
        a, b = random.sample(pair, 2)
        result = compare(a, b)
        if result.verdict == "identical":
            continue
        close = all(torch.allclose(x.double(), y.double()) for x, y in tensor_pairs(a, b))
        rows[kind].append([accepts == honest for accepts in (result.verdict == "rounding", close, passes(a, b))])
        if result.only_if:
            conditional += 1
            result = compare(a, b, formats=[format_named(result.only_if)])
        if result.tolerance:
            advice.append(passes(a, b, **vars(result.tolerance)) and passes(b, a, **vars(result.tolerance)))
        if show_misses and not rows[kind][-1][0]:
            worst = result.entries[0]
            print(f"    missed {kind}, {about}, {worst.distance.relative:.1e}: {worst.reason[:90]}")
    total = [row for group in rows.values() for row in group]
    for kind, group in [*sorted(rows.items()), ("ALL HONEST" if honest else "ALL BUGS", total)]:
        shares = "".join(f"{sum(column) / len(group):14.1%}" for column in zip(*group, strict=True))
        print(f"  {kind:24}{len(group):6}{shares}")
    print(f"  {conditional} of these were called rounding only if a narrower format was used")
    return advice


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=1000, help="from each generator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--misses", action="store_true", help="list the pairs that fplint gets wrong")
    options = parser.parse_args()
    random.seed(options.seed)
    torch.manual_seed(options.seed)
    advice = []
    for title, generator in [("Matmuls", matmul_pair), ("Layers", layer_pair)]:
        print(f"{title + ': right verdicts':26}{'pairs':>6}{'fplint':>14}{'allclose':>14}{'assert_close':>14}")
        for honest in (True, False):
            advice += score(generator, honest, options.pairs // 2, options.misses)
    print(f"The advised rtol and atol pass, in both orders, on {sum(advice)} of {len(advice)} pairs called rounding")


if __name__ == "__main__":
    main()
