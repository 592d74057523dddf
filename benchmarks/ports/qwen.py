"""Qwen3 as a serving engine writes it: one flat list of tokens, and each residual added inside the next norm."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"hidden_size": 56, "intermediate_size": 88, "num_hidden_layers": 3, "vocab_size": 157, "head_dim": 20}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True}
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes | heads | options))


def inputs():
    return (torch.randint(157, (3, 11)),)


def call(model, ids):
    return model(ids, use_cache=False).logits


def add_and_norm(x, residual, weight):
    total = x.float() if residual is None else x.float() + residual.float()
    variance = (total * total).sum(-1, keepdim=True) / total.shape[-1]
    normed = total * (variance + 1e-6).rsqrt()
    return normed.to(x.dtype) * weight, total.to(x.dtype)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("exponents", torch.arange(0, 20, 2))

    def forward(self, x, positions):
        frequencies = 10000.0 ** (-self.exponents / 20)
        angles = torch.einsum("t,f->tf", positions.float(), frequencies)
        angles = torch.cat((angles, angles), dim=-1)[:, None]
        swapped = torch.cat((-x[..., 10:], x[..., :10]), dim=-1)
        return (x * angles.cos() + swapped * angles.sin()).to(x.dtype)


class Decoder(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.attn, self.mlp, self.rotary = source.self_attn, source.mlp, Rotary()
        self.norms = nn.ParameterList([source.input_layernorm.weight, source.post_attention_layernorm.weight])

    def attend(self, x, positions, requests):
        q = self.attn.q_proj(x).view(-1, 6, 20)
        k = self.attn.k_proj(x).view(-1, 2, 20)
        v = self.attn.v_proj(x).view(-1, 2, 20)
        q = add_and_norm(q, None, self.attn.q_norm.weight)[0]
        k = add_and_norm(k, None, self.attn.k_norm.weight)[0]
        q, k = self.rotary(q, positions), self.rotary(k, positions)
        group = torch.arange(6) // 3
        logits = torch.einsum("qhd,khd->hqk", q, k[:, group]) * 20**-0.5
        same = requests[:, None] == requests
        earlier = positions[:, None] >= positions
        logits = logits.masked_fill(~(same & earlier), torch.finfo(logits.dtype).min)
        probabilities = F.softmax(logits, dim=-1, dtype=torch.float32).to(x.dtype)
        context = torch.einsum("hqk,khd->qhd", probabilities, v[:, group])
        return self.attn.o_proj(context.reshape(len(x), -1))

    def forward(self, x, residual, positions, requests):
        x, residual = add_and_norm(x, residual, self.norms[0])
        x = self.attend(x, positions, requests)
        x, residual = add_and_norm(x, residual, self.norms[1])
        gate, up = self.mlp.gate_proj(x), self.mlp.up_proj(x)
        x = self.mlp.down_proj(F.silu(gate) * up)
        return x, residual


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        body = copy.deepcopy(source.model)
        self.embed, self.last = body.embed_tokens, body.norm.weight
        self.decoders = nn.ModuleList(map(Decoder, body.layers))

    def forward(self, ids):
        count, length = ids.shape
        positions = torch.arange(length).repeat(count)
        requests = torch.arange(count).repeat_interleave(length)
        x, residual = self.embed(ids.flatten()), None
        for decoder in self.decoders:
            x, residual = decoder(x, residual, positions, requests)
        x, _ = add_and_norm(x, residual, self.last)
        return (x @ self.embed.weight.T).view(count, length, -1)
