"""Pairs that compute the same thing. Each is made from a seed, as two callables, their inputs and keywords."""

import copy
from functools import partial

import torch
from torch import bfloat16, float16, float32

from . import module, original, sides


def ported(name, dtypes, seed, **keywords):
    return *sides(module(name), dtypes, seed), keywords


def eager_and_sdpa(name, dtype, seed):
    port = module(name)
    (a, inputs), (b, _) = (original(port, seed, attn_implementation=kind) for kind in ("eager", "sdpa"))
    return partial(port.call, a.to(dtype)), partial(port.call, b.to(dtype)), inputs, {}


def cast(name, dtype, seed):
    port = module(name)
    model, inputs = original(port, seed)
    return partial(port.call, model), partial(port.call, copy.deepcopy(model).to(dtype)), inputs, {}


def autocast(name, seed):
    a, b, inputs = sides(module(name), seed=seed)
    return a, torch.autocast("cpu", bfloat16)(b), inputs, {}


def one_at_a_time(name, dtype, seed):
    a, b, inputs = sides(module(name), (dtype, dtype), seed)
    return a, lambda batch: torch.cat([b(row[None]) for row in batch]), inputs, {}


def cached(name, dtype, seed):
    model, inputs = original(module(name), seed)
    model.to(dtype)

    def decode(ids):
        steps = [model(ids[:, :4], use_cache=True)]
        for place in range(4, ids.shape[1]):
            steps.append(model(ids[:, place : place + 1], past_key_values=steps[-1].past_key_values))
        return torch.cat([step.logits for step in steps], dim=1)

    return lambda ids: model(ids, use_cache=False).logits, decode, inputs, {}


def cached_port(dtype, seed):
    a, b, inputs = sides(module("llama"), (float32, dtype), seed)

    def decode(ids):
        cache = {}
        return torch.cat([b(ids[:, place : place + 1], cache, place) for place in range(ids.shape[1])], dim=1)

    return a, decode, inputs, {}


def inductor(name, dtype, seed, **keywords):
    torch.compiler.reset()
    a, b, inputs = sides(module(name), (dtype, dtype), seed)
    return a, torch.compile(b), inputs, keywords


def pairs(names):
    found = {}
    for name in sorted(names):
        for dtypes in (
            (float32, float32),
            (float32, bfloat16),
            (bfloat16, bfloat16),
            (bfloat16, float32),
            (float32, float16),
        ):
            found[f"{name}: the port, {dtypes[0]} and {dtypes[1]}"] = partial(ported, name, dtypes)
        for dtype in (float32, bfloat16):
            found[f"{name}: the port's gradients, {dtype}"] = partial(ported, name, (float32, dtype), train=True)
            found[f"{name}: Inductor, {dtype}"] = partial(inductor, name, dtype)
            if name in ("llama", "gpt2", "bert", "vit"):
                found[f"{name}: eager and SDPA, {dtype}"] = partial(eager_and_sdpa, name, dtype)
            if len(module(name).inputs()) == 1:
                found[f"{name}: batched and single, {dtype}"] = partial(one_at_a_time, name, dtype)
            if name in ("llama", "gpt2"):
                found[f"{name}: cached and uncached, {dtype}"] = partial(cached, name, dtype)
            if name == "llama":
                found[f"llama: the port's cache, {dtype}"] = partial(cached_port, dtype)
                found[f"llama: Inductor's gradients, {dtype}"] = partial(inductor, name, dtype, train=True)
        found[f"{name}: FP32 and bf16"] = partial(cast, name, bfloat16)
        found[f"{name}: autocast"] = partial(autocast, name)
    return found
