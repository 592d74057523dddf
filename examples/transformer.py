"""A small language model that needs no download: `fplint profile examples/transformer.py`.

Random weights hide what real ones do, so this one first learns to continue arithmetic sequences, for a few seconds.
"""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, LENGTH, WIDTH = 64, 32, 128


class Block(nn.Module):
    def __init__(self, heads=4):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.up(self.norm2(x)))
        return x + self.down(hidden)


class Transformer(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(self.norm(x))}


def sequences(count):
    start, step = torch.randint(VOCABULARY, (count, 1)), torch.randint(1, 4, (count, 1))
    return (start + step * torch.arange(LENGTH)) % VOCABULARY


def get_loss(output, ids):
    return functional.cross_entropy(output["logits"][:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def get_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def get_model():
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(60):
        ids = sequences(8)
        get_loss(model(ids), ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def get_inputs():
    for _ in range(4):
        yield sequences(8)
