"""Choosing one option for each layer: the least cost within a limit on the sum of squared errors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

TIE = 0.03  # plans whose costs differ by less are equally good, and the one with fewer overrides wins
TIES = {"speed": TIE, "memory": 0.01}  # bytes are counted, and seconds are only estimated

_STEPS = 4096  # into which the limit is cut
_PRICES = (1e-9, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, TIE)  # of one override, as a share of the cost


@dataclass(frozen=True)
class Option:
    cost: float  # seconds or bytes
    variance: float
    override: str | None = None


def choose(layers: Sequence[Sequence[Option]], limit: float, other: float, tie: float = TIE) -> list[Option] | None:
    """Return the choice with the fewest overrides among those about as cheap as the cheapest, or None if none fits."""
    if limit <= 0 or not all(layers):
        return None

    def cost(choice: Sequence[Option]) -> float:
        return other + sum(option.cost for option in choice)

    cheapest = _solve(layers, limit, 0.0)
    if cheapest is None:
        return None
    priced = (_solve(layers, limit, price * cost(cheapest)) for price in _PRICES)
    close = [choice for choice in priced if choice and cost(choice) <= (1 + tie) * cost(cheapest)]
    return min([*close, cheapest], key=lambda choice: (sum(bool(option.override) for option in choice), cost(choice)))


def _solve(layers: Sequence[Sequence[Option]], limit: float, price: float) -> list[Option] | None:
    """Find the cheapest choice, by dynamic programming over the share of the limit that is spent."""
    steps = max(_STEPS, 8 * len(layers))
    best = np.zeros(steps + 1)
    picks = []
    for options in layers:
        before, best, pick = best, np.full(steps + 1, np.inf), np.zeros(steps + 1, np.int8)
        for place, option in enumerate(options):
            if option.variance <= limit:
                spent = round(option.variance / limit * steps)
                costs = before[: steps + 1 - spent] + (option.cost + price * bool(option.override))
                pick[spent:][costs < best[spent:]] = place
                np.minimum(best[spent:], costs, out=best[spent:])
        picks.append(pick)
    if best[-1] == np.inf:
        return None
    chosen, left = [], steps
    for options, pick in zip(reversed(layers), reversed(picks), strict=True):
        chosen.append(options[pick[left]])
        left -= round(chosen[-1].variance / limit * steps)
    return chosen[::-1]
