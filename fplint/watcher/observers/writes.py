"""Find merges, loads and casts into 16 bits that lose information, and are not undone before the next step."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from weakref import ref

import torch
from torch import Tensor

from fplint.domain import hazards as kinds
from fplint.ops.sites import Site
from fplint.runtime.emulate.halves import HALVES
from fplint.watcher.models import is_plain
from fplint.watcher.observers.additions import CASTS, Addition, Additions
from fplint.watcher.observers.base import Observation, TorchCall, elements, format_name
from fplint.watcher.observers.updates import lose_most, unmoved_share, worst_site

_FEWEST_MERGED, _FEWEST_COPIED = 64, 8  # elements
_MUCH = 0.1  # of the values' spread
_MOST = 4096  # copies and lines that are remembered


@dataclass
class _Copy:
    site: Site
    holder: ref[torch.UntypedStorage]
    value: float
    message: str  # with {} for the tensor's name
    name: str | None = None
    is_used: bool = False


class Writes:
    def __init__(self) -> None:
        self.is_loading = self.loads_optimizer = False
        self._additions = Additions(self._may_be_merged)
        self._copies: list[_Copy] = []
        self._named = 0
        self._held: dict[Site, Observation] = {}  # for one more step, to see whether the line runs in each
        self._lines: set[Site] = set()  # that have added since the last step
        self._earlier_lines: set[Site] = set()

    @property
    def has_any(self) -> bool:
        return bool(self._copies or self._additions.found or self._held or self._lines)

    @property
    def is_unnamed(self) -> bool:
        """Whether there are new writes since `name` was last called with `are_used`."""
        return len(self._copies) + len(self._additions.found) != self._named

    def around(self, call: TorchCall) -> Generator[None, None, None]:
        yield from self._additions.around(call)
        is_copy = call.name == "copy_" and len(call.operands) > 1
        if (is_copy or (call.name in CASTS and call.operands)) and is_plain(call.result):
            if is_copy and self._copies:
                self._copies = [each for each in self._copies if each.holder() is not call.result.untyped_storage()]
            self._note_copy(call, call.operands[1 if is_copy else 0], call.result)

    def _may_be_merged(self, tensor: Tensor, call: TorchCall) -> bool:
        if tensor.dtype not in HALVES or tensor.numel() < _FEWEST_MERGED or self._repeats(call):
            return False
        return not (tensor.requires_grad and torch.is_grad_enabled() and tensor.grad_fn)

    def _repeats(self, call: TorchCall) -> bool:
        """Whether the line also ran before an earlier step. It then makes an update, which `Updates` judges."""
        line = call.site.source_line
        self._held.pop(line, None)
        if line not in self._earlier_lines and len(self._earlier_lines) < _MOST:
            self._lines.add(line)
        return line in self._earlier_lines

    def _note_copy(self, call: TorchCall, source: Tensor, result: Tensor) -> None:
        narrows = result.dtype in HALVES and source.is_floating_point() and source.itemsize > 2
        if not narrows or result.numel() < _FEWEST_COPIED or len(self._copies) > _MOST:
            return
        if not self.is_loading and self._repeats(call):
            return
        exact, kept, fmt = elements(source, result.shape), elements(result), format_name(result.dtype)
        error, spread, mean = float((kept - exact).square().mean().sqrt()), float(exact.std()), float(exact.mean())
        holder = ref(result.untyped_storage())
        if self.loads_optimizer and error:
            was = format_name(source.dtype)
            message = f"this load casts the optimizer's {was} state to {fmt}, master weights included, and it stays so"
            self._copies.append(_Copy(call.site, holder, error, message, name=""))
        # A norm's gains lie near 1, and what matters is their size and not their differences.
        elif error > _MUCH * spread > 0 and not 0.75 < mean < 1.25 and error < float("inf"):
            before, after = len(exact.unique()), len(kept.unique())
            message = (
                f"`{{}}` is rounded to {fmt}, where {before} of its values near {mean:.3g} become {after} distinct ones"
            )
            self._copies.append(_Copy(call.site, holder, error / spread, message))

    def name(self, names: Mapping[torch.UntypedStorage, str], *, are_used: bool) -> None:
        """Note which weights and buffers hold the writes, and whether they are now run or saved."""
        if are_used:
            self._named = len(self._copies) + len(self._additions.found)
        for copy in self._copies:
            if (holder := copy.holder()) and holder in names:
                copy.name, copy.is_used = names[holder], copy.is_used or are_used
        for addition in self._additions.found:
            if (holder := addition.holder()) and holder in names and addition.is_stored:
                addition.name = names[holder]

    def settle(self, *, is_last: bool) -> Iterator[Observation]:
        """Yield what has not been undone. At the end of a run, a model that was used may be gone already."""
        for copy in self._copies:
            if copy.name is not None and (copy.holder() is not None or (is_last and copy.is_used)):
                site = replace(copy.site, layer=copy.name.rpartition(".")[0])
                yield Observation(kinds.LOSSY_WRITE, site, copy.value, copy.message.replace("{}", copy.name))
        yield from self._held.values()
        merges: dict[Site, list[Addition]] = defaultdict(list)
        for each in self._additions.found:
            is_in_place = each.origin is each.holder
            if (each.is_stored or is_last) and (each.name or is_in_place):
                merges[each.site.source_line].append(each)
        self._held = {line: _lossy_merge(group) for line, group in merges.items() if lose_most(group)}
        self._earlier_lines |= self._lines
        self._additions, self._copies, self._lines = Additions(self._may_be_merged), [], set()
        self._named = 0
        if is_last:
            yield from self._held.values()


def _lossy_merge(group: list[Addition]) -> Observation:
    share, fmt = unmoved_share(group), format_name(group[0].dtype)
    what = f"`{group[0].name}`" if len(group) == 1 and group[0].name else "the tensors" if group[1:] else "the tensor"
    message = f"most of what this line adds is lost: rounding to {fmt} leaves {share:.0%} of {what} unchanged"
    return Observation(kinds.LOSSY_WRITE, worst_site(group), share, message)
