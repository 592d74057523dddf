"""Mixtral with complex rotary embeddings, so that its query and key weights are permuted, and a module per expert."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F

HEADS, GROUPS, SIZE, WINDOW = 4, 2, 12, 6


def original(**options):
    sizes = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 173}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "sliding_window": WINDOW}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=4, **sizes | heads | options))


def inputs():
    return (torch.randint(173, (2, 14)),)


def call(model, ids):
    return model(ids, use_cache=False).logits


def own(tensor):
    return nn.Parameter(tensor.detach().clone())


def paired(weight):
    return own(weight.unflatten(0, (-1, 2, SIZE // 2)).transpose(1, 2).flatten(0, 2))


def rms_norm(x, gain):
    inverse = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5)
    return (x.float() * inverse).type_as(x) * gain


def turned(x, phases):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    pairs = pairs * phases[:, None]
    return torch.view_as_real(pairs).flatten(-2).type_as(x)


class Expert(nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        self.w1, self.w3 = map(own, gate_up.chunk(2))
        self.w2 = own(down)

    def forward(self, x):
        gate = F.linear(x, self.w1)
        hidden = gate * gate.sigmoid() * F.linear(x, self.w3)
        return F.linear(hidden, self.w2)


class Layer(nn.Module):
    def __init__(self, source):
        super().__init__()
        attention, experts = source.self_attn, source.mlp.experts
        self.wq, self.wk = paired(attention.q_proj.weight), paired(attention.k_proj.weight)
        self.wv, self.wo = own(attention.v_proj.weight), own(attention.o_proj.weight)
        self.gains = nn.ParameterList([own(source.input_layernorm.weight), own(source.post_attention_layernorm.weight)])
        self.router = own(source.mlp.gate.weight)
        self.experts = nn.ModuleList(map(Expert, experts.gate_up_proj, experts.down_proj))

    def attention(self, x, phases, visible):
        q = F.linear(x, self.wq).unflatten(-1, (HEADS, SIZE))
        k = F.linear(x, self.wk).unflatten(-1, (GROUPS, SIZE))
        v = F.linear(x, self.wv).unflatten(-1, (GROUPS, SIZE))
        q, k = turned(q, phases), turned(k, phases)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, enable_gqa=True)
        return F.linear(y.transpose(1, 2).flatten(2), self.wo)

    def mixture(self, x):
        scores = F.linear(x, self.router)
        best, chosen = scores.topk(2)
        shares = best.float().softmax(-1).type_as(x)
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, rank = torch.where(chosen == number)
            total[rows] += shares[rows, rank, None] * expert(x[rows])
        return total

    def forward(self, x, phases, visible):
        h = x + self.attention(rms_norm(x, self.gains[0]), phases, visible)
        normed = rms_norm(h, self.gains[1])
        return h + self.mixture(normed.flatten(0, 1)).view_as(h)


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.table, self.gain = own(source.model.embed_tokens.weight), own(source.model.norm.weight)
        self.layers, self.output = nn.ModuleList(map(Layer, source.model.layers)), own(source.lm_head.weight)

    def forward(self, ids):
        places = torch.arange(ids.shape[1])
        rates = 1.0 / 1e6 ** (torch.arange(0, SIZE, 2).float() / SIZE)
        angles = places[:, None] * rates
        phases = torch.polar(torch.ones_like(angles), angles)
        ago = places[:, None] - places
        visible = (ago >= 0) & (ago < WINDOW)
        h = F.embedding(ids, self.table)
        for layer in self.layers:
            h = layer(h, phases, visible)
        return F.linear(rms_norm(h, self.gain), self.output)
