"""T5's encoder, with a loop over the heads and its own table of relative positions."""

import copy
import math

import torch
import transformers
from torch import nn


def original(**options):
    sizes = {"d_model": 40, "d_kv": 8, "d_ff": 56, "num_layers": 3, "num_heads": 3, "vocab_size": 131}
    buckets = {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 30}
    return transformers.T5EncoderModel(
        transformers.T5Config(feed_forward_proj="gated-gelu", **sizes | buckets | options)
    )


def inputs():
    return (torch.randint(131, (2, 18)),)


def call(model, ids):
    return model(ids).last_hidden_state


def buckets(length):
    offset = torch.arange(length)[None] - torch.arange(length)[:, None]
    distance = offset.abs()
    far = 4 + (torch.log(distance.clamp(min=1) / 4) / math.log(30 / 4) * 4).long()
    return torch.where(distance < 4, distance, far.clamp(max=7)) + 8 * (offset > 0)


def scaled(x, layer):
    size = torch.linalg.vector_norm(x.float(), dim=-1, keepdim=True)
    mean_square = size * size / x.shape[-1]
    return layer.weight * (x * (mean_square + 1e-6) ** -0.5).to(x.dtype)


def attend(x, layer, bias):
    qs, ks, vs = layer.q(x).split(8, -1), layer.k(x).split(8, -1), layer.v(x).split(8, -1)
    heads = []
    for head in range(3):
        scores = torch.bmm(qs[head], ks[head].mT)
        scores = scores + bias[..., head]
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        weights = weights / weights.sum(-1, keepdim=True)
        heads.append(torch.bmm(weights, vs[head]))
    return layer.o(torch.cat(heads, -1))


def feed(x, layer):
    gate = nn.functional.gelu(layer.wi_0(x), approximate="tanh")
    return layer.wo(gate * layer.wi_1(x))


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.parts = copy.deepcopy(source.encoder)

    def forward(self, ids):
        x = self.parts.embed_tokens(ids)
        table = self.parts.block[0].layer[0].SelfAttention.relative_attention_bias
        bias = table(buckets(ids.shape[1]))
        for block in self.parts.block:
            first, second = block.layer
            x = x + attend(scaled(x, first.layer_norm), first.SelfAttention, bias)
            x = x + feed(scaled(x, second.layer_norm), second.DenseReluDense)
        return scaled(x, self.parts.final_layer_norm)
