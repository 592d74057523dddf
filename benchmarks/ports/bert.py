"""BERT with the sequence first, einsum for attention and a padding mask."""

import copy

import torch
import transformers
from torch import nn
from torch.nn import functional as F


def original(**options):
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 3}
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=150, max_position_embeddings=40, **sizes | options)
    )


def inputs():
    mask = torch.arange(9) < torch.tensor([[9], [6], [4]])
    return torch.randint(1, 150, (3, 9)) * mask, mask.long(), torch.randint(2, (3, 9))


def call(model, ids, mask, kinds):
    result = model(ids, attention_mask=mask, token_type_ids=kinds)
    return result.last_hidden_state, result.pooler_output


def norm(x, layer):
    return F.layer_norm(x, x.shape[-1:], layer.weight, layer.bias, eps=1e-12)


class Layer(nn.Module):
    def __init__(self, source):
        super().__init__()
        own, after = source.attention.self, source.attention.output
        self.q, self.k, self.v, self.o, self.norm1 = own.query, own.key, own.value, after.dense, after.LayerNorm
        self.fc1, self.fc2, self.norm2 = source.intermediate.dense, source.output.dense, source.output.LayerNorm

    def forward(self, x, penalty):
        q = self.q(x).unflatten(2, (3, 16))
        k = self.k(x).unflatten(2, (3, 16))
        v = self.v(x).unflatten(2, (3, 16))
        q = q * 0.25
        scores = torch.einsum("sbhd,tbhd->bhst", q, k)
        scores = scores + penalty[:, None, None, :]
        weights = scores.softmax(3)
        mixed = torch.einsum("bhst,tbhd->sbhd", weights, v)
        attended = self.o(mixed.flatten(2))
        x = norm(attended + x, self.norm1)
        hidden = F.gelu(self.fc1(x))
        return norm(self.fc2(hidden) + x, self.norm2)


class Port(nn.Module):
    def __init__(self, source):
        super().__init__()
        source = copy.deepcopy(source)
        tables = source.embeddings
        self.words, self.places = tables.word_embeddings, tables.position_embeddings
        self.kinds, self.first_norm = tables.token_type_embeddings, tables.LayerNorm
        self.stack = nn.ModuleList(map(Layer, source.encoder.layer))
        self.pool = source.pooler.dense

    def forward(self, ids, mask, kinds):
        positions = torch.arange(ids.shape[1])
        x = self.words(ids.T) + self.places(positions)[:, None]
        x = x + self.kinds(kinds.T)
        x = norm(x, self.first_norm)
        penalty = (1 - mask).to(x.dtype) * -10000.0
        for layer in self.stack:
            x = layer(x, penalty)
        pooled = torch.tanh(self.pool(x[0]))
        return x.transpose(0, 1), pooled
