import torch
from torch import nn


def get_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))


def get_inputs():
    return torch.linspace(-2, 2, 64 * 64).view(64, 64).sin()


def get_optimizer(model):
    return torch.optim.AdamW(get_model().to(torch.bfloat16).parameters())
