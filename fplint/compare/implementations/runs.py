"""Run one side once, and leave it as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from fplint.compare.implementations.outputs import outputs_of, padding_of, without_padding
from fplint.compare.implementations.sides import Side, address, layer_name
from fplint.numerics.tensors import dense
from fplint.ops.containers import map_tensors, named_leaves
from fplint.ops.decompositions import no_fast_path
from fplint.ops.private import dispatch_modes_off, functions_off
from fplint.ops.state import restored, seeded

_SEED = 20_011  # not one that users pick, or noise would equal their random inputs
GRADIENT = "gradient of "  # starts the name under which a gradient is given to `SideRun.returned`
INPUT = "input "  # starts the key of an input's gradient


@dataclass(frozen=True)
class Stored:
    """Names a tensor that a side reads and does not make: a weight, a buffer or a table."""

    tensor: Tensor
    name: str


@dataclass
class Setup:
    """Holds what every run of a side needs. The first run fills in what the side reads and writes."""

    side: Side
    train: bool
    like: Mapping[str, Tensor] | None = None  # A's outputs
    device: torch.device | None = None  # for the inputs, if the side cannot take them as they are
    dtype: torch.dtype | None = None
    unfollowed: Mapping[str, str] = field(default_factory=dict)  # layers that must run with no mode on, and why
    stored: dict[str, Stored] = field(default_factory=dict)  # by key, in the order of first use
    overwritten: dict[str, Tensor] = field(default_factory=dict)  # the values that they had before


@dataclass(frozen=True)
class RunResult:
    outputs: dict[str, Tensor]
    gradients: dict[str, Tensor]  # by the key of a stored tensor or an input
    others: list[str]  # outputs that are not numbers


class SideRun:
    """Calls a side as its user would. A subclass watches or changes the call."""

    casts_inputs = True
    stance = "default"  # of torch.compile

    def __init__(self, setup: Setup) -> None:
        self.setup, self.side = setup, setup.side
        self.padding = padding_of(self.side.inputs)
        self._held: dict[str, Tensor] = {}
        self._names: dict[Any, str] = {}
        self.failed_in: str | None = None  # the innermost layer that raised

    def key_of(self, tensor: Tensor) -> str:
        """Return a key for a stored tensor that is the same in every run."""
        return self._names.get(place := address(tensor)) or str(place)

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch.compiler.set_stance(self.stance):
            yield

    def given(self, tensor: Tensor) -> Tensor:
        """Return the run's own copy of an input or of an output's gradient."""
        return tensor.detach().clone()

    def leaf(self, stored: Tensor) -> Tensor:
        """Return the tensor that gathers a stored tensor's gradient."""
        return stored

    def enter(self, function: Callable[[], RunResult]) -> RunResult:
        return function()

    def returned(self, name: str, tensor: Tensor) -> Tensor:
        return dense(tensor).clone()  # type: ignore[no-any-return]

    def wrap(self, around: Callable[..., Any], entry: Callable[[nn.Module], str | None] = lambda _: "forward") -> None:
        """Send each module's calls through `around(name, forward, *args, **kwargs)`, until the run ends."""
        for path, module in self.side.model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule) and (name := entry(module)):
                inner = getattr(module, name)
                vars(module)[name] = wraps(inner)(partial(self._noting_failure, around, layer_name(path), inner))

    def _noting_failure(self, around: Callable[..., Any], layer: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return around(layer, *args, **kwargs)
        except Exception:
            self.failed_in = layer if self.failed_in is None else self.failed_in
            raise

    def run(self) -> RunResult:
        with self._isolated():
            self._held = self.side.tensors()
            self._names = {address(tensor): name for name, tensor in reversed(self._held.items())}
            return self.enter(self._call)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        with seeded(_SEED), restored(self.side.model), no_fast_path(), ExitStack() as stack:
            stack.callback(self._put_back)
            # Not no_grad: a model may differentiate with respect to its inputs, as force fields do.
            for weight in self.side.model.parameters():
                if not (self.setup.train or isinstance(self.side.model, torch.jit.ScriptModule)):
                    stack.callback(weight.requires_grad_, weight.requires_grad)
                    weight.requires_grad_(False)
            stack.enter_context(torch.enable_grad() if self.setup.train else nullcontext())
            yield

    def _put_back(self) -> None:
        for key, values in self.setup.overwritten.items():
            self.setup.stored[key].tensor.data.copy_(values)

    def _call(self) -> RunResult:
        side, train = self.side, self.setup.train

        def own(tensor: Tensor) -> Tensor:
            wanted = tensor.requires_grad or (train and tensor.is_floating_point())
            dtype = self.setup.dtype if self.casts_inputs and tensor.is_floating_point() else None
            return self.given(tensor.to(self.setup.device, dtype)).requires_grad_(wanted)

        leaves = map_tensors(cache(own), side.inputs)
        # A side may write into its inputs, which autograd refuses for a leaf.
        args, kwargs = map_tensors(cache(self._writable), leaves) if train else leaves
        with self.active():
            with side.guard():
                returned = side.call(*args, **kwargs)
                loss = side.loss(returned, (args, kwargs)) if train and side.loss else None
            with modes_off():
                outputs, others = outputs_of(returned, side.label, self.setup.like)
                kept = {name: without_padding(self.returned(name, y), self.padding) for name, y in outputs.items()}
            gradients = self._gradients([*outputs.values()], loss, leaves) if train else {}
        return RunResult(
            kept, {key: self.returned(GRADIENT + key, tensor) for key, tensor in gradients.items()}, others
        )

    def _writable(self, leaf: Tensor) -> Tensor:
        return leaf.clone()

    def _gradients(self, outputs: list[Tensor], loss: Tensor | None, inputs: Any) -> dict[str, Tensor]:
        with modes_off():
            generator = torch.Generator().manual_seed(_SEED + 1)
            seeds = (
                [(loss, torch.ones_like(loss))]
                if loss is not None
                else [(y, without_padding(_random(y, generator), self.padding)) for y in outputs]
            )
            seeds = [(y, self.given(seed)) for y, seed in seeds if y.requires_grad]
            given = (x for _, x in named_leaves(inputs) if isinstance(x, Tensor) and x.is_floating_point())
            wanted = [(f"{INPUT}{place}", x) for place, x in enumerate(given)]
            for key, stored in self.setup.stored.items():
                if (tensor := self._held.get(key, stored.tensor)).requires_grad:
                    wanted.append((key, self.leaf(tensor)))
        found: Any = [None] * len(wanted)
        if seeds and wanted:
            ys, grads = zip(*seeds, strict=True)
            with self.side.guard():
                found = torch.autograd.grad(ys, [x for _, x in wanted], grads, allow_unused=True)
        with modes_off():
            return {
                key: torch.zeros_like(x) if grad is None else grad for (key, x), grad in zip(wanted, found, strict=True)
            }


@contextmanager
def ordinary_call() -> Iterator[None]:
    """Run a part of a side as its user would: compiled, and with none of fplint's modes."""
    with modes_off(), torch.compiler.set_stance("default"):
        yield


@contextmanager
def modes_off() -> Iterator[None]:
    """Keep fplint's own ops from the modes that watch or promote a side."""
    with functions_off(), dispatch_modes_off():
        yield


def _random(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return random weights for an output's elements, which every dtype holds exactly."""
    drawn = torch.randn(like.shape, generator=generator, dtype=torch.float32, device="cpu")
    return ((drawn * 32).round() / 32).to(like.device, like.dtype)
