"""Two implementations on different devices."""

import copy

import pytest
import torch
from torch import nn

import fplint

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_on_the_gpu_is_compared_with_one_on_the_cpu(dtype):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.Dropout(), nn.Linear(64, 8)), torch.randn(16, 32)
    port = copy.deepcopy(model).to("cuda", dtype)
    assert fplint.compare(model, port, x, train=True).verdict == "rounding"
    port[1].eps = 1e-6
    found = fplint.compare(model, port, x).to_dict()
    assert (found["verdict"], found["first"]["layer"]) == ("different", "1")
