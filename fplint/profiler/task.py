"""One run of the subject: its forward pass or, in training, its gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fplint.domain.errors import FplintError, shortage
from fplint.domain.results import LOSS
from fplint.ops.containers import map_tensors
from fplint.ops.flags import autocast_off
from fplint.ops.sites import named_outside
from fplint.ops.state import seeded
from fplint.profiler.isolation import isolated
from fplint.profiler.subject import Batch, Subject
from fplint.profiler.usercode import UserCodeError, our_limit, user_code
from fplint.runtime.emulate.halves import HALVES


@dataclass(frozen=True)
class Task:
    subject: Subject
    train: bool = False
    logits: bool = False  # every output is logits, whatever its name
    loss_scale: float = 1.0  # a power of two, so only fp16 can tell
    wide_loss: bool = False  # the loss is computed outside autocast, on `output.float()`
    loss_autocast: torch.dtype | None = None  # on a real GPU, where no emulation surrounds the loss

    def run(self, model: nn.Module, batch: Batch) -> Any:
        """Return the isolated model's output, or its gradients by parameter name."""
        if not self.train:
            return self.subject.call(model, batch)
        for weight in model.parameters():
            weight.grad = None
        (self.loss(model, batch).float() * self.loss_scale).backward()
        return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}

    @contextmanager
    def call(self, batch: Batch) -> Iterator[tuple[nn.Module, Callable[[], Any]]]:
        """Yield the isolated model, and a function that runs it on a copy of the batch."""
        advice = replace(self.subject, batches=(batch,)).input_advice
        with isolated(self.subject.model, train=self.train) as model, seeded():
            inputs = batch.copy()
            with user_code(f"calling {self.subject.name}", advice):
                yield model, lambda: self.run(model, inputs)

    @contextmanager
    def watched(self, batch: Batch, doing: str) -> Iterator[None]:
        """Surround a run that fplint looks into. If that fails and a plain run does not, the fault is fplint's."""
        try:
            yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, UserCodeError) else error
            if isinstance(cause, FplintError) or shortage(cause):
                raise
            with self.call(batch) as (_, run):
                run()
            raise FplintError(our_limit(f"{doing} {self.subject.name}", cause or error)) from error

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the training loss: a scalar that depends on the parameters."""
        if not any(weight.requires_grad for weight in model.parameters()):
            raise FplintError(f"{self.subject.name} has no trainable parameter. Unfreeze some, or leave out --train.")
        output = self.subject.call(model, batch)
        with named_outside(LOSS):
            loss = self._loss_of(output, batch)
        if not isinstance(loss, Tensor) or not loss.is_floating_point():
            raise FplintError(
                f"the loss must be a floating-point tensor, not {type(loss).__name__}: do not call .item()"
            )
        if loss.numel() != 1:
            raise FplintError(f"the loss has shape {tuple(loss.shape)}, but must be a scalar: return its .mean()")
        if not loss.requires_grad:
            raise FplintError("the loss does not depend on any trainable parameter: look for detach() or no_grad()")
        return loss.reshape(())

    def _loss_of(self, output: Any, batch: Batch) -> Any:
        training = self.subject.training
        if not (training and training.loss):
            return _own_loss(output)
        if self.wide_loss:
            with autocast_off():
                return training.loss(map_tensors(lambda x: x.float() if x.dtype in HALVES else x, output), batch)
        with torch.autocast("cuda", self.loss_autocast) if self.loss_autocast else nullcontext():
            return training.loss(output, batch)


def _own_loss(output: Any) -> Any:
    loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", output)
    if isinstance(loss, Tensor) and loss.dim() == 0:
        return loss
    raise FplintError(
        "--train needs a loss, and none was found. Define get_loss(output, *inputs) beside the model, "
        "or profile the training script itself."
    )


def dtype_for_trials(model: nn.Module, batch: Batch) -> torch.dtype | None:
    """Return FP32 for a model that is all FP64, since every recipe starts from FP32, and otherwise None."""
    tensors = [*model.parameters()] or batch.tensors()
    return torch.float32 if {t.dtype for t in tensors if t.is_floating_point()} == {torch.float64} else None
