"""Trains a small text classifier. It runs and its loss falls, yet it has real precision bugs: `fplint check` it."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Classifier(nn.Module):
    def __init__(self, vocabulary, classes, table_dtype, width=256):
        super().__init__()
        self.table = nn.Embedding(vocabulary, width).to(table_dtype)  # most of the memory
        self.body = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())
        self.head = nn.Sequential(nn.Linear(width, classes), nn.Softmax(dim=-1))

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens).float().mean(dim=1)))


def class_weights(counts):
    weights = 1 / torch.tensor(counts, dtype=torch.float32).sqrt()
    weights = weights / weights.sum()
    if weights.sum() != 1:
        print("warning: the class weights do not add up to one")
    return weights


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--table-dtype", choices=DTYPES, default="bf16")
    return parser.parse_args()


def main():
    args = parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Classifier(vocabulary=100, classes=3, table_dtype=DTYPES[args.table_dtype]).to(device)
    weights = class_weights([500, 300, 200]).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    for step in range(args.steps):
        tokens = torch.randint(100, (128, 4), device=device)
        labels = tokens.amax(dim=-1) % 3
        loss = F.nll_loss(torch.log(model(tokens)), labels, weight=weights)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
