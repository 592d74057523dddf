"""Running the matmuls and convolutions that a layer issues in the layer's scheme.

torch.compile traces all of this down to `_in_scheme`, so schemes go by their names until there.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fplint.domain.schemes import IN_FP32, IN_TF32, SCHEMES, Scheme
from fplint.numerics.rounding import dtype_of
from fplint.ops.backward import in_both_passes
from fplint.ops.flags import Pin, autocast_off, flags_for
from fplint.ops.private import aten_op, runs_compiled_graph, tree_leaves, tree_map_only
from fplint.runtime.apply.pinned import Pinning
from fplint.runtime.emulate import arithmetic

Function = Callable[..., Any]

_MATMULS = """
    addbmm addmm addmv baddbmm bilinear bmm cdist chain_matmul dot einsum inner matmul matrix_power mm mv tensordot vdot
    gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell _grouped_mm
"""
_CONVOLUTIONS = "conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution"
_RNNS = "gru lstm rnn_relu rnn_tanh"
_ATTENTION = "multi_head_attention_forward scaled_dot_product_attention"

_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(torch, name) for name in f"{_MATMULS} {_CONVOLUTIONS} {_RNNS}".split()},
    **{name: getattr(functional, name) for name in f"linear affine_grid {_ATTENTION}".split()},
    **{f"linalg_{name}": getattr(torch.linalg, name) for name in ("matmul", "matrix_power", "multi_dot")},
    "__matmul__": torch.matmul,
    "__rmatmul__": lambda right, left: torch.matmul(left, right),
}
_IN_PLACE = ("addbmm_", "addmm_", "addmv_", "baddbmm_")
_OWN_FLAG = tuple(f"{_CONVOLUTIONS} {_RNNS}".split())  # cuDNN's, which no recipe touches
_NOT_QUANTISED = tuple(f"{_RNNS} {_ATTENTION}".split())
# When a 16-bit layer is handed FP32, the wide ones compute in FP32 and the narrow ones cast their input down.
_WIDE_NORMS = ("layer_norm", "group_norm")
_NARROW_NORMS = ("batch_norm", "instance_norm", "prelu")


def _spellings(name: str) -> list[Any]:
    """Return the function, tensor method and ATen op of this name."""
    found = [getattr(owner, name, None) for owner in (torch, functional, Tensor, torch.ops.aten)]
    return [function for function in [_FUNCTIONS.get(name), *found, aten_op(name)] if function is not None]


_NAMES = {
    function: name for name in (*_FUNCTIONS, *_IN_PLACE, *_WIDE_NORMS, *_NARROW_NORMS) for function in _spellings(name)
}


def dtype_for(scheme: str) -> torch.dtype:
    """Return the dtype of the scheme's operands and result. A quantised scheme converts them inside each matmul."""
    return dtype_of(SCHEMES[scheme].result)


class _PlanScope(threading.local):
    """Records which plan governs the code that this thread is running."""

    def __init__(self) -> None:
        self.recipe = ""  # of the applied model that is running, if any
        self.format = ""  # the override of its innermost running module, if any
        self.routed = False  # whether a Router is in place


scope = _PlanScope()


class Router(TorchFunctionMode):
    """Sends each call that multiplies to `scope.format`.

    `flag` is the format for FP32 matmuls that have no override, where flags cannot be set. `cast` is the format of a
    cast model, whose narrow layers may be handed FP32 by a wide one.
    """

    def __init__(self, flag: str = "", cast: str = "") -> None:
        self.flag, self.cast = flag, cast

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = _NAMES.get(func, "")
        # A compiled graph has been routed once already, when it was traced.
        if not name or (not torch.compiler.is_compiling() and runs_compiled_graph("fplint.runtime.apply.layers")):
            return func(*args, **kwargs)
        if name in _IN_PLACE and scope.format:
            return args[0].copy_(_override(name[:-1], scope.format, args, kwargs))
        if name in _FUNCTIONS:
            if scope.format:
                return _override(name, scope.format, args, kwargs)
            if self.flag and name not in _OWN_FLAG and _stays_fp32((args, kwargs)):
                return _in_scheme(name, self.flag, True, args, kwargs)
        if self.cast and name in _WIDE_NORMS and _is_mixed((args, kwargs)):
            args, kwargs = cast_floats((args, kwargs), torch.float32)  # the input may be too large to narrow
            return func(*args, **kwargs).to(dtype_for(self.cast))
        if self.cast and name in _NARROW_NORMS and _is_mixed((args, kwargs)):
            args = (args[0].to(dtype_for(self.cast)), *args[1:])
        elif self.cast and name in _FUNCTIONS and _is_mixed((args, kwargs)):
            args, kwargs = cast_floats((args, kwargs), dtype_for(self.cast))
        return func(*args, **kwargs)


def floats_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def cast_floats(values: Any, dtype: torch.dtype) -> Any:
    if all(tensor.dtype == dtype for tensor in floats_in(values)):
        return values  # not a copy: a model may append to a list that it is given
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def _stays_fp32(values: Any) -> bool:
    floats = floats_in(values)
    return len(floats) > 0 and floats[0].dtype == torch.float32 and not torch.is_autocast_enabled(floats[0].device.type)


def _is_mixed(values: Any) -> bool:
    dtypes = [tensor.dtype for tensor in floats_in(values)]
    return any(dtype != dtypes[0] for dtype in dtypes)


def _override(name: str, scheme: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call in a scheme. A wider one returns FP32, never cast back, and a narrower one its input's dtype."""
    if kwargs.get("out") is not None:
        result = _override(name, scheme, args, {**kwargs, "out": None})
        return kwargs["out"].resize_(result.shape).copy_(result)
    floats = floats_in((args, kwargs))
    if not floats or (name == "cdist" and not _cdist_multiplies(*args, **kwargs)):
        return _FUNCTIONS[name](*args, **kwargs)
    given = floats[0].dtype
    returned = given if SCHEMES[scheme].is_quantised else torch.promote_types(given, dtype_for(scheme))
    args, kwargs = cast_floats((args, kwargs), dtype_for(scheme))
    if SCHEMES[scheme].is_quantised and name in _NOT_QUANTISED:
        scheme = SCHEMES[scheme].result.name
    if not torch.compiler.is_compiling():
        return cast_floats(_in_scheme(name, scheme, False, args, kwargs), returned)
    with torch.autocast(floats[0].device.type, enabled=False):  # the only form that torch.export records
        return cast_floats(_in_scheme(name, scheme, True, args, kwargs), returned)


def _cdist_multiplies(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "if_necessary") -> bool:
    large = "if_necessary" in compute_mode and max(x1.shape[-2], x2.shape[-2]) > 25
    return p == 2 and (large or compute_mode == "use_mm_for_euclid_dist")


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_scheme(name: str, scheme_name: str, compiling: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run both passes in the scheme. The compiler's back end traces through this, and so records the pinned ops."""
    return in_both_passes(
        partial(_multiplying_in, SCHEMES[scheme_name], compiling), lambda: _FUNCTIONS[name](*args, **kwargs)
    )


@contextmanager
def _multiplying_in(scheme: Scheme, compiling: bool) -> Iterator[None]:
    with autocast_off(), ExitStack() as stack:
        if scheme.is_quantised:
            stack.enter_context(arithmetic.forced(scheme) if arithmetic.state.mode else Pinning(scheme))
        elif scheme in (IN_FP32, IN_TF32):
            stack.enter_context(Pinning(scheme) if compiling else Pin(flags_for(scheme.multiplier)))
        yield
