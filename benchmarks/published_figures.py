"""Reproduce, by emulation, error figures that others measured on GPUs, and show where cheap emulation falls short.

python benchmarks/published_figures.py
"""

import math

import torch

from fplint.domain.formats import BF16, E4M3, FP16, TF32
from fplint.numerics import fp32_dot, tensor_core_dot
from fplint.numerics.rounding import round_scaled, round_to


def row(label, ours, expected):
    print(f"  {label:56}{ours:>24}{expected:>24}")


def relative(result, exact):
    return ((result - exact).norm() / exact.norm()).item()


def rounded_operands():
    a, b = torch.randn(2, 1024, 1024)
    exact = a.double() @ b.double()
    for label, rounding, expected in [
        ("tf32", lambda x: round_to(x, TF32), "2.9e-04"),
        ("fp16", lambda x: round_to(x, FP16), "2.9e-04"),
        ("truncated tf32", lambda x: round_to(x, TF32, "truncate"), "7.6e-04"),
        ("bf16", lambda x: round_to(x, BF16), "2.3e-03"),
        ("e4m3", lambda x: round_scaled(x, E4M3), "3.7e-02"),
    ]:
        row(f"normal data, {label} operands", f"{relative(rounding(a) @ rounding(b), exact):.2e}", expected)
    product = round_to(a, BF16) @ round_to(b, BF16)
    row(
        "added by a bf16 result",
        f"{relative(round_to(product, BF16), exact) / relative(product, exact) - 1:.0%}",
        "22%",
    )


def mi300x():
    torch.manual_seed(8888)
    a, b = torch.randn(1024, 1024), torch.randn(1024, 1024)
    error = round_to(a, TF32, "truncate") @ round_to(b, TF32, "truncate") - a.double() @ b.double()
    row('MI300X at "high", RMS error', f"{error.square().mean().sqrt():.4e}", "2.4637e-02")


def a100():
    """PyTorch's CUDA notes give the largest error of 10,240 squared outputs, which is too many to emulate.

    So the largest is estimated from a sample: each output's error is normal, with a deviation of its own.
    """
    size = 10_240
    a, b = torch.randn(2, 96, size)
    exact = a.double() @ b.double().T
    tf32 = (tensor_core_dot(a[:, None], b, gpu="a100", fmt="tf32") - exact).std().expand(1)
    # An FMA chain's deviation follows the sizes of its partial sums, which differ much between outputs.
    chains = (torch.randn(size).cumsum(0) for _ in range(20_000))
    spreads = torch.stack([chain.abs().log2().floor().exp2().norm() for chain in chains]).double()
    fp32 = spreads * (fp32_dot(a[:, None], b) - exact).std() / spreads.square().mean().sqrt()
    for label, deviations, expected in [("TF32", tf32, "0.17"), ("FP32", fp32, "0.003")]:
        levels = deviations.mean() * torch.linspace(4, 20, 200)
        exceeding = torch.erfc(levels[:, None] / deviations / math.sqrt(2)).mean(1) * size**2
        row(f"A100, {label}, largest error (estimated from a sample)", f"{levels[exceeding > 0.7][-1]:.2g}", expected)


def fp32_orders():
    a, b = [1.907607, -0.7862027, 1.147311, 0.9604002], [-0.9355, -0.6915108, 1.72447, -0.7097529]
    for order, expected in [("fma", "0.055957756937"), ("pairwise", "0.055957674980"), ("serial", "0.055957734585")]:
        row(f"four-term dot product, {order}", f"{fp32_dot(a, b, order=order):.12f}", expected)
    a, b = torch.rand(2, 400, 400)
    one, other = fp32_dot(a[:, None], b.T), a @ b
    row("400 x 400 in two orders, largest difference", f"{(one - other).abs().max():.0e}", "1e-04")
    row("400 x 400 in two orders, relative L2", f"{relative(one, other):.0e}", "3e-07")


def true_over_cheap():
    def exact_and_cheap(fmt, **settings):
        def both(a, b):
            cheap = round_to(a, fmt) @ round_to(b, fmt).T
            return tensor_core_dot(a[:, None], b, fmt=fmt, **settings), cheap

        return both

    for label, sample, both, expected in [
        ("TF32, positive data, A100", torch.rand, exact_and_cheap(TF32, gpu="a100"), "1.3, 8.8, 73"),
        ("FP8, positive data, H100", lambda *shape: 448 * torch.rand(shape), exact_and_cheap(E4M3), "6.6, 104, 687"),
        ("FP16 accumulator, A100", torch.randn, exact_and_cheap(FP16, gpu="a100", accumulate="fp16"), "4, 9, 19"),
        ("FMA chain against CPU BLAS", torch.randn, lambda a, b: (fp32_dot(a[:, None], b), a @ b.T), "2, 4, 7"),
    ]:
        ratios = []
        for terms in (768, 4096, 16_384):
            a, b = sample(2, 32, terms)
            true, cheap = (relative(result, a.double() @ b.double().T) for result in both(a, b))
            ratios.append(f"{true / cheap:.3g}")
        row(label, ", ".join(ratios), expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    row("", "emulated", "expected")
    rounded_operands()
    mi300x()
    a100()
    fp32_orders()
    print("The hardware's error over that of rounded operands multiplied in FP32, at K = 768, 4,096 and 16,384")
    true_over_cheap()
