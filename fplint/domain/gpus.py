"""Describe GPUs as data. A new one is one entry."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fplint.domain.errors import FplintError
from fplint.domain.formats import TF32, Format


@dataclass(frozen=True)
class TensorCore:
    """Describes one step of a tensor core, after Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores"."""

    block: int  # products added in one step
    aligned_bits: int  # fraction bits that each term keeps below the largest exponent
    sum_bits: int = 23  # fraction bits that the step's sum keeps
    checked: bool = True  # against results captured on hardware; otherwise it is from the literature or a related card


@dataclass(frozen=True)
class Gpu:
    name: str
    label: str
    tflops: Mapping[str, float] = field(compare=False)  # for each format that it has: dense peak with FP32 sums
    gigabytes_per_second: float
    tensor_cores: Mapping[str, TensorCore] = field(compare=False)
    truncates_tf32: bool = False
    scalings: frozenset[str] = frozenset()  # the block scalings that the tensor cores apply themselves
    is_amd: bool = False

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
    return {name: rate for name, rate in (rates | low).items() if rate}


def _cores(half: TensorCore, tf32: TensorCore, fp8: TensorCore | None = None) -> dict[str, TensorCore]:
    return {"fp16": half, "bf16": half, "tf32": tf32} | ({"e4m3": fp8, "e5m2": fp8} if fp8 else {})


_VOLTA = {"fp16": TensorCore(4, 23)}
_TURING = {"fp16": TensorCore(8, 24, checked=False)}
_A100 = _cores(TensorCore(8, 24), TensorCore(4, 24))
_ADA = _cores(TensorCore(8, 24), TensorCore(4, 24), TensorCore(16, 13, 13))
_HOPPER = _cores(TensorCore(16, 25), TensorCore(8, 25), TensorCore(32, 13, 13))
_B200 = _cores(TensorCore(16, 25), TensorCore(8, 25, checked=False), TensorCore(32, 25, checked=False))
_AMPERE = {name: replace(core, checked=False) for name, core in _A100.items()}
_BLACKWELL = {name: replace(core, checked=False) for name, core in _B200.items()}
_MX, _MX_NV = frozenset({"mx"}), frozenset({"mx", "nv"})


def _geforce(model: str, fp32: float, gigabytes_per_second: float) -> Gpu:
    """Describe an RTX card. Within a series, NVIDIA's whitepapers give each rate as one multiple of the FP32 rate."""
    multiples, cores = {
        "20": ({"fp64": 1 / 32, "fp32": 1, "fp16": 4, "int8": 16}, _TURING),
        "30": (_rates(1 / 64, 1, 1, 2, 8), _AMPERE),
        "40": (_rates(1 / 64, 1, 1, 2, 8, 4), _ADA),
        "50": (_rates(1 / 64, 1, 1, 2, 8, 4, 16), _BLACKWELL),
    }[model[:2]]
    rates = {name: multiple * fp32 for name, multiple in multiples.items()}
    name, scalings = "rtx" + model.lower().replace(" ", ""), _MX_NV if "e2m1" in rates else frozenset()
    return Gpu(name, f"RTX {model}", rates, gigabytes_per_second, cores, scalings=scalings)


# Rates and bandwidths are the makers' published peaks, not measurements.
_CARDS = (
    # cuBLAS widens fp16 here, so the card's own, far lower, fp16 rate does not apply.
    Gpu("gtx1080ti", "GTX 1080 Ti", {"fp64": 0.35, "fp32": 11.3, "fp16": 11.3}, 484, {}),
    Gpu("titanv", "Titan V", {"fp64": 6.9, "fp32": 13.8, "fp16": 110}, 653, _VOLTA),
    Gpu("v100", "V100", {"fp64": 7.8, "fp32": 15.7, "fp16": 125}, 900, _VOLTA),
    Gpu("t4", "T4", {"fp64": 0.25, "fp32": 8.1, "fp16": 65, "int8": 130}, 320, _TURING),
    _geforce("2060", 6.5, 336),
    _geforce("2070", 7.5, 448),
    _geforce("2080", 10.1, 448),
    _geforce("2080 Ti", 13.4, 616),
    Gpu("a100", "A100", _rates(19.5, 19.5, 156, 312, 624), 2039, _A100),
    Gpu("a10", "A10", _rates(0.5, 31.2, 62.5, 125, 250), 600, _AMPERE),
    Gpu("a10g", "A10G", _rates(0.5, 35, 35, 70, 140), 600, _AMPERE),
    Gpu("a40", "A40", _rates(0.58, 37.4, 74.8, 150, 299), 696, _AMPERE),
    Gpu("a6000", "RTX A6000", _rates(0.6, 38.7, 77.4, 155, 310), 768, _AMPERE),
    _geforce("3060", 12.7, 360),
    _geforce("3070", 20.3, 448),
    _geforce("3080", 29.8, 760),
    _geforce("3090", 35.6, 936),
    Gpu("l4", "L4", _rates(0.47, 30.3, 60, 121, 242, 242), 300, _ADA),
    Gpu("l40s", "L40S", _rates(1.4, 91.6, 183, 362, 733, 733), 864, _ADA),
    _geforce("4060", 15.1, 272),
    _geforce("4070", 29.1, 504),
    _geforce("4080", 48.7, 717),
    _geforce("4090", 82.6, 1008),
    Gpu("h100", "H100", _rates(67, 67, 495, 989, 1979, 1979), 3350, _HOPPER),
    Gpu("h100pcie", "H100 PCIe", _rates(51, 51, 378, 756, 1513, 1513), 2000, _HOPPER),
    Gpu("h100nvl", "H100 NVL", _rates(60, 60, 418, 835, 1670, 1670), 3900, _HOPPER),
    Gpu("h800", "H800", _rates(1, 67, 495, 989, 1979, 1979), 3350, _HOPPER),
    Gpu("h200", "H200", _rates(67, 67, 495, 989, 1979, 1979), 4800, _HOPPER),
    Gpu("h200nvl", "H200 NVL", _rates(60, 60, 418, 835, 1670, 1670), 4800, _HOPPER),
    Gpu("gh200", "GH200", _rates(67, 67, 495, 989, 1979, 1979), 4000, _HOPPER),
    Gpu("b200", "B200", _rates(37, 75, 1100, 2250, 4500, 4500, 9000), 8000, _B200, scalings=_MX_NV),
    Gpu("gb200", "GB200", _rates(40, 80, 1250, 2500, 5000, 5000, 10000), 8000, _B200, scalings=_MX_NV),
    Gpu("b300", "B300", _rates(1.2, 75, 1100, 2250, 153, 4500, 14000), 7700, _BLACKWELL, scalings=_MX_NV),
    Gpu("gb300", "GB300", _rates(1.3, 80, 1250, 2500, 165, 5000, 15000), 8000, _BLACKWELL, scalings=_MX_NV),
    _geforce("5060", 19.2, 448),
    _geforce("5070", 30.9, 672),
    _geforce("5080", 56.3, 960),
    _geforce("5090", 104.8, 1792),
    Gpu("rtxpro6000", "RTX PRO 6000", _rates(2, 126, 252, 504, 1008, 1008, 2015), 1792, _BLACKWELL, scalings=_MX_NV),
    Gpu("mi210", "MI210", _rates(45.3, 45.3, 0, 181, 181), 1638, {}, is_amd=True),
    Gpu("mi300x", "MI300X", _rates(163, 163, 654, 1307, 2615, 2615), 5300, {}, truncates_tf32=True, is_amd=True),
    Gpu("mi325x", "MI325X", _rates(163, 163, 654, 1307, 2615, 2615), 6000, {}, truncates_tf32=True, is_amd=True),
    Gpu("mi355x", "MI355X", _rates(78.6, 157, 0, 2500, 5000, 5000, 10100), 8000, {}, scalings=_MX, is_amd=True),
)


def _like(card: str, name: str, generation: str) -> Gpu:
    similar = next(gpu for gpu in _CARDS if gpu.name == card)
    return replace(similar, name=name, label=f"{generation} ({similar.label} rates)")


# What stands for a card that is not listed, by the least compute capability of its generation.
_NVIDIA_GENERATIONS = {
    (0, 0): _like("gtx1080ti", "sm60", "Pascal"),
    (7, 0): _like("v100", "sm70", "Volta"),
    (7, 5): _like("rtx2080ti", "sm75", "Turing"),
    (8, 0): _like("a100", "sm80", "Ampere"),
    (8, 6): _like("rtx3090", "sm86", "Ampere"),
    (8, 9): _like("rtx4090", "ada", "Ada"),
    (9, 0): _like("h100", "sm90", "Hopper"),
    (10, 0): _like("b200", "sm100", "Blackwell"),
    (11, 0): _like("rtx5090", "sm120", "Blackwell"),
}
_OTHER_AMD = _like("mi210", "rocm", "AMD GPU")
_AMD_GENERATIONS = {(9, 4): _like("mi300x", "cdna3", "CDNA 3"), (9, 5): _like("mi355x", "cdna4", "CDNA 4")}

GPUS = {gpu.name: gpu for gpu in (*_CARDS, *_NVIDIA_GENERATIONS.values(), *_AMD_GENERATIONS.values(), _OTHER_AMD)}
DEFAULT_GPU = GPUS["a100"]
_VARIANTS = frozenset({"ti", "super", "laptop"})  # after a model's number, these name a card with other rates


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", name.lower()) if not re.fullmatch(r"\d+gb", word)]


def gpus_in(name: str) -> list[Gpu]:
    """Return the GPUs that a name mentions, the most specific first: "H100 PCIe" is also an H100."""
    words = _words(name)
    runs = {"".join(words[start:stop]) for start in range(len(words)) for stop in range(start + 1, len(words) + 1)}
    found = [gpu for key, gpu in GPUS.items() if runs & {key, key.removeprefix("rtx").removeprefix("gtx")}]
    return sorted(found, key=lambda gpu: -len(gpu.name))


def find_gpu(name: str) -> Gpu | None:
    """Return the GPU that a name such as "h100", "RTX 4090" or "NVIDIA A100-SXM4-80GB" stands for."""
    return next(iter(gpus_in(name)), None)


def gpu_of_device(name: str, capability: tuple[int, int], *, is_amd: bool = False) -> Gpu:
    """Return a device's own entry, or else its generation's."""
    for gpu in gpus_in(name):
        if _VARIANTS.intersection(_words(name)) <= set(_words(gpu.label)):
            return gpu
    if is_amd:
        return _AMD_GENERATIONS.get(capability, _OTHER_AMD)
    return _NVIDIA_GENERATIONS[max(least for least in _NVIDIA_GENERATIONS if least <= capability)]


def gpu_named(name: str) -> Gpu:
    gpu = find_gpu(name)
    if gpu is None:
        raise FplintError(f"unknown GPU {name!r}: choose from {', '.join(GPUS)}")
    return gpu
