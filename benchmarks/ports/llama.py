"""Llama as an inference engine writes it: fused projections, a stored rotary table and a key-value cache."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 211}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes | options)
    return transformers.LlamaForCausalLM(config)


def inputs():
    return (torch.randint(211, (2, 12)),)


def call(model, ids):
    return model(ids, use_cache=False).logits


def joined(*layers):
    weight = torch.cat([layer.weight.detach() for layer in layers])
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight)
    return linear


class Norm(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.gain = nn.Parameter(source.weight.detach().clone())
        self.eps = source.variance_epsilon

    def forward(self, x):
        wide = x.float()
        power = wide.square().mean(-1, keepdim=True)
        wide = wide / torch.sqrt(power + self.eps)
        return self.gain * wide.to(x.dtype)


def rotate(x, cos, sin):
    low, high = x.chunk(2, dim=-1)
    first = low * cos - high * sin
    second = high * cos + low * sin
    return torch.cat([first, second], dim=-1)


class Block(nn.Module):
    def __init__(self, source, config):
        super().__init__()
        attention, mlp = source.self_attn, source.mlp
        self.heads, self.groups, self.size = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.before, self.between = Norm(source.input_layernorm), Norm(source.post_attention_layernorm)
        self.qkv, self.out = joined(attention.q_proj, attention.k_proj, attention.v_proj), joined(attention.o_proj)
        self.up, self.down = joined(mlp.gate_proj, mlp.up_proj), joined(mlp.down_proj)

    def attend(self, x, cos, sin, cache):
        batch, length, _ = x.shape
        mixed = self.qkv(x).view(batch, length, -1, self.size).transpose(1, 2)
        q, k, v = mixed.split([self.heads, self.groups, self.groups], dim=1)
        q = rotate(q, cos, sin)
        k = rotate(k, cos, sin)
        if cache is not None:
            if self in cache:
                k, v = (torch.cat(pair, dim=2) for pair in zip(cache[self], (k, v), strict=True))
            cache[self] = k, v
        k = k.repeat_interleave(self.heads // self.groups, dim=1)
        v = v.repeat_interleave(self.heads // self.groups, dim=1)
        scores = q @ k.transpose(2, 3)
        scores = scores / self.size**0.5
        future = torch.ones(length, k.shape[2], dtype=torch.bool).triu(k.shape[2] - length + 1)
        scores = scores.masked_fill(future, -torch.inf)
        weights = scores.float().softmax(-1).to(x.dtype)
        heard = weights @ v
        heard = heard.transpose(1, 2).reshape(batch, length, -1)
        return self.out(heard)

    def forward(self, x, cos, sin, cache):
        x = x + self.attend(self.before(x), cos, sin, cache)
        gate, value = self.up(self.between(x)).chunk(2, dim=-1)
        hidden = F.silu(gate) * value
        return x + self.down(hidden)


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        config = source.config
        self.tokens = nn.Embedding.from_pretrained(source.model.embed_tokens.weight.detach().clone(), freeze=False)
        self.blocks = nn.ModuleList(Block(layer, config) for layer in source.model.layers)
        self.final, self.head = Norm(source.model.norm), joined(source.lm_head)
        if config.tie_word_embeddings:
            self.head.weight = self.tokens.weight
        rates = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        angles = torch.outer(torch.arange(256.0), rates)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, ids, cache=None, start=0):
        x = self.tokens(ids)
        positions = torch.arange(start, start + ids.shape[1])
        cos, sin = self.cos[positions], self.sin[positions]
        for block in self.blocks:
            x = block(x, cos, sin, cache)
        x = self.final(x)
        return self.head(x)
