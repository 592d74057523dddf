"""BLOOM, with its linear biases by distance and torch's fused attention."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"hidden_size": 64, "n_layer": 2, "n_head": 8, "vocab_size": 143}
    return transformers.BloomForCausalLM(transformers.BloomConfig(**sizes | options))


def inputs():
    return (torch.randint(143, (2, 13)),)


def call(model, ids):
    return model(ids, use_cache=False).logits


def biases(length):
    slopes = 0.5 ** torch.arange(1, 9)
    back = torch.arange(length)[:, None] - torch.arange(length)
    bias = -slopes[:, None, None] * back
    return bias.masked_fill(back < 0, -torch.inf)


def block(x, parts, bias):
    normed = parts.input_layernorm(x)
    fused = parts.self_attention.query_key_value(normed)
    q, k, v = fused.unflatten(-1, (8, 3, 8)).permute(3, 0, 2, 1, 4)
    y = F.scaled_dot_product_attention(q, k, v, attn_mask=bias.to(x.dtype))
    y = y.permute(0, 2, 1, 3).flatten(2)
    x = x + parts.self_attention.dense(y)
    wide = parts.mlp.dense_h_to_4h(parts.post_attention_layernorm(x))
    wide = F.gelu(wide, approximate="tanh")
    return x + parts.mlp.dense_4h_to_h(wide)


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.body = copy.deepcopy(source.transformer)

    def forward(self, ids):
        x = self.body.word_embeddings(ids)
        x = self.body.word_embeddings_layernorm(x)
        bias = biases(ids.shape[1])
        for parts in self.body.h:
            x = block(x, parts, bias)
        return F.linear(self.body.ln_f(x), self.body.word_embeddings.weight)
