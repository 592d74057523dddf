"""Guess a model's inputs, by trying the shapes that its first layers suggest until one runs."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice, product
from math import prod
from typing import Any

from torch import nn

from fplint.ops.containers import tensors_in
from fplint.profiler.subject import Batch, Subject
from fplint.profiler.usercode import failure
from fplint.targets.definitions.proposals import Proposal, joined, later_proposals, proposals
from fplint.targets.inputs import from_specs
from fplint.targets.signatures import required
from fplint.targets.sizing.dry_run import CHEAP, Cost, DryRun, Forward, NeedsValues, dry_run

_MOST_TRIALS = 200
_MOST_COMBINATIONS = 12
_LARGEST_SIZE = {1: 2**18, 2: 2048, 3: 256}  # by the number of dimensions that have it
_HEAVY = CHEAP * 6  # for one sample
_SAMPLES = 2
_MISMATCH = re.compile(r"\((\d+)x(\d+) and (\d+)x\d+\)|\[(\d+), (\d+)\] X \[(\d+), \d+\]")
_BAD_VIEW = re.compile(r"shape '\[([-\d, ]+)\]' is invalid for input of size (\d+)")
_TOO_SMALL = re.compile(r"too small|can't be greater|smaller than kernel|more than 1 spatial")


@dataclass(frozen=True)
class _Attempt:
    cost: Cost | None = None  # of a call that worked
    error: str = ""
    growth: int = 0  # 1 if the error shows that the size is too small, and -1 if too large


@dataclass(frozen=True)
class _Guess:
    names: tuple[str, ...]
    first: Proposal
    others: tuple[Proposal | None, ...]  # None stands for the same as the first

    def specs(self, samples: int, size: int) -> tuple[str, ...]:
        specs = ((proposal or self.first).spec(samples, size) for proposal in (self.first, *self.others))
        return tuple(f"{name}{spec}" for name, spec in zip(self.names, specs, strict=True))


class NoGuess(Exception):
    """No guessed input worked. The message says how the first guess failed."""


def infer_specs(subject: Subject, function: Callable[..., Any]) -> tuple[str, ...]:
    """Return `--input` values with which the subject runs. `function` is what they are passed to."""
    search = _Search(subject)
    for guess in _guesses(subject.model, function):
        if specs := search.complete(guess):
            return specs
    raise NoGuess(search.first_failure)


def _guesses(model: nn.Module, function: Callable[..., Any]) -> Iterator[_Guess]:
    parameters = required(function)
    names = tuple(f"{p.name}=" if p.kind is p.KEYWORD_ONLY else "" for p in parameters) or ("",)
    firsts = proposals(model)
    for first in firsts:
        options = [later_proposals(parameter.name, first, firsts) for parameter in parameters[1:]]
        ranked = sorted(islice(product(*map(enumerate, options)), 1000), key=lambda picks: sum(n for n, _ in picks))
        for picks in ranked[:_MOST_COMBINATIONS]:
            yield _Guess(names, first, tuple(pick for _, pick in picks))
        if len(parameters) == 2 and first == firsts[0]:
            yield from (_Guess(names, part, (rest,)) for part, rest in joined(first))


class _Search:
    def __init__(self, subject: Subject) -> None:
        self.first_failure = ""
        self._subject = subject
        self._trials = 0

    def complete(self, guess: _Guess) -> tuple[str, ...] | None:
        """Return the guess as `--input` values, with a size and a number of samples that work, if there are any."""
        found = self._size(guess)
        if found is None:
            return None
        size, cost = found
        if guess.first.free_dims > 1 and size not in guess.first.known_sizes:
            for smaller in (128, 64):
                if smaller < size and cost.share_of(_HEAVY) > _SAMPLES and (lighter := self._try(guess, smaller).cost):
                    size, cost = smaller, lighter
        # More samples steady the figures of a small model, and one is enough for a large one.
        share = cost.share_of(_HEAVY)
        samples = 1 if share > 1 else 16 if share < 0.005 else _SAMPLES
        if samples != _SAMPLES and not self._try(guess, size, samples).cost:
            samples = _SAMPLES
        return guess.specs(samples, size)

    def _size(self, guess: _Guess) -> tuple[int, Cost] | None:
        """Try the usual sizes, and then bisect between those that were too small and too large."""
        low, high = 0, _LARGEST_SIZE.get(guess.first.free_dims, 0)
        waiting, has_clue = list(guess.first.sizes), False
        errors: list[str] = []
        while high - low > 1 or not errors:
            waiting = [size for size in waiting if low < size < high or not errors]
            if not waiting and not has_clue:
                break
            size = waiting.pop(0) if waiting else min((low + high) // 2, max(4 * low, 64))
            outcome = self._try(guess, size)
            if outcome.cost:
                return size, outcome.cost
            errors.append(outcome.error)
            if outcome.growth:
                low, high = (size, high) if outcome.growth > 0 else (low, size)
                has_clue = True
            elif not waiting or errors.count(outcome.error) > 2:  # The size is not what is wrong.
                break
        return None

    def _try(self, guess: _Guess, size: int, samples: int = _SAMPLES) -> _Attempt:
        self._trials += 1
        if self._trials > _MOST_TRIALS:
            raise NoGuess(self.first_failure)
        swapped: list[bool] = []

        def check_order(layer: nn.Module, args: tuple[object, ...]) -> None:
            swapped.append(_is_swapped(layer, args, samples, size))

        with ExitStack() as hooks:
            for part in self._subject.model.modules():
                if isinstance(part, nn.RNNBase | nn.MultiheadAttention) and guess.first.has_transpose:
                    hooks.enter_context(part.register_forward_pre_hook(check_order))
            try:
                result = _trial(self._subject.model, self._subject.call, from_specs(guess.specs(samples, size)))
            except (Exception, SystemExit) as error:
                tried = f"The first guess, {' '.join(guess.specs(samples, size))},"
                self.first_failure = self.first_failure or failure(tried, error)
                return _Attempt(error=str(error), growth=_growth(str(error), samples))
        if swapped and swapped[0]:
            return _Attempt(error="the samples were taken for steps")
        rows = [out.shape[0] for out in tensors_in(result.output) if out.dim() == 2]
        if guess.first.free_dims > 1 and rows and all(count > samples for count in rows):
            return _Attempt(error="a view made more samples of a large image", growth=-1)
        return _Attempt(result.cost)


def _trial(model: nn.Module, call: Forward, batch: Batch) -> DryRun:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        model = copy.deepcopy(model).eval()
        call(model, batch)
    try:
        return dry_run(model, call, batch, train=False)
    except NeedsValues as error:
        if error.is_about_shapes:
            raise
        return dry_run(model, call, batch, train=False, real_up_to=_HEAVY * 20)


def _is_swapped(layer: nn.Module, args: tuple[object, ...], samples: int, steps: int) -> bool:
    shape = tuple(getattr(args[0], "shape", ()))[:2] if args else ()
    return samples != steps and shape == ((steps, samples) if layer.batch_first else (samples, steps))


def _growth(error: str, samples: int) -> int:
    if mismatch := _MISMATCH.search(error):
        _, got, wanted = map(int, filter(None, mismatch.groups()))
    elif view := _BAD_VIEW.search(error):
        sizes = [int(size) for size in view[1].split(",")]
        got, wanted = int(view[2]), prod(samples if size < 0 else size for size in sizes)
    else:
        return int(bool(_TOO_SMALL.search(error)))
    return 1 if got < wanted else -1
