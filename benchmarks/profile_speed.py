"""The profiler's time and memory, as ratios within one run.

python benchmarks/profile_speed.py [passes] [exact] [train] [generate] [explain] [layers] [memory]

Times are CPU times. `memory` needs about 12 GB.
"""

import argparse
import copy
import multiprocessing
import resource
import time
from collections import Counter
from itertools import pairwise
from unittest import mock

import models
import torch
import transformers
from scipy.stats import spearmanr
from torch import nn

import fplint
from fplint.profiler.explaining import Explanations
from fplint.profiler.ranks import Ranks


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def smollm2_and_its_forward_pass():
    model, ids = models.load("smollm2"), models.tokens("smollm2", " ".join(models.TEXTS))[:, :128]
    wide = copy.deepcopy(model).double().requires_grad_(False)
    return model, ids, sorted(seconds(lambda: wide(ids)) for _ in range(5))[2]


def explain():
    """Times the explanation alone, under a budget so loose that no repair is searched for."""
    model, ids, forward = smollm2_and_its_forward_pass()
    report, times = Explanations.report, []

    def timed(*args, **kwargs):
        start = time.process_time()
        found = report(*args, **kwargs)
        times.append(time.process_time() - start)
        return found

    for recipe in ("bf16", "autocast-bf16", "highest"):
        with mock.patch.object(Explanations, "report", timed):
            blame = fplint.profile(model, ids, budget=0.5, formats="bf16", explain=recipe).blame[recipe]
        cost = f"{times[-1] / forward:.1f} FP64 forward passes"
        print(f"SmolLM2-135M, 128 tokens: explaining {recipe} costs {cost}; its shares sum to {blame.total:.3f}")


def staged(title, unit, profile):
    """Print the profile's time, and that of each stage that its progress bar names. Return the time."""
    marks, stages = [("starting", time.process_time())], Counter()
    ranks = Ranks(lambda label, *_: marks.append((label.partition(" of 2^")[0], time.process_time())))
    with mock.patch("fplint.api.profiling.Ranks", lambda: ranks):
        profile()
    for (label, start), (_, end) in pairwise([*marks, ("", time.process_time())]):
        stages[label] += end - start
    print(f"SmolLM2-135M, {title} costs {stages.total() / unit:.0f} times its call in FP64, which takes {unit:.2f} s")
    for label, spent in stages.items():
        print(f"  {spent / unit:6.1f}  {label}")
    return stages.total()


def train():
    model, ids, forward = smollm2_and_its_forward_pass()
    staged("128 tokens: --train", forward, lambda: fplint.profile(model, ids, labels=ids, train=True))


def generate():
    model, ids = models.load("smollm2"), models.tokens("smollm2", models.TEXTS[0])[:, :32]
    call = {"input_ids": ids, "max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "use_cache": True}
    wide = copy.deepcopy(model).double()
    once = sorted(seconds(lambda: wide.generate(**call)) for _ in range(3))[1]
    staged("32 tokens and 16 new ones: `generate`", once, lambda: fplint.profile(model.generate, **call))


def smollm2(with_exact):
    model, ids, forward = smollm2_and_its_forward_pass()
    reports = []
    default = staged("128 tokens: the default profile", forward, lambda: reports.append(fplint.profile(model, ids)))
    if with_exact:
        exact = seconds(lambda: reports.append(fplint.profile(model, ids, method="exact")))
        print(f"  and is {exact / default:.1f}x faster than --method exact")
        for fmt in ("tf32", "bf16", "fp16"):
            correlation = spearmanr(*([layer.sensitivity[fmt] for layer in each.layers] for each in reports))[0]
            print(f"  whose sensitivities in {fmt} have a rank correlation of {correlation:.3f} with its own")


def layers():
    def profile(depth):
        blocks = (nn.TransformerEncoderLayer(128, 4, 256, batch_first=True, norm_first=True) for _ in range(depth))
        model, x = nn.Sequential(*blocks), torch.randn(2, 32, 128)
        return seconds(lambda: fplint.profile(model, x))

    print(f"Ten times the layers (30 to 300) take {profile(100) / min(profile(10), profile(10)):.1f}x the time")


def memory():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config)
    weights = sum(each.numel() for each in model.parameters())
    report = fplint.profile(model, torch.randint(1000, (1, 8)), explain="bf16")
    assert report.blame["bf16"].lines
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{weights / 1e9:.2f}B parameters, 8 tokens: the process peaks at {peak / (4 * weights):.2f}x the FP32 weights"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    every = ["passes", "exact", "train", "generate", "explain", "layers", "memory"]
    parser.add_argument("parts", nargs="*", default=every)
    parts = parser.parse_args().parts
    fplint.profile(nn.Linear(8, 8), torch.randn(8, 8))  # torch imports much on first use
    if {"passes", "exact"} & set(parts):
        smollm2("exact" in parts)
    for part in (train, generate, explain, layers):
        if part.__name__ in parts:
            part()
    if "memory" in parts:  # in a process of its own, whose peak is this profile's
        process = multiprocessing.get_context("spawn").Process(target=memory)
        process.start()
        process.join()


if __name__ == "__main__":
    main()
