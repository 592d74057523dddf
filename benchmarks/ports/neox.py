"""GPT-NeoX, which rotates a quarter of each head and runs attention beside the MLP."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 100, "num_hidden_layers": 2, "vocab_size": 167}
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(num_attention_heads=2, **sizes | options))


def inputs():
    return (torch.randint(167, (2, 15)),)


def call(model, ids):
    return model(ids, use_cache=False).logits


def spin(x):
    theta = torch.arange(x.shape[1])[:, None, None] / 10000 ** (torch.arange(4) / 4)
    a, b, rest = x.split([4, 4, 24], dim=-1)
    parts = [a * theta.cos() - b * theta.sin(), b * theta.cos() + a * theta.sin(), rest]
    return torch.cat(parts, dim=-1).to(x.dtype)


def layer_norm(x, layer):
    deviation = x - x.mean(-1, keepdim=True)
    spread = (deviation.square().mean(-1, keepdim=True) + layer.eps).sqrt()
    return deviation / spread * layer.weight + layer.bias


def attention(x, layer):
    q, k, v = layer.query_key_value(x).view(*x.shape[:2], 2, 96).chunk(3, dim=-1)
    q, k = spin(q), spin(k)
    y = F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True)
    return layer.dense(y.transpose(1, 2).reshape(x.shape))


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.body, self.head = copy.deepcopy(source.gpt_neox), copy.deepcopy(source.get_output_embeddings())

    def forward(self, ids):
        x = self.body.embed_in(ids)
        for layer in self.body.layers:
            attended = attention(layer_norm(x, layer.input_layernorm), layer.attention)
            normed = layer_norm(x, layer.post_attention_layernorm)
            hidden = F.gelu(layer.mlp.dense_h_to_4h(normed))
            x = x + attended + layer.mlp.dense_4h_to_h(hidden)
        return self.head(layer_norm(x, self.body.final_layer_norm))
