"""Distances between the points of a path, which bf16 ruins on one line. Try `fplint profile` on it."""

import torch
from torch import nn


class Odometry(nn.Module):
    def __init__(self):
        super().__init__()
        self.speed = nn.Linear(16, 2)

    def forward(self, sensors, start):
        steps = self.speed(sensors)
        position = start + steps.cumsum(0)
        moved = position[10:] - position[:-10]
        return moved.norm(dim=-1)


def get_model():
    torch.manual_seed(0)
    return Odometry()


def get_inputs():
    return [torch.randn(200, 16), torch.tensor([480.0, 260.0])]
