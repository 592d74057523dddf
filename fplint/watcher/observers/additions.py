"""Measure what rounding keeps of an amount that is added to a stored tensor.

A few elements of the tensor are followed in FP64 through casts, a scaling and one addition. So `w += d`,
`ema = 0.999 * ema + 0.001 * w` and `w.copy_(w.float() + d)` are all seen alike.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from fplint.ops.calls import is_in_place
from fplint.ops.containers import map_tensors
from fplint.ops.sites import Site
from fplint.watcher.models import is_plain
from fplint.watcher.observers.base import TorchCall, elements

_ADDS = frozenset({"add", "radd", "iadd", "sub", "isub", "addcmul", "addcdiv", "lerp"})
_FUSED = frozenset({"fused_adam", "fused_adamw", "fused_sgd", "fused_adagrad"})
_SCALES = frozenset({"mul", "rmul", "imul"})
CASTS = frozenset({"to", "float", "double", "half", "bfloat16", "type", "type_as"})
_COPIES = frozenset({"copy", "setitem"})
_KNOWN = _ADDS | _FUSED | _SCALES | _COPIES | CASTS
_MOST = 4096  # additions that are kept
_AGREES = 0.01  # an average this close to its target has nothing to add


@dataclass(frozen=True)
class _Followed:
    """Holds a few elements of a stored tensor, and what the calls since then would make of them without rounding."""

    origin: ref[torch.UntypedStorage]
    dtype: torch.dtype
    is_weight: bool
    start: Tensor
    exact: Tensor
    scaled: Tensor | None = None  # what they were after a scaling
    site: Site | None = None  # of the addition, once there has been one


@dataclass(eq=False)
class Addition:
    site: Site
    holder: ref[torch.UntypedStorage]  # of the result
    origin: ref[torch.UntypedStorage]  # of the tensor that was added to
    dtype: torch.dtype
    is_weight: bool
    is_average: bool
    size: int
    start: Tensor
    exact: Tensor
    unmoved: float  # the share of the elements that were to change and did not
    error: float  # of the change, relative to it
    name: str | None = None

    @property
    def is_stored(self) -> bool:
        """Whether the result has taken its origin's place, and is no temporary."""
        return self.holder() is not None and self.origin() in (None, self.holder())


class Additions:
    """Collects the additions to the tensors that `follows` accepts."""

    def __init__(self, follows: Callable[[Tensor, TorchCall], bool]) -> None:
        self.found: list[Addition] = []
        self._follows = follows
        self._paths: WeakKeyDictionary[torch.UntypedStorage, _Followed] = WeakKeyDictionary()
        self._held: WeakKeyDictionary[torch.UntypedStorage, list[Addition]] = WeakKeyDictionary()

    def around(self, call: TorchCall) -> Generator[None, None, None]:
        verb = call.name.removeprefix("_foreach").strip("_")
        writes = is_in_place(call.name) or verb in _FUSED
        parts = list(_per_tensor(call.args)) if writes or verb in _KNOWN else []
        paths = [self._extended(call, verb, args, writes) if verb in _KNOWN else None for args in parts]
        yield
        results = [args[0] for args in parts] if writes else call.result if parts[1:] else _as_list(call.result)
        for result, path in zip(results, paths, strict=False):
            if not is_plain(result):
                continue
            if path and len(path.exact) <= result.numel():
                self._arrive(result, path, verb)
            elif writes and not (verb in _ADDS or verb in _SCALES):
                self._drop(result.untyped_storage())
                self._paths.pop(result.untyped_storage(), None)

    def _extended(self, call: TorchCall, verb: str, args: tuple[Any, ...], writes: bool) -> _Followed | None:
        tensors = [each for each in args if is_plain(each)]
        if not tensors or len(self.found) > _MOST:
            return None
        if verb in _COPIES or verb in CASTS:
            source = tensors[-1] if verb in _COPIES else tensors[0]
            path = self._paths.get(source.untyped_storage())
            return path or (self._started(source, call) if verb in CASTS and source.itemsize == 2 else None)
        if verb in ("sub", "isub") and len(tensors) > 1:
            self._excuse_compensated(tensors[0], tensors[1])
        shape = max((each.shape for each in tensors), key=torch.Size.numel)
        if verb in _SCALES and (sum(each.numel() > 1 for each in tensors) > 1 or call.kwargs):
            return None
        candidates = (self._path_of(each, call) for each in (tensors[:1] if writes else tensors) if each.shape == shape)
        path = max(filter(None, candidates), key=lambda each: float(each.exact.abs().sum()), default=None)
        if path is None or any(
            each.is_complex() or shape != torch.broadcast_shapes(each.shape, shape) for each in tensors
        ):
            return None
        try:
            exact = self._computed(call, verb, args, shape, path)
        except (RuntimeError, TypeError):  # this form of the call does not take samples
            return None
        if verb in _SCALES:
            return replace(path, exact=exact, scaled=exact)
        return replace(path, exact=exact, site=call.site, scaled=path.start if verb == "lerp" else path.scaled)

    def _path_of(self, tensor: Tensor, call: TorchCall) -> _Followed | None:
        path = self._paths.get(tensor.untyped_storage())
        return path if path and path.site is None else self._started(tensor, call)

    def _started(self, tensor: Tensor, call: TorchCall) -> _Followed | None:
        if not (tensor.is_floating_point() and tensor.numel() and self._follows(tensor, call)):
            return None
        start = elements(tensor)
        return _Followed(ref(tensor.untyped_storage()), tensor.dtype, isinstance(tensor, nn.Parameter), start, start)

    def _computed(
        self, call: TorchCall, verb: str, args: tuple[Any, ...], shape: torch.Size, path: _Followed
    ) -> Tensor:
        """Make the call on the followed elements, in FP64."""

        def sampled(tensor: Tensor) -> Tensor:
            if self._paths.get(tensor.untyped_storage()) is path:
                return path.exact.clone()
            return elements(tensor, shape) if tensor.numel() > 1 or shape.numel() == 1 else elements(tensor)[0]

        small, kwargs = map_tensors(sampled, (args, call.kwargs))
        if verb in _FUSED:
            return _fused_step(call, small, kwargs)
        takes_lists = [isinstance(each, list | tuple) for each in call.args]
        given = [[each] if is_list else each for each, is_list in zip(small, takes_lists, strict=True)]
        found = call.function(*given, **kwargs)
        exact: Tensor = small[0] if is_in_place(call.name) else _as_list(found)[0]
        return exact

    def _arrive(self, result: Tensor, path: _Followed, verb: str) -> None:
        storage = result.untyped_storage()
        self._paths[storage] = path
        if verb in _COPIES:
            self._drop(storage)
        if path.site is None or result.dtype != path.dtype or len(actual := elements(result)) != len(path.exact):
            return
        change = path.exact - path.start
        for earlier in self._held.get(storage, ()):
            if _is_undone(earlier, path):
                self._drop(storage, earlier)
                return
        asked = change.abs() > (0 if path.scaled is None else _AGREES * (path.scaled - path.start).abs())
        if asked.any() and change.isfinite().all():
            addition = Addition(
                site=path.site,
                holder=ref(storage),
                origin=path.origin,
                dtype=path.dtype,
                is_weight=path.is_weight,
                is_average=path.scaled is not None,
                size=result.numel(),
                start=path.start,
                exact=path.exact,
                unmoved=float((actual == path.start)[asked].double().mean()),
                error=float((actual - path.exact).norm() / change.norm()),
            )
            self.found.append(addition)
            self._held.setdefault(storage, []).append(addition)

    def _excuse_compensated(self, left: Tensor, right: Tensor) -> None:
        """Forget an addition whose result is subtracted from the old value, as in Kahan summation."""
        for new, old in ((left, right), (right, left)):
            for addition in list(self._held.get(new.untyped_storage(), ())):
                if old.shape == new.shape and elements(old).equal(addition.start):
                    self._drop(new.untyped_storage(), addition)

    def _drop(self, storage: torch.UntypedStorage, only: Addition | None = None) -> None:
        for addition in [only] if only else list(self._held.get(storage, ())):
            self._held[storage].remove(addition)
            self.found.remove(addition)


def _is_undone(earlier: Addition, path: _Followed) -> bool:
    if earlier.start.shape != path.start.shape:
        return False
    there, back = earlier.exact - earlier.start, path.exact - path.start
    return bool((there + back).norm() < 0.05 * there.norm())


def _per_tensor(args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield a call's arguments or, for a `foreach` or fused one, those of each of its tensors."""
    if args and isinstance(args[0], list | tuple):
        for place in range(len(args[0])):
            yield tuple((each[place] if each else None) if isinstance(each, list | tuple) else each for each in args)
    elif args:
        yield args


def _as_list(result: Any) -> Any:
    return result if isinstance(result, list | tuple) else [result]


def _fused_step(call: TorchCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return the weight after an optimizer's fused step. Its scalars must be FP32."""
    args, kwargs = map_tensors(lambda each: each if each.dim() else each.float(), (args, kwargs))
    call.function(*([] if each is None else [each] for each in args), **kwargs)
    weight: Tensor = args[0]
    return weight
