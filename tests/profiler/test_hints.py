import inspect
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import fplint
from fplint.report.hints import hints


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(32, 32) for _ in range(6)))

    def forward(self, x):
        return self.blocks(x)


@pytest.fixture(scope="module")
def profile():
    torch.manual_seed(0)
    return fplint.profile(Stack(), torch.randn(32, 32))._profile


def test_the_layers_of_one_line_share_a_hint(profile):
    [(file, hint)] = hints([profile])
    assert (file, hint.row) == (__file__, inspect.getsourcelines(Stack.forward)[1] + 1)
    assert "blocks.0, blocks.1, blocks.2, blocks.3 and 2 more" in hint.detail
    assert f"bf16 adds {100 * max(layer.sensitivity['bf16'] for layer in profile.layers):.2g}% error" in hint.detail


@pytest.mark.parametrize(
    ("planned", "bf16", "meets_budget", "label"),
    [
        (["bf16"], 3e-3, True, "use bf16 (adds 0.3% error)"),
        (["tf32"], 3e-3, True, "use TF32 (adds <0.001% error)"),
        (["fp32"], 2.6e-5, True, "keep float32 (bf16 here adds 0.0026% error)"),
        (["fp32"], 12.0, True, "keep float32 (bf16 here adds 1,200% error)"),
        (["bf16", "fp32"], 4e-2, True, "use bf16 or float32 (adds 4% error)"),
        (["fp32"], math.inf, False, "no plan fits (bf16 here overflows)"),
    ],
)
def test_a_label_gives_the_format_and_its_error(profile, planned, bf16, meets_budget, label):
    sensitivity = {"tf32": 1e-6, "bf16": bf16}
    layers = tuple(replace(profile.layers[0], recommended=name, sensitivity=sensitivity) for name in planned)
    [(_, hint)] = hints([replace(profile, layers=layers, plan=replace(profile.plan, meets_budget=meets_budget))])
    assert hint.label == label
