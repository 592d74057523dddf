"""A new scheme, op or GPU is one entry. These add one of each, and use it from end to end."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import fplint
from fplint.domain.formats import BF16, E4M3, E5M2, FP32
from fplint.domain.gpus import GPUS, Gpu
from fplint.domain.schemes import SCHEMES, Operand, Scheme
from fplint.ops.decompositions import DECOMPOSITIONS


def quantised(x, dtype):
    scale = x.abs().max() / torch.finfo(dtype).max
    return (x / scale).to(dtype).double() * scale


@pytest.mark.parametrize(
    ("scheme", "dtypes"),
    [
        (Scheme("e5m2", Operand(E5M2, "per-tensor"), Operand(E5M2, "per-tensor"), FP32, BF16), [torch.float8_e5m2] * 2),
        (Scheme("e4m3-weights", Operand(BF16), Operand(E4M3, "per-tensor"), FP32, BF16), [None, torch.float8_e4m3fn]),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_new_scheme_is_profiled_reported_and_applied(scheme, dtypes, monkeypatch, relative):
    monkeypatch.setitem(SCHEMES, scheme.name, scheme)
    model, x = nn.Sequential(nn.Linear(256, 256, bias=False)), torch.randn(64, 256)
    weight = model[0].weight.detach()
    exact = x.double() @ weight.double().T
    left, right = (
        quantised(each, dtype) if dtype else each.double() for each, dtype in zip((x, weight), dtypes, strict=True)
    )
    expected = pytest.approx(relative(left @ right.T, exact), rel=0.05)

    report = fplint.profile(model, x, gpu="h100", formats=scheme.name, budget=0.2, method="exact")
    assert report.layers[0].local_error[scheme.name] == expected
    assert scheme.name in str(report)
    assert scheme.name in report._repr_html_()
    assert relative(fplint.apply(model, {"recipe": "highest", "overrides": {"0": scheme.name}})(x), exact) == expected


def test_a_new_gpu_is_profiled(monkeypatch):
    monkeypatch.setitem(GPUS, "z1", Gpu("z1", "Z1", {"fp32": 10, "bf16": 30}, 1e6, {}))
    report = fplint.profile(nn.Linear(64, 64), torch.randn(8, 64), gpu="z1").to_dict()
    assert report["recipes"]["bf16"]["speedup"] == pytest.approx(3, rel=0.01)
    assert "high" not in report["recipes"]


def test_a_new_op_is_covered(monkeypatch):
    class Solve(nn.Linear):
        def forward(self, x):
            return torch.cholesky_inverse(super().forward(x).tril() + 9 * torch.eye(8))

    def inverse(factor, upper=False):
        half = torch.linalg.solve_triangular(factor, torch.eye(8), upper=upper)
        return half.mT @ half

    def uncovered():
        return [each["op"] for each in fplint.profile(Solve(8, 8), torch.randn(8, 8)).to_dict()["uncovered"]]

    assert uncovered() == ["aten::cholesky_inverse"]
    monkeypatch.setitem(DECOMPOSITIONS, torch.ops.aten.cholesky_inverse.default, inverse)
    assert uncovered() == ["aten::linalg_solve_triangular"]


def test_applying_a_plan_loads_only_the_runtime():
    code = (
        "import sys, torch, fplint; fplint.apply(torch.nn.Linear(2, 2), {'recipe': 'high'})(torch.ones(2)); "
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = [name for name in loaded if name.startswith("fplint")]
    assert {name.split(".")[1] for name in ours if "." in name} == {"runtime", "ops", "numerics", "domain"}
    assert len(ours) <= 45
    assert not {"click", "rich"} & set(loaded)
