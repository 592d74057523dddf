import pytest
import torch
from torch import nn


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))


@pytest.fixture
def x():
    return torch.randn(24, 16, generator=torch.Generator().manual_seed(1))
