"""Describe GPUs as data. A new one is one entry."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from fplint.domain.errors import FplintError
from fplint.domain.formats import TF32, Format


@dataclass(frozen=True)
class TensorCore:
    """Describes one step of a tensor core, after Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores"."""

    block: int  # products added in one step
    aligned_bits: int  # fraction bits that each term keeps below the largest exponent
    sum_bits: int = 23  # fraction bits that the step's sum keeps
    checked: bool = True  # against results captured on hardware, as against only read


@dataclass(frozen=True)
class Gpu:
    name: str
    label: str
    tflops: Mapping[str, float] = field(compare=False)  # dense peak with FP32 accumulation; no entry, no format
    gigabytes_per_second: float
    tensor_cores: Mapping[str, TensorCore] = field(compare=False)
    truncates_tf32: bool = False
    scalings: frozenset[str] = frozenset()  # the block scalings that the tensor cores apply themselves

    def has(self, fmt: Format) -> bool:
        return fmt.name in self.tflops

    def truncates(self, fmt: Format) -> bool:
        """Return whether operands are cut toward zero to this format, and not rounded to nearest."""
        return fmt == TF32 and self.truncates_tf32


def _rates(
    fp64: float, fp32: float, tf32: float, half: float, int8: float, fp8: float = 0, fp4: float = 0
) -> dict[str, float]:
    rates = {"fp64": fp64, "fp32": fp32, "tf32": tf32, "bf16": half, "fp16": half}
    low = {"int8": int8, "e4m3": fp8, "e5m2": fp8, "e2m1": fp4}
    return rates | {name: rate for name, rate in low.items() if rate}


def _cores(half: TensorCore, tf32: TensorCore, fp8: TensorCore | None = None) -> dict[str, TensorCore]:
    return {"fp16": half, "bf16": half, "tf32": tf32} | ({"e4m3": fp8, "e5m2": fp8} if fp8 else {})


_VOLTA = {"fp16": TensorCore(4, 23)}
_TURING = {"fp16": TensorCore(8, 24, checked=False)}
_A100 = _cores(TensorCore(8, 24), TensorCore(4, 24))
_AMPERE = _cores(TensorCore(8, 24, checked=False), TensorCore(4, 24, checked=False))
_ADA = _cores(TensorCore(8, 24), TensorCore(4, 24), TensorCore(16, 13, 13))
_HOPPER = _cores(TensorCore(16, 25), TensorCore(8, 25), TensorCore(32, 13, 13))
_BLACKWELL = _cores(TensorCore(16, 25), TensorCore(8, 25, checked=False), TensorCore(32, 25, checked=False))
_MX_NV = frozenset({"mx", "nv"})

# Rates and bandwidths are the makers' published peaks, not measurements.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("gtx1080ti", "GTX 1080 Ti", {"fp64": 0.35, "fp32": 11.3, "fp16": 0.18}, 484, {}),
        Gpu("titanv", "Titan V", {"fp64": 6.9, "fp32": 13.8, "fp16": 110}, 653, _VOLTA),
        Gpu("v100", "V100", {"fp64": 7.8, "fp32": 15.7, "fp16": 125}, 900, _VOLTA),
        Gpu("t4", "T4", {"fp64": 0.25, "fp32": 8.1, "fp16": 65, "int8": 130}, 320, _TURING),
        Gpu("a100", "A100", _rates(19.5, 19.5, 156, 312, 624), 2039, _A100),
        Gpu("a10", "A10", _rates(0.5, 31.2, 62.5, 125, 250), 600, _AMPERE),
        Gpu("rtx3090", "RTX 3090", _rates(0.56, 35.6, 35.6, 71, 284), 936, _AMPERE),
        Gpu("l4", "L4", _rates(0.47, 30.3, 60, 121, 242, 242), 300, _ADA),
        Gpu("rtx4090", "RTX 4090", _rates(1.3, 82.6, 82.6, 165, 661, 330), 1008, _ADA),
        Gpu("ada", "Ada (RTX 4090 rates)", _rates(1.3, 82.6, 82.6, 165, 661, 330), 1008, _ADA),
        Gpu("h100", "H100", _rates(67, 67, 495, 989, 1979, 1979), 3350, _HOPPER),
        Gpu("h200", "H200", _rates(67, 67, 495, 989, 1979, 1979), 4800, _HOPPER),
        Gpu("b200", "B200", _rates(37, 75, 1100, 2250, 4500, 4500, 9000), 8000, _BLACKWELL, scalings=_MX_NV),
        Gpu("mi300x", "MI300X", _rates(163, 163, 654, 1307, 2615, 2615), 5300, {}, truncates_tf32=True),
    )
}
DEFAULT_GPU = GPUS["a100"]


def find_gpu(name: str) -> Gpu | None:
    """Return the GPU that a name such as "h100", "RTX 4090" or "NVIDIA A100-SXM4-80GB" stands for."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    runs = {"".join(words[start:stop]) for start in range(len(words)) for stop in range(start + 1, len(words) + 1)}
    return next((gpu for key, gpu in GPUS.items() if runs & {key, key.removeprefix("rtx").removeprefix("gtx")}), None)


def gpu_named(name: str) -> Gpu:
    gpu = find_gpu(name)
    if gpu is None:
        raise FplintError(f"unknown GPU {name!r}: choose from {', '.join(GPUS)}")
    return gpu
