"""Cut a subject's batches until its profile is quick, and refuse what cannot be made to fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.ops.containers import tensors_in
from fplint.ops.state import seeded
from fplint.profiler.isolation import isolated
from fplint.profiler.subject import Batch, Subject
from fplint.profiler.usercode import user_code
from fplint.targets.sizing.cuts import Cut, cuts_along, is_sequence_first, lead
from fplint.targets.sizing.dry_run import Cost, DryRun, Forward, NeedsValues, dry_run
from fplint.targets.sizing.forecast import Forecast, duration

_QUICK_SECONDS, _MOST_SECONDS = 15, 3600  # of the time that depends on the batch
_QUICK_BYTES = 3e9
_SLOW_SECONDS = 60
_SAMPLES_FOR_NOISE = 4
_CHEAP = Cost(2e10, 5e8)  # up to here, computing is quicker than working out shapes


def fit(subject: Subject, train: bool) -> Subject:
    """Return the subject with batches that make a quick profile. Only the batch dimension is ever cut."""
    fitted = _fitted(subject, train)
    shape = lead(fitted.batches[0]).shape
    dim = 1 if 2 <= len(shape) <= 3 and is_sequence_first(subject.model) else 0
    return replace(fitted, samples=fitted.batch or shape[dim])


def _fitted(subject: Subject, train: bool) -> Subject:
    batch = max(subject.batches, key=lambda batch: sum(tensor.numel() for tensor in batch.tensors()))
    forecast = Forecast.of(subject.model, batch, train)
    if forecast.trained and forecast.weight_bytes > forecast.memory:
        raise FplintError(
            f"{subject.name} is too large to profile here with --train: training {forecast.trained / 1e6:,.0f} million "
            f"weights needs about {forecast.weight_bytes / 1e9:,.1f} GB, and there are {forecast.memory / 1e9:,.1f}. "
            "Profile fewer layers, or freeze some with requires_grad_(False)"
        )
    trials = _DryRuns(subject, train, _most(forecast))
    with user_code(f"calling {subject.name}", replace(subject, batches=(batch,)).input_advice):
        try:
            cost = trials.estimate(batch)
        except Exception:
            # The call was still cheap when it failed. Only a plain call's failure is surely the model's own.
            with isolated(subject.model, train=train) as twin, seeded():
                subject.call(twin.float(), batch.copy(torch.float32))
            return subject
    if cost and _share_of_quick(cost, forecast) <= 1:
        return _timed(subject, cost, forecast)

    fewest = 2 if train and _has_batch_norm(subject.model) else 1
    found = trials.find_cut(batch, fewest)
    if found is None:
        with user_code(f"calling {subject.name}", subject.input_advice):
            cost = cost or trials.run(batch).cost
        _refuse_if_over(cost, forecast, subject, batch, "fplint found no smaller batch to cut from it")
        return _timed(subject, cost, forecast)

    cut, smallest = found
    _refuse_if_over(smallest, forecast, subject, cut.keep(batch, slice(fewest)), "that is the smallest batch")
    full, each = cut.samples(batch), smallest * (1 / fewest)
    cost = cost or each * full
    size = max(fewest, int(1 / max(_share_of_quick(each, forecast), 1e-9)))
    if train and _share_of_quick(each * _SAMPLES_FOR_NOISE, forecast) <= 2:
        size = max(size, _SAMPLES_FOR_NOISE)
    if size >= full:
        return _timed(subject, cost, forecast)
    note = (
        f"The batch was cut from {full} to {size} (dimension {cut.dim}): in full it makes about "
        f"{cost.bytes / 1e9:.3g} GB of FP64 activations and would take about {duration(forecast.seconds(cost))}."
    )
    subject = replace(
        subject,
        batches=tuple(cut.keep(other, slice(size)) for other in subject.batches if cut.suits(other)),
        full_batch=full,
        batch=size,
        assumptions=(*subject.assumptions, note),
    )
    return _timed(subject, each * size, forecast)


def _share_of_quick(cost: Cost, forecast: Forecast) -> float:
    room = min(_QUICK_BYTES, _room(forecast))
    return max(forecast.batch_seconds(cost) / _QUICK_SECONDS, forecast.batch_bytes(cost) / room)


def _room(forecast: Forecast) -> float:
    return max(forecast.memory - forecast.weight_bytes, _QUICK_BYTES / 3)  # weights alone are refused earlier


def _most(forecast: Forecast) -> Cost:
    """Return a cost from which a call is surely refused."""
    return Cost(
        _MOST_SECONDS / forecast.batch_seconds(Cost(flops=1)), _room(forecast) / forecast.batch_bytes(Cost(bytes=1))
    )


def _timed(subject: Subject, cost: Cost, forecast: Forecast) -> Subject:
    """Add the expected time. Where one batch is slow however it is cut, keep one to plan on and one to check."""
    count = len(subject.batches)
    if count > 2 and not subject.keeps_batches and forecast.batch_seconds(cost) > _SLOW_SECONDS:
        note = f"Only 2 of the {count} batches are used, since each is slow: --max-batches raises that."
        subject = replace(subject, batches=subject.batches[:2], assumptions=(*subject.assumptions, note))
    return replace(subject, expected_seconds=round(forecast.seconds(cost, len(subject.batches)), 1))


def _has_batch_norm(model: nn.Module) -> bool:
    return any("BatchNorm" in type(part).__name__ for part in model.modules())


def _refuse_if_over(cost: Cost, forecast: Forecast, subject: Subject, batch: Batch, why_not_cut: str) -> None:
    if forecast.batch_seconds(cost) > _MOST_SECONDS or forecast.batch_bytes(cost) > _room(forecast):
        raise FplintError(
            f"{subject.name} is too large to profile here. On {batch}, and {why_not_cut}, it makes about "
            f"{cost.bytes / 1e9:,.1f} GB of FP64 activations, and would need about "
            f"{forecast.batch_bytes(cost) / 1e9:,.1f} GB and {duration(forecast.seconds(cost))}; the limits are "
            f"{_room(forecast) / 1e9:,.1f} GB and an hour.\n"
            "fplint never shortens a sequence or shrinks an image itself, since errors depend on their size. Shrink "
            f"one of those, or profile fewer layers or one block. {subject.input_help}"
        )


@dataclass(frozen=True)
class _DryRuns:
    subject: Subject
    train: bool
    most: Cost

    def estimate(self, batch: Batch, call: Forward | None = None) -> Cost | None:
        """Return the call's cost, or None for a call that is not cheap and depends on values."""
        try:
            return dry_run(
                self.subject.model, call or self.subject.call, batch, train=self.train, real_up_to=_CHEAP
            ).cost
        except NeedsValues:
            return None

    def run(self, batch: Batch, call: Forward | None = None, *, train: bool = False) -> DryRun:
        try:
            return dry_run(self.subject.model, call or self.subject.call, batch, train=train, real_up_to=self.most)
        except NeedsValues:
            return DryRun(self.most * 1.01, None)

    def find_cut(self, batch: Batch, fewest: int) -> tuple[Cut, Cost] | None:
        """Return a cut that the model and its loss accept, with the cost of its smallest batch."""
        for dim in self._dims(batch):
            if lead(batch).shape[dim] <= fewest:
                return None
            for cut in cuts_along(batch, dim):
                with suppress(Exception):
                    cost = self._accepted(cut, batch, fewest)
                    if self._separates_samples(cut, batch, cost):
                        return cut, cost
                    break
        return None

    def _dims(self, batch: Batch) -> Iterator[int]:
        """Yield the possible batch dimensions in order. Only torch's sequence-first layers put the second first."""
        could_be_second = 2 <= lead(batch).dim() <= 3 and len(lead(batch)) > 1
        order = (1, 0) if is_sequence_first(self.subject.model) else (0, 1)
        yield from order if could_be_second else (0,)

    def _accepted(self, cut: Cut, batch: Batch, fewest: int) -> Cost:
        """Return the smallest batch's cost, or raise if the cut is wrong. A lone sample hides that by broadcasting."""
        rows = max(fewest, 2)
        sample, call = cut.keep(batch, slice(rows)), self._call_with_loss
        cost = self.estimate(sample, call) or self.run(sample, call, train=self.train).cost
        return cost * (fewest / rows)

    def _call_with_loss(self, model: nn.Module, batch: Batch) -> Any:
        output, training = self.subject.call(model, batch), self.subject.training
        return training.loss(output, batch) if self.train and training and training.loss else output

    def _separates_samples(self, cut: Cut, batch: Batch, cost: Cost) -> bool:
        """Return whether the cut runs between samples, not along a sequence: an output ignores the sample before."""
        likely = cut.dim == next(self._dims(batch))
        if lead(batch).dim() > 3 or cost.share_of(self.most) > 0.5:
            return likely
        batch = _with_distinct_samples(cut, batch)

        def outputs(rows: slice, skip_draws: int = 0) -> list[torch.Tensor]:
            def call(model: nn.Module, batch: Batch) -> Any:
                torch.rand(skip_draws, device=lead(batch).device)
                with torch.no_grad():
                    return self.subject.call(model, batch)

            return [out for out in tensors_in(self.run(cut.keep(batch, rows), call).output) if out.is_floating_point()]

        try:
            alone, both = outputs(slice(1, 2)), outputs(slice(2))
            pairs = [(one, two) for one, two in zip(alone, both, strict=True) if one.shape != two.shape]
            if not pairs:  # A loss, or something pooled over this dimension.
                return likely and all(out.numel() == 1 for out in alone)
            if all(_is_last_part(one, two) for one, two in pairs):
                return True
            return likely and not all(map(torch.equal, alone, outputs(slice(1, 2), skip_draws=64)))
        except Exception:
            return likely


def _with_distinct_samples(cut: Cut, batch: Batch) -> Batch:
    """Return the first two samples, made to differ: a run of equal tokens would look like independent samples."""
    pair = cut.keep(batch, slice(2))
    first, second = lead(pair).detach().select(cut.dim, 0), lead(pair).select(cut.dim, 1)
    if torch.equal(first, second):
        first.copy_(first + 1 if first.is_floating_point() else first == 0)
    return pair


def _is_last_part(one: torch.Tensor, two: torch.Tensor) -> bool:
    """Return whether `one` is the second sample's share of `two`. Flattened time-major outputs interleave samples."""
    one = one.reshape(1) if one.dim() == 0 else one.unsqueeze(0) if one.dim() < two.dim() else one
    halves = two[tuple(slice(size - part, None) for part, size in zip(one.shape, two.shape, strict=True))]
    return any(
        part.shape == one.shape and bool((part - one).nan_to_num().norm() <= 1e-3 * one.nan_to_num(0, 0, 0).norm())
        for part in (halves, two[1::2])
    )
