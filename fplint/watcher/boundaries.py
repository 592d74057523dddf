"""Tell where one step ends, whether there is one optimizer, several, or none whose steps can be intercepted."""

import math
from collections.abc import Iterator
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.optim import Optimizer

from fplint.ops.private import version_of

_DYING = 0.1  # of the highest learning rate


class StepBoundaries:
    """Follows the optimizers. A turn is one call of one optimizer's `step`."""

    def __init__(self) -> None:
        self.went_backward = False  # since the last turn
        self.is_steady = True  # the learning rate neither warms up nor dies away
        self._optimizers: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()  # in order
        self._round: WeakSet[Optimizer] = WeakSet()  # that have had their turn in this step
        self._watched: tuple[Tensor, int] | None = None
        self._steps_are_hidden = False
        self._rate, self._top_rate = math.inf, 0.0

    @property
    def counts_backward(self) -> bool:
        """Whether each backward pass is taken for a step."""
        return self._steps_are_hidden or not self._optimizers

    def add(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer], self._watched = None, None

    def weights(self) -> Iterator[Tensor]:
        return (weight for optimizer in self._optimizers for weight in weights_of(optimizer))

    def after_backward(self) -> None:
        self.went_backward = not self.counts_backward
        weight = self._watched[0] if self._watched else next(self.weights(), None)
        self._watched = None if weight is None else (weight, version_of(weight))

    def missed_a_step(self) -> bool:
        """Whether the weights have changed in a turn that no hook saw, such as a compiled one."""
        if not (self.went_backward and self._watched and version_of(self._watched[0]) != self._watched[1]):
            return False
        self._steps_are_hidden, self.went_backward = True, False
        return True

    def steps_ended_by(self, optimizer: Optimizer) -> int:
        """Note a turn. A step ends when all optimizers have had one, or when one has had a second."""
        self.went_backward = False
        rate, is_alone = optimizer.param_groups[0].get("lr"), len(self._optimizers) == 1 and not self._round
        if isinstance(rate, float) and (is_alone or optimizer is next(iter(self._optimizers), None)):
            self._top_rate = max(self._top_rate, rate)
            self._rate, self.is_steady = rate, _DYING * self._top_rate <= rate <= self._rate
        if is_alone:
            return int(not self._steps_are_hidden)
        is_second = optimizer in self._round
        if is_second:  # the others are no longer in use, say because they were replaced
            self._optimizers = WeakKeyDictionary(dict.fromkeys(self._round))
            self._round.clear()
        self._round.add(optimizer)
        is_last = len(self._round) >= len(self._optimizers)
        if is_last:
            self._round.clear()
        return 0 if self._steps_are_hidden else is_second + is_last


def weights_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])
