"""GPT-2 as plain functions over a state dict, with split projections and every formula written out."""

import math

import torch
import transformers
from torch import nn


def original(**options):
    sizes = {"n_embd": 48, "n_head": 4, "n_layer": 3, "vocab_size": 199, "n_positions": 32}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes | options))


def inputs():
    return (torch.randint(199, (2, 10)),)


def call(model, ids):
    return model(ids, use_cache=False).logits


def norm(x, gain, shift):
    centred = x - x.mean(-1, keepdim=True)
    variance = x.var(-1, keepdim=True, unbiased=False)
    scaled = centred * torch.rsqrt(variance + 1e-5)
    return scaled * gain + shift


def gelu(x):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return 0.5 * x * (1 + torch.tanh(inner))


def heads(x):
    return x.unflatten(-1, (4, -1)).transpose(1, 2)


def attention(x, w):
    q = heads(x @ w["q_weight"] + w["q_bias"])
    k = heads(x @ w["k_weight"] + w["k_bias"])
    v = heads(x @ w["v_weight"] + w["v_bias"])
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    allowed = torch.ones(scores.shape[-2:]).tril().bool()
    scores = torch.where(allowed, scores, -1e4)
    weights = torch.softmax(scores, dim=-1)
    merged = (weights @ v).transpose(1, 2).flatten(2)
    return merged @ w["attn_c_proj_weight"] + w["attn_c_proj_bias"]


def block(x, w):
    normed = norm(x, w["ln_1_weight"], w["ln_1_bias"])
    x = x + attention(normed, w)
    normed = norm(x, w["ln_2_weight"], w["ln_2_bias"])
    hidden = gelu(normed @ w["mlp_c_fc_weight"] + w["mlp_c_fc_bias"])
    return x + hidden @ w["mlp_c_proj_weight"] + w["mlp_c_proj_bias"]


def weights_of(module):
    found = {name.replace(".", "_"): value.detach().clone() for name, value in module.named_parameters()}
    for kind in ("weight", "bias"):
        if (fused := found.pop(f"attn_c_attn_{kind}", None)) is not None:
            found |= {f"{name}_{kind}": part.clone() for name, part in zip("qkv", fused.chunk(3, -1), strict=True)}
    return nn.ParameterDict(found)


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        body = source.transformer
        self.layers = nn.ModuleList(map(weights_of, body.h))
        self.words, self.places, self.last = map(weights_of, (body.wte, body.wpe, body.ln_f))

    def forward(self, ids):
        x = self.words["weight"][ids]
        x = x + self.places["weight"][: ids.shape[1]]
        for w in self.layers:
            x = block(x, w)
        x = norm(x, self.last["weight"], self.last["bias"])
        return x @ self.words["weight"].T
