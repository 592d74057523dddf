"""Llama 3 as a textbook writes it, with one small module for each part and rescaled rotary frequencies."""

import math

import torch
import transformers
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, KV_HEADS, HEAD = 96, 6, 3, 16


def original(**options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 160, "num_hidden_layers": 4, "vocab_size": 251}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "rms_norm_eps": 1e-5}
    rope = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(rope_parameters=rope, **sizes | heads | options))


def inputs():
    return (torch.randint(251, (2, 40)),)


def call(model, ids):
    return model(ids, use_cache=False).logits


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        dtype = x.dtype
        x = x.to(torch.float32)
        rms = torch.sqrt(torch.mean(x**2, dim=-1, keepdim=True) + 1e-5)
        return (x / rms).to(dtype) * self.scale


def rope_tables(length):
    inv_freq = 1.0 / (500000.0 ** (torch.arange(0, HEAD, 2).float() / HEAD))
    smooth = ((64 * inv_freq / (2 * math.pi) - 1) / 3).clamp(0, 1)
    inv_freq = (1 - smooth) * inv_freq / 8 + smooth * inv_freq
    freqs = torch.outer(torch.arange(length).float(), inv_freq).repeat(1, 2)
    return freqs.cos(), freqs.sin()


def apply_rope(x, cos, sin):
    x1, x2 = x[..., : HEAD // 2], x[..., HEAD // 2 :]
    rotated = torch.cat((-x2, x1), dim=-1)
    return x * cos.to(x.dtype) + rotated * sin.to(x.dtype)


def repeat_kv(x):
    batch, _, length, _ = x.shape
    x = x[:, :, None].expand(batch, KV_HEADS, 2, length, HEAD)
    return x.reshape(batch, HEADS, length, HEAD)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, KV_HEADS * HEAD, bias=False)
        self.wv, self.wo = nn.Linear(WIDTH, KV_HEADS * HEAD, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x, cos, sin, mask):
        batch, length, _ = x.shape
        q = self.wq(x).view(batch, length, HEADS, HEAD).transpose(1, 2)
        k = self.wk(x).view(batch, length, KV_HEADS, HEAD).transpose(1, 2)
        v = self.wv(x).view(batch, length, KV_HEADS, HEAD).transpose(1, 2)
        q = apply_rope(q, cos, sin)
        k = apply_rope(k, cos, sin)
        k, v = repeat_kv(k), repeat_kv(v)
        scores = torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(HEAD)
        scores = scores + mask
        probs = F.softmax(scores.float(), dim=-1).type_as(q)
        out = torch.matmul(probs, v)
        out = out.transpose(1, 2).contiguous().view(batch, length, WIDTH)
        return self.wo(out)


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 160, bias=False), nn.Linear(WIDTH, 160, bias=False)
        self.down = nn.Linear(160, WIDTH, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.feed_forward, self.norm1, self.norm2 = Attention(), FeedForward(), RMSNorm(), RMSNorm()

    def forward(self, x, cos, sin, mask):
        h = x + self.attention(self.norm1(x), cos, sin, mask)
        return h + self.feed_forward(self.norm2(h))


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(251, WIDTH), nn.ModuleList(Block() for _ in range(4))
        self.norm, self.head = RMSNorm(), nn.Linear(WIDTH, 251, bias=False)
        self.load_state_dict(dict(zip(self.state_dict(), source.state_dict().values(), strict=True)))

    def forward(self, ids):
        length = ids.shape[1]
        x = self.embedding(ids)
        cos, sin = rope_tables(length)
        mask = torch.triu(torch.full((length, length), float("-inf")), diagonal=1).to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        return self.head(self.norm(x))
