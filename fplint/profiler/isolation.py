"""The caller's model, made ready for one run and put back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fplint.ops.state import restored
from fplint.runtime.apply import undo


@contextmanager
def isolated(model: nn.Module, *, train: bool = False) -> Iterator[nn.Module]:
    """Yield the model without its plan, in the mode asked for, with state that is `restored` afterwards."""
    with restored(model):
        undo(model)
        if not (train and model.training):  # a model that is training already keeps its frozen parts
            model.train(train)
        if not train:  # rather than no_grad: a model may differentiate with respect to its inputs, as force fields do
            model.requires_grad_(False)
        yield model
