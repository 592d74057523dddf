"""Forecast the time and memory of a profile from the cost of one call.

The rates are for one core of a recent CPU, and were fitted by `benchmarks/any_model.py --tuning`. They are fixed, and
not timed here, so that every machine cuts a batch alike.
"""

from dataclasses import dataclass

import torch
from torch import nn

from fplint.profiler.subject import Batch
from fplint.targets.sizing.dry_run import Cost
from fplint.targets.sizing.weights import BYTES_PER_WEIGHT, memory_of


@dataclass(frozen=True)
class Rates:
    """Holds the seconds that a whole profile takes for each of these in one forward pass."""

    flop: float
    byte: float
    product: float
    gathered: float
    op: float
    weight: float
    start: float


RATES = {
    False: Rates(flop=3e-10, byte=1.5e-8, product=4.5e-8, gathered=1.5e-9, op=6e-3, weight=6e-8, start=2.0),
    True: Rates(flop=9e-10, byte=4.5e-8, product=1.1e-7, gathered=6e-9, op=2e-2, weight=7e-7, start=4.0),
}
_GPU_SPEED_UP = 10  # a guess, which no GPU has checked
_BYTES_TO_TRAIN = 28  # more for each trained weight: its gradient in FP64 and FP32, a stepped copy and Adam's moments
_HELD = {False: 0.6, True: 2.0}  # of the FP64 activations, the most that a profile holds at once
_COPIES = 7  # of the largest tensor, while it is compared


@dataclass(frozen=True)
class Forecast:
    train: bool
    weights: int
    trained: int  # of those weights
    speed: float
    memory: float  # that the machine has

    @classmethod
    def of(cls, model: nn.Module, batch: Batch, train: bool) -> "Forecast":
        weights = list(model.parameters())
        device = next((tensor.device for tensor in (*weights, *batch.tensors()) if tensor.is_cuda), torch.device("cpu"))
        speed = _GPU_SPEED_UP if device.type == "cuda" else 1
        trained = sum(each.numel() for each in weights if train and each.requires_grad)
        return cls(train, sum(map(torch.numel, weights)), trained, speed, memory_of(device))

    def batch_seconds(self, cost: Cost) -> float:
        """Return the part of the time that a smaller batch would shorten."""
        rates = RATES[self.train]
        moved = rates.byte * cost.bytes + rates.product * cost.products + rates.gathered * cost.gathered
        return (rates.flop * cost.flops + moved) / self.speed

    def seconds(self, cost: Cost, batches: int = 1) -> float:
        rates = RATES[self.train]
        one = self.batch_seconds(cost) + rates.op * cost.ops + rates.weight * self.weights / self.speed
        # About half of the work is done on every batch. A gradient is judged on two.
        return rates.start + one * (1 + min(batches, 2 if self.train else batches)) / 2

    def batch_bytes(self, cost: Cost) -> float:
        return _HELD[self.train] * cost.bytes + _COPIES * cost.largest

    @property
    def weight_bytes(self) -> float:
        return BYTES_PER_WEIGHT * self.weights + _BYTES_TO_TRAIN * self.trained


def duration(seconds: float) -> str:
    unit, length = ("hours", 3600) if seconds >= 7200 else ("minutes", 60) if seconds >= 120 else ("seconds", 1)
    return f"{seconds / length:,.0f} {unit}"
