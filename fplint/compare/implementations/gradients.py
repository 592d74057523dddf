"""Pair the two sides' gradients, though their weights may be fused, split or laid out differently."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fplint.compare.implementations.runs import INPUT, RunResult
from fplint.compare.implementations.weights import SharedWeights, Weights
from fplint.domain.wording import some


@dataclass(frozen=True)
class Pair:
    """Names a result that both sides have."""

    name: str
    keys: tuple[list[str], list[str]]
    group: SharedWeights | None = None  # of the weights, if it is their gradient
    is_gradient: bool = True


class Pairing:
    """Gives both sides' outputs and gradients the same names and shapes."""

    def __init__(self, weights: Weights, a: RunResult, b: RunResult) -> None:
        self._weights = weights
        self.pairs = [Pair(name, ([name], [name]), is_gradient=False) for name in a.outputs]
        inputs = (key for key in a.gradients if key.startswith(INPUT) and key in b.gradients)
        self.pairs += [Pair(f"gradient of {key}", ([key], [key])) for key in inputs]
        for group in weights.groups:
            keys = [[key for key in own if key in side.gradients] for own, side in zip(group.keys, (a, b), strict=True)]
            sizes = [[side.gradients[key].numel() for key in own] for own, side in zip(keys, (a, b), strict=True)]
            if all(keys) and (sum(sizes[0]) == sum(sizes[1]) or _is_tied(sizes)):
                name = some((weights.sides[1].stored[key].name for key in keys[1]), 1)
                title = f"gradient of {name}"
                if " " in name:  # it is a description, such as "a tensor of shape (3,)", which may fit several
                    taken = sum(pair.name.startswith(title) for pair in self.pairs)
                    title += f" ({taken + 1})" if taken else ""
                self.pairs.append(Pair(title, (keys[0], keys[1]), group))
        paired = [{key for pair in self.pairs if pair.is_gradient for key in pair.keys[index]} for index in (0, 1)]
        self.unpaired = [
            f"{label}'s {stored_values.stored[key].name}"
            for label, stored_values, side, done in zip("AB", weights.sides, (a, b), paired, strict=True)
            for key in side.gradients
            if key not in done and key in stored_values.stored
        ]

    def of(self, index: int, result: RunResult) -> dict[str, Tensor]:
        """Return the outputs and gradients of a run of this side, under the pairs' names."""
        found = {}
        for pair in self.pairs:
            own = result.gradients if pair.is_gradient else result.outputs
            found[pair.name] = self._gradient(index, pair, pair.group, own) if pair.group else own[pair.keys[index][0]]
        return found

    def _gradient(self, index: int, pair: Pair, group: SharedWeights, found: dict[str, Tensor]) -> Tensor:
        weights = [
            [side.values(key, side.stored[key].tensor.detach()).to("cpu", group.dtype) for key in keys]
            for side, keys in zip(self._weights.sides, pair.keys, strict=True)
        ]
        own, gradients = weights[index], [found[key] for key in pair.keys[index]]
        sizes = [[weight.numel() for weight in side] for side in weights]
        if _is_tied(sizes):
            first = weights[0][0]
            alike = [_laid_out_like(first, weight, gradient) for weight, gradient in zip(own, gradients, strict=True)]
            if all(_laid_out_like(first, weight, weight) is not None for side in weights for weight in side):
                return torch.stack(alike).sum(0)  # type: ignore[arg-type]
        # Each element goes where its weight's value puts it. Equal weights are told apart by their gradients.
        flat, values = torch.cat([x.flatten() for x in gradients]), torch.cat([x.flatten() for x in own])
        if sum(sizes[0]) != sum(sizes[1]):
            distinct, places = values.unique(return_inverse=True)
            return flat.new_zeros(len(distinct)).index_add_(0, places, flat)
        flat, order = flat.sort()
        return flat[values[order].argsort(stable=True)]


def _is_tied(sizes: list[list[int]]) -> bool:
    """Whether one side has a single weight, and the other one or more copies of it."""
    return min(map(len, sizes)) == 1 and len({*sizes[0], *sizes[1]}) == 1


def _laid_out_like(model: Tensor, weight: Tensor, gradient: Tensor) -> Tensor | None:
    if weight.dim() > 1 and weight.min() == weight.max():  # its layout cannot be told from its values
        return None
    if weight.reshape(model.shape).equal(model):
        return gradient.reshape(model.shape)
    return gradient.T if weight.dim() == 2 and weight.T.equal(model) else None
