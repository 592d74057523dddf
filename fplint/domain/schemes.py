"""A scheme is the precision of one layer's matmuls. A new one is one entry in `SCHEMES`."""

from dataclasses import dataclass
from typing import Any, Literal

from fplint.domain.errors import FplintError
from fplint.domain.formats import BF16, E2M1, E4M3, FP16, FP32, FP64, INT4, INT8, TF32, Format, format_named
from fplint.domain.gpus import Gpu

# What shares a scale: the tensor, a row, or a block along K. A group's scale has the weight's dtype, an MX block's is a
# power of two, and an NV block's is an E4M3 value times one scale for the tensor.
Scaling = Literal["none", "per-tensor", "rows", "groups", "mx", "nv"]

_BLOCKS = {"groups": (128, 64, 32), "mx": (32,), "nv": (16,)}
_SCALE_BYTES = {"rows": 4, "groups": 2, "mx": 1, "nv": 1}


@dataclass(frozen=True)
class Operand:
    format: Format
    scaling: Scaling = "none"
    least_peak: float = 0.0  # a smaller largest magnitude is raised to this before it gives a scale

    @property
    def is_scaled(self) -> bool:
        return self.scaling != "none"

    def block(self, columns: int) -> int:
        """Return how many neighbours in a row of this length share a scale: the largest size that divides it."""
        return next((size for size in _BLOCKS.get(self.scaling, ()) if columns % size == 0), columns)

    def bytes(self, rows: int, columns: int) -> int:
        """Return the size of a matrix that is packed in this format, with its scales."""
        scales = rows * columns // self.block(columns) * _SCALE_BYTES.get(self.scaling, 0)
        return rows * columns * self.format.bits // 8 + scales


@dataclass(frozen=True)
class TorchaoConfig:
    """Spells one of torchao's configs. `apply` evaluates the same text that the report prints."""

    code: str  # `{block}` stands for the weight's block size
    modules: tuple[str, ...] = ("torchao.quantization",)  # that define its names
    weights_only: bool = False  # it leaves the input as it is, though the scheme quantises that too


@dataclass(frozen=True)
class Torchao:
    """Says how torchao gives an `nn.Linear` a scheme."""

    config: TorchaoConfig
    multiples: tuple[int, int] = (1, 1)  # of which the weight's rows and columns must be
    elsewhere: TorchaoConfig | None = None  # for a device that lacks the kernel


@dataclass(frozen=True, eq=False)
class Scheme:
    """Gives the formats of a matmul. There is one instance of each, so schemes compare by identity."""

    name: str
    activation: Operand  # a matmul's left operand, or a convolution's input
    weight: Operand  # the other operand
    accumulator: Format
    result: Format  # also what holds the bias, and the operands before they are rounded
    torchao: Torchao | None = None

    @property
    def is_low_bit(self) -> bool:
        """Return whether the weight is stored quantised. Such a scheme is for an `nn.Linear`, in inference."""
        return self.torchao is not None

    @property
    def keeps_dtype(self) -> bool:
        """Return whether the layer stays in the dtype that the recipe gives it."""
        return self.is_low_bit and self.result is FP32

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.activation, self.weight

    @property
    def coarsest(self) -> Format:
        """Return the operand format that decides the error."""
        return min((operand.format for operand in self.operands), key=lambda fmt: fmt.fineness)

    @property
    def multiplier(self) -> Format:
        """Return the format that the hardware multiplies in, which sets the speed. A narrower operand is converted."""
        return max((operand.format for operand in self.operands), key=lambda fmt: fmt.fineness)

    @property
    def is_quantised(self) -> bool:
        """Return whether each matmul converts its operands, since neither a dtype nor a flag selects the scheme."""
        return any(operand.format.dtype != self.result.dtype for operand in self.operands)

    def runs_on(self, gpu: Gpu) -> bool:
        """Return whether the GPU multiplies in this format, and applies the scales of blocks if it has to."""
        scaling = self.activation.scaling
        return gpu.has(self.multiplier) and (scaling not in _BLOCKS or scaling in gpu.scalings)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.name,)


def _plain(fmt: Format, accumulator: Format, result: Format) -> Scheme:
    return Scheme(fmt.name, Operand(fmt), Operand(fmt), accumulator, result)


IN_FP64 = _plain(FP64, FP64, FP64)  # what a layer that is written in FP64 runs in; no layer can be set to it
IN_FP32 = _plain(FP32, FP32, FP32)
IN_TF32 = _plain(TF32, FP32, FP32)
IN_BF16 = _plain(BF16, FP32, BF16)
IN_FP16 = _plain(FP16, FP32, FP16)

# Left to itself, torchao changes Inductor's settings and switches TF32 on for the whole process.
_QUIET = "set_inductor_config=False"
_MX_FORMATS = ("torchao.prototype.mx_formats",)


def _mx(name: str, fmt: Format) -> Scheme:
    call = f"MXDynamicActivationMXWeightConfig(activation_dtype=torch.{fmt.dtype}, weight_dtype=torch.{fmt.dtype}"
    emulated = TorchaoConfig(
        f"{call}, kernel_preference=KernelPreference.EMULATED)", (*_MX_FORMATS, "torchao.quantization.quantize_.common")
    )
    torchao = Torchao(TorchaoConfig(f"{call})", _MX_FORMATS), (16, 32), emulated)
    return Scheme(name, Operand(fmt, "mx"), Operand(fmt, "mx"), FP32, BF16, torchao)


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        IN_FP32,
        IN_TF32,
        IN_BF16,
        IN_FP16,
        Scheme("e4m3", Operand(E4M3, "per-tensor"), Operand(E4M3, "per-tensor"), FP32, BF16),
        Scheme(
            "int8", Operand(INT8, "rows"), Operand(INT8, "rows"), FP32, FP32,
            Torchao(TorchaoConfig(f"Int8DynamicActivationInt8WeightConfig({_QUIET})")),
        ),
        Scheme(
            "int8-weights", Operand(FP32), Operand(INT8, "rows"), FP32, FP32,
            Torchao(TorchaoConfig(f"Int8WeightOnlyConfig({_QUIET})")),
        ),
        Scheme(
            "int4-weights", Operand(FP32), Operand(INT4, "groups"), FP32, FP32,
            Torchao(TorchaoConfig("IntxWeightOnlyConfig(torch.int4, PerGroup({block}))"), (1, 32)),
        ),
        Scheme(  # without a least peak, torchao turns a row of zeros into NaN
            "fp8-rows", Operand(E4M3, "rows", 1e-12), Operand(E4M3, "rows"), FP32, BF16,
            Torchao(
                TorchaoConfig(
                    "Float8DynamicActivationFloat8WeightConfig("
                    f"granularity=PerRow(), activation_value_lb=1e-12, {_QUIET})"
                ),
                (16, 16),
                TorchaoConfig(f"Float8WeightOnlyConfig({_QUIET})", weights_only=True),
            ),
        ),
        _mx("mxfp8", E4M3),
        _mx("mxfp4", E2M1),
        Scheme(
            "nvfp4", Operand(E2M1, "nv"), Operand(E2M1, "nv"), FP32, BF16,
            Torchao(
                TorchaoConfig("NVFP4DynamicActivationNVFP4WeightConfig(use_triton_kernel=False)", _MX_FORMATS),
                (16, 16),
                TorchaoConfig("NVFP4WeightOnlyConfig()", _MX_FORMATS, weights_only=True),
            ),
        ),
    )
}  # fmt: skip


def scheme_of(fmt: Format) -> Scheme:
    """Return the scheme of a matmul that torch runs in this format."""
    return _unpickled(fmt.name)


def _unpickled(name: str) -> Scheme:
    return IN_FP64 if name == IN_FP64.name else SCHEMES[name]


def scheme_named(name: str) -> Scheme:
    """Return the scheme of this name, or the one for the format or dtype of this name."""
    key = name.strip().lower()
    choices = ", ".join(list(SCHEMES)[1:])
    try:
        return SCHEMES[key if key in SCHEMES else format_named(name).name]
    except KeyError:
        raise FplintError(f"{key} is no candidate: choose from {choices}") from None
    except FplintError:
        raise FplintError(f"unknown format {name!r}: choose from {choices}") from None
