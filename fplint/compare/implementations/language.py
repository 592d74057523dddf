"""Measure how far apart two language models' log-probabilities are, and how far rounding alone would put them."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fplint.compare.implementations.eager import EagerRun
from fplint.domain.comparisons import Gap, LogProbabilities
from fplint.ops.containers import named_leaves

Results = Mapping[str, Tensor]


class Tokens:
    """Holds the name of a language model's logits, and the tokens that they predict."""

    def __init__(self, name: str, ids: Tensor, mask: Tensor | None) -> None:
        self.name, self._ids = name, ids.cpu().long()
        self._mask = torch.ones_like(self._ids, dtype=torch.bool) if mask is None else mask.cpu().bool()

    @classmethod
    def of(cls, eager_runs: Sequence[EagerRun]) -> "Tokens | None":
        """Find an output that has, for each token of an input, a score for each row of an embedding table."""
        sizes = eager_runs[0].table_sizes | eager_runs[1].table_sizes
        inputs = [(name, x) for name, x in named_leaves(eager_runs[0].side.inputs) if isinstance(x, Tensor)]
        inputs.sort(key=lambda named: "decoder_input" not in named[0])
        for name, scores in eager_runs[0].result.outputs.items():
            if scores.dim() < 2 or not (scores.is_floating_point() and scores.numel() and scores.shape[-1] in sizes):
                continue
            alike = [(key, x) for key, x in inputs if x.shape == scores.shape[:-1]]
            for key, ids in alike:
                may_be_ids = ids.dtype in (torch.int64, torch.int32) and "mask" not in key
                if may_be_ids and 0 <= ids.min() <= ids.max() < scores.shape[-1]:
                    masks = (x for other, x in alike if other.endswith("attention_mask") and "decoder_input" not in key)
                    return cls(name, ids, next(masks, None)) if ids.shape[-1] > 1 else None
        return None

    def gaps(
        self, actual: Sequence[Results], rounded: Sequence[Results], exact: Sequence[Results] | None
    ) -> LogProbabilities | None:
        """Compare the sides as they run. Rounding's own gap is that of `rounded`, less that of `exact`, in FP64."""
        observed, rounding = self._gap(actual), None
        if not len(observed):
            return None
        if exact:
            rounding = _summary((observed if rounded is actual else self._gap(rounded)) - self._gap(exact))
        return LogProbabilities(len(observed), _summary(observed), rounding)

    def _gap(self, sides: Sequence[Results]) -> Tensor:
        a, b = (self._of_next_tokens(side[self.name]) for side in sides)
        return (a - b)[self._mask[..., 1:] & self._mask[..., :-1]]

    def _of_next_tokens(self, logits: Tensor) -> Tensor:
        scores = logits[..., :-1, :].log_softmax(-1, dtype=torch.float64)
        return scores.gather(-1, self._ids[..., 1:, None])[..., 0]


def _summary(gaps: Tensor) -> Gap:
    return Gap(float(gaps.abs().mean()), float(gaps.abs().max()))
