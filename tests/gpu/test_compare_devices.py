"""Two implementations on different devices."""

import copy

import pytest
import torch
from torch import nn

import fplint

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_on_the_gpu_is_compared_with_one_on_the_cpu(dtype):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.Dropout(), nn.Linear(64, 8)), torch.randn(16, 32)
    port = copy.deepcopy(model).to("cuda", dtype)
    same = fplint.compare(model, port, x, train=True)
    assert same.verdict in ("rounding", "identical"), str(same)
    port[1].eps = 1e-6
    other = fplint.compare(model, port, x)
    assert other.verdict == "different" and other.to_dict()["first"]["layer"] == "1", str(other)
