"""Running a function as it is given, and again in true FP64 with or without simulated rounding."""

import math
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fplint.domain.formats import FP32, Format
from fplint.numerics.rounding import format_of
from fplint.runtime.flags import default_dtype
from fplint.runtime.private import OpOverload, TorchDispatchMode, base_name, tree_leaves, tree_map, tree_map_only

_WIDER = {torch.complex32: torch.complex128, torch.complex64: torch.complex128}
# These draw other numbers in another dtype, so the FP64 runs reuse the first run's.
_RANDOM = {"rand", "randn", "rand_like", "randn_like", "normal_", "uniform_", "exponential_", "bernoulli", "bernoulli_"}
_MATMULS = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}  # where the left operand is
_CONSTANTS = {"arange", "linspace", "logspace", "_to_copy", "mul", "div", "pow"}  # when made without a float tensor
_NOT_THE_USERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent.parent))


class Observed(TorchDispatchMode):
    """Changes nothing, and notes what the tolerance depends on and what could explain a failure."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws: list[Tensor] = []
        self.ops = 0
        self.longest_sum = 1
        self._first_uses: dict[Format, str] = {}
        self.first_overflow: str | None = None

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name, inputs = base_name(op), _inexact(args)
        self.ops += 1
        if name in _RANDOM:
            self.draws.append(result.clone())
        for output in _inexact(result)[:1]:
            self.longest_sum = max(self.longest_sum, _terms(name, args, output))
            fmt = format_of(output.dtype.to_real())
            if fmt not in self._first_uses:
                self._first_uses[fmt] = _place()
            if not self.first_overflow and inputs and "empty" not in name and _overflows(inputs, output):
                self.first_overflow = f"`{name}` in {fmt.name} first gives NaN or infinity{_place()}"
        return result

    def narrowing(self, fmt: Format) -> tuple[Format, str] | None:
        """The first format in use with less precision or range than `fmt`, and where it appeared."""
        uses = self._first_uses.items()
        return next(((used, at) for used, at in uses if used.roundoff > fmt.roundoff or used.max < fmt.max / 2), None)


class Wide(TorchDispatchMode):
    """Makes every op work in FP64, whatever dtype it asks for.

    Each floating input is scaled by 1 ± `input_noise`, and each op's result by 1 ± `op_noise`, with random signs.
    """

    def __init__(self, draws: list[Tensor], seed: int = 0, input_noise: float = 0, op_noise: float = 0) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = iter(draws)
        self._generator = torch.Generator().manual_seed(seed)
        self._input_noise, self._op_noise = input_noise, op_noise
        self._copies: Any = WeakIdKeyDictionary()

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, self._stand_in, (args, kwargs))
        with default_dtype(torch.float64), _StandIns(self._widen), self:
            return fn(*args, **kwargs)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._widen, (args, kwargs or {}))
        result, name = op(*args, **kwargs), base_name(op)
        if name in _RANDOM:
            return result.copy_(next(self._draws))
        if name == "_log_softmax" and self._input_noise:
            # The kernel takes the log of a sum near 1, so its error is absolute. No formula of the user's avoids that.
            result.add_(self._signs(result.new_empty(())), alpha=min(self._input_noise, 2 * FP32.epsilon))
        noise = self._input_noise if name in _CONSTANTS and not _inexact(args) else self._op_noise
        if noise and not op.is_view:
            for output in _inexact(result):
                self._shake(output, noise)
        return result

    def _widen(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _wider(value)
        return self._stand_in(value) if isinstance(value, Tensor) and _wider(value.dtype) != value.dtype else value

    def _stand_in(self, x: Tensor) -> Tensor:
        """One FP64 copy for each tensor from outside, so that writing to it works and leaves the original alone."""
        if x not in self._copies:
            copy = x.detach().to(_wider(x.dtype), copy=True)
            if self._input_noise and _inexact(copy):
                self._shake(copy, self._input_noise)
            self._copies[x] = copy.requires_grad_(x.requires_grad)
        stand_in: Tensor = self._copies[x]
        return stand_in

    def _shake(self, x: Tensor, noise: float) -> None:
        factors = 1 + noise * self._signs(x)
        # Rounding never carries a value past 1, and a probability must not go there.
        x.mul_(torch.where(x.abs() <= 1, factors.minimum(1 / x.abs()), factors))

    def _signs(self, like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=self._generator, device="cpu").to(like.device).double() * 2 - 1


class Cancellations(Wide):
    """A plain FP64 run that finds the addition which loses the most."""

    worst = (16.0, "")  # a factor, and a description; a smaller loss than this is not worth naming

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if base_name(op).rstrip("_") not in ("add", "sub", "rsub"):
            return super().__torch_dispatch__(op, types, args, kwargs)
        x, y = (torch.as_tensor(self._widen(term)).abs().double() for term in args[:2])
        result = super().__torch_dispatch__(op, types, args, kwargs)
        large, small = torch.maximum(x, y), torch.minimum(x, y)
        for left, what in (
            (result.abs(), "subtracting nearly equal numbers{} magnifies their rounding errors {:.0e} times"),
            (small, "a number is added{} to one {:.0e} times larger, and loses its digits"),
        ):
            factors = (large / left)[left > 0]
            if len(factors) and (factor := factors.median().item()) > 1.5 * self.worst[0]:
                self.worst = (factor, what.format(_place(), factor))
        return result


class _StandIns(TorchFunctionMode):
    """Widens parameters and other captured tensors before autograd and composite ops see their dtypes."""

    def __init__(self, widen: Callable[[Any], Any]) -> None:
        super().__init__()
        self._widen = widen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._widen, (args, kwargs or {}))
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        return func(*args, **kwargs)


def _wider(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else _WIDER.get(dtype, dtype)


def _inexact(tree: Any) -> list[Tensor]:
    tensors = (x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided)
    return [x for x in tensors if x.is_floating_point() or x.is_complex()]


def _overflows(inputs: list[Tensor], output: Tensor) -> bool:
    finite = (x.itemsize == 1 or bool(x.isfinite().all()) for x in (output, *inputs))
    return not next(finite) and all(finite)


def _terms(name: str, args: Any, output: Tensor) -> int:
    """How many numbers the op may add one after another."""
    if name in _MATMULS:
        return int(args[_MATMULS[name]].shape[-1])
    if name == "convolution":
        return math.prod(args[1].shape[1:])
    largest = max((x.numel() for x in _inexact(args)), default=1)
    if name == "cumsum":
        return output.size(args[1]) if output.ndim else 1
    if "softmax" in name:
        return output.size(-1) if output.ndim else 1
    gathered = largest // max(output.numel(), 1)
    # torch's sums are trees, and a view or a lookup adds nothing.
    adds_serially = any(word in name for word in ("norm", "backward", "add", "prod"))
    return gathered if adds_serially else min(gathered, 64)


def _place() -> str:
    frames = traceback.walk_stack(None)
    users = ((frame.f_code.co_filename, line) for frame, line in frames)
    return next((f" at {Path(file).name}:{line}" for file, line in users if not file.startswith(_NOT_THE_USERS)), "")
