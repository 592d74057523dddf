"""Find the updates, averages and totals that rounding loses in the course of one step."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from weakref import WeakSet

import torch
from torch import Tensor

from fplint.domain import hazards as kinds
from fplint.ops.calls import is_in_place
from fplint.ops.containers import tensors_in
from fplint.ops.sites import Site
from fplint.runtime.emulate.halves import HALVES
from fplint.watcher.models import is_plain
from fplint.watcher.observers.additions import Addition, Additions
from fplint.watcher.observers.base import Observation, TorchCall, format_name

_MOST_UNMOVED, _MUCH_ERROR = 0.5, 0.3
_SMALL = 64  # elements: an FP32 tensor is followed only if it may be a total


class Updates:
    def __init__(self) -> None:
        self.lost: float | None = None  # the share of the 16-bit weights that the last inspected step left unchanged
        self.in_optimizer = False
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()
        self._additions = Additions(self._is_stored)
        self._optimizer_sites: set[Site] = set()

    def around(self, call: TorchCall) -> Generator[None, None, None]:
        yield from self._additions.around(call)
        result = call.result
        if is_plain(result) and not any(each.untyped_storage() is result.untyped_storage() for each in call.operands):
            self._made.add(result.untyped_storage())
        elif isinstance(result, tuple | list) and call.name.startswith("_foreach") and not is_in_place(call.name):
            self.made(result)

    def made(self, result: object) -> None:
        self._made.update(each.untyped_storage() for each in tensors_in(result) if is_plain(each))

    def _is_stored(self, tensor: Tensor, call: TorchCall) -> bool:
        may_be_total = tensor.numel() <= _SMALL and not self.in_optimizer and not tensor.is_meta
        if not (tensor.dtype in HALVES or may_be_total) or tensor.untyped_storage() in self._made:
            return False
        if self.in_optimizer:
            self._optimizer_sites.add(call.site)
        return True

    def end_inspection(
        self, names: Mapping[torch.UntypedStorage, str], weights: set[str], *, is_steady: bool
    ) -> Iterator[Observation]:
        """`is_steady` is false while the learning rate warms up or dies away, when steps are small on purpose."""
        found = [each for each in self._additions.found if each.is_stored]
        self._additions, self._made = Additions(self._is_stored), WeakSet()
        groups: dict[tuple[bool, Site], list[Addition]] = defaultdict(list)
        for each in found:
            each.name = names.get(each.holder())  # type: ignore[arg-type]
            groups[each.name in weights or each.is_weight, each.site.source_line].append(each)
        trained = [each for each in found if each.name in weights and each.dtype in HALVES]
        self.lost = unmoved_share(trained) if trained else None
        for (are_weights, _), group in sorted(groups.items(), key=lambda item: not item[0][0]):
            in_optimizer = group[0].site in self._optimizer_sites
            if (is_steady or not in_optimizer) and (observed := _judged(group, are_weights, in_optimizer)):
                yield observed


def unmoved_share(additions: Sequence[Addition]) -> float:
    return sum(each.unmoved * each.size for each in additions) / sum(each.size for each in additions)


def lose_most(additions: Sequence[Addition]) -> bool:
    error = sum(each.error * each.size for each in additions) / sum(each.size for each in additions)
    return unmoved_share(additions) > _MOST_UNMOVED and error > _MUCH_ERROR


def worst_site(additions: Sequence[Addition]) -> Site:
    worst = max(additions, key=lambda each: each.unmoved * each.size)
    return replace(worst.site, layer=worst.name.rpartition(".")[0] if worst.name else worst.site.layer)


def _judged(group: Sequence[Addition], are_weights: bool, in_optimizer: bool) -> Observation | None:
    first, share = group[0], unmoved_share(group)
    # An FP32 average stops only once it is very close to its target.
    if not lose_most(group) or (first.dtype not in HALVES and (first.is_average or are_weights)):
        return None
    fmt = format_name(first.dtype)
    if not (are_weights or in_optimizer or first.is_average):
        place = int((first.exact - first.start).abs().argmax())
        total, amount = float(first.start[place]), float((first.exact - first.start)[place])
        message = f"this {fmt} total has stopped growing at {total:,.8g}: adding {amount:.3g} changes nothing"
        return Observation(kinds.STALLED_TOTAL, worst_site(group), total, message)
    what = "weights" if are_weights else "optimizer's state" if in_optimizer else "running average"
    message = f"rounding to {fmt} loses this update for {share:.0%} of the {what}"
    return Observation(kinds.LOST_UPDATES, worst_site(group), share, message)
