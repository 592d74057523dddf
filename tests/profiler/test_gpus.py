"""Which card a device is taken for. Devices are faked by their name and compute capability, and nothing runs on one."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fplint
from fplint.domain.gpus import GPUS, gpu_named
from fplint.profiler.measure.native import why_not_native
from fplint.profiler.options import Options

# As the drivers name them, with the formats that NVIDIA's and AMD's tables give each compute capability.
DEVICES = [
    ("Tesla P40", (6, 1), "Pascal (GTX 1080 Ti rates)", "fp16"),
    ("Quadro GV100", (7, 0), "Volta (V100 rates)", "fp16"),
    ("NVIDIA GeForce RTX 2080 Ti", (7, 5), "RTX 2080 Ti", "fp16"),
    ("Quadro RTX 8000", (7, 5), "Turing (RTX 2080 Ti rates)", "fp16"),
    ("NVIDIA A100 80GB PCIe", (8, 0), "A100", "tf32 bf16 fp16"),
    ("NVIDIA A30", (8, 0), "Ampere (A100 rates)", "tf32 bf16 fp16"),
    ("NVIDIA A10G", (8, 6), "A10G", "tf32 bf16 fp16"),
    ("NVIDIA RTX A6000", (8, 6), "RTX A6000", "tf32 bf16 fp16"),
    ("NVIDIA GeForce RTX 3060 Ti", (8, 6), "Ampere (RTX 3090 rates)", "tf32 bf16 fp16"),
    ("Orin", (8, 7), "Ampere (RTX 3090 rates)", "tf32 bf16 fp16"),
    ("NVIDIA L40S", (8, 9), "L40S", "tf32 bf16 fp16 e4m3"),
    ("NVIDIA RTX 6000 Ada Generation", (8, 9), "Ada (RTX 4090 rates)", "tf32 bf16 fp16 e4m3"),
    ("NVIDIA H100 80GB HBM3", (9, 0), "H100", "tf32 bf16 fp16 e4m3"),
    ("NVIDIA H100 PCIe", (9, 0), "H100 PCIe", "tf32 bf16 fp16 e4m3"),
    ("NVIDIA H100 NVL", (9, 0), "H100 NVL", "tf32 bf16 fp16 e4m3"),
    ("NVIDIA GH200 480GB", (9, 0), "GH200", "tf32 bf16 fp16 e4m3"),
    ("NVIDIA H20", (9, 0), "Hopper (H100 rates)", "tf32 bf16 fp16 e4m3"),
    ("NVIDIA B300 SXM6 AC", (10, 3), "B300", "tf32 bf16 fp16 e4m3"),
    ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", (12, 0), "RTX PRO 6000", "tf32 bf16 fp16 e4m3"),
    ("NVIDIA GB10", (12, 1), "Blackwell (RTX 5090 rates)", "tf32 bf16 fp16 e4m3"),
    ("AMD Instinct MI250X", (9, 0), "AMD GPU (MI210 rates)", "bf16 fp16"),
    ("AMD Instinct MI300A", (9, 4), "CDNA 3 (MI300X rates)", "tf32 bf16 fp16 e4m3"),
    ("AMD Instinct MI355X", (9, 5), "MI355X", "bf16 fp16 e4m3"),
    ("Radeon RX 7900 XTX", (11, 0), "AMD GPU (MI210 rates)", "bf16 fp16"),
]


@pytest.fixture
def options_on(monkeypatch):
    def options_on(name, capability, gpu=None):
        monkeypatch.setattr("fplint.profiler.options.local_gpu", lambda: name)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.version, "hip", "7.0" if name.startswith(("AMD", "Radeon")) else None)
        return Options.of(budget=None, gpu=gpu, formats="tf32,bf16,fp16,e4m3", method="adjoint")

    return options_on


def is_taken_for_the_device(options):
    draws = SimpleNamespace(trace=SimpleNamespace(draws=True))  # the next reason, which needs no device
    return "random numbers" in why_not_native(options.local_gpu, SimpleNamespace(gpu=options.gpu), draws)


@pytest.mark.parametrize(("name", "capability", "label", "formats"), DEVICES)
def test_a_device_gets_its_own_formats_and_runs_natively(options_on, name, capability, label, formats):
    options = options_on(name, capability)
    assert options.gpu.label == label
    assert {scheme.name for scheme in options.schemes} == {"fp32", *formats.split()}
    assert is_taken_for_the_device(options)


def test_a_named_gpu_runs_natively_only_on_itself(options_on):
    assert is_taken_for_the_device(options_on("NVIDIA H100 PCIe", (9, 0), gpu="h100"))
    assert not is_taken_for_the_device(options_on("NVIDIA H20", (9, 0), gpu="h100"))


def test_every_name_finds_its_own_entry():
    assert [name for name, gpu in GPUS.items() if gpu_named(name) is not gpu] == []


@pytest.mark.parametrize(
    ("name", "published"),
    [  # Dense, with FP32 accumulation, from NVIDIA's Ada and RTX Blackwell whitepapers and the H100's data sheet.
        ("RTX 3090", {"tf32": 35.6, "bf16": 71, "int8": 284}),
        ("RTX 4090", {"tf32": 82.6, "bf16": 165.2, "e4m3": 330.3, "int8": 660.6}),
        ("RTX 5090", {"tf32": 104.8, "bf16": 209.5, "e4m3": 419, "int8": 838, "e2m1": 1676}),
        ("H100 80GB PCIe", {"tf32": 756 / 2, "bf16": 1513 / 2, "e4m3": 3026 / 2}),
    ],
)
def test_rates(name, published):
    assert {fmt: gpu_named(name).tflops[fmt] for fmt in published} == pytest.approx(published, rel=0.005)


def test_fp16_on_a_1080_ti_is_as_fast_as_fp32():
    report = fplint.profile(nn.Linear(1024, 1024), torch.randn(8, 1024), gpu="gtx1080ti")
    assert report.to_dict()["recipes"]["fp16"]["speedup"] == pytest.approx(1, abs=0.1)


def test_the_report_says_whose_rates_a_generation_has():
    assert "on Turing (RTX 2080 Ti rates)" in str(fplint.profile(nn.Linear(8, 8), torch.randn(4, 8), gpu="sm75"))
