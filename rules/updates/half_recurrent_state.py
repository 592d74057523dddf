"""A recurrent state is stored in half precision.

## What it does

Finds a state that starts as half-precision zeros, often by taking the input's dtype, and is updated as `state = decay *
state + ...` in a loop over time, or in a cache from call to call. Decays known to be 0.9 or less, and short literal
loops, are left alone.

## Why it matters

The state is rounded at every step, even if the step is computed in float32. A slow channel changes by less than the
spacing, so it stops: in bfloat16, a state with decay 0.999 that should climb to 1 gets no further than 0.25.

## Example

```python
import torch

x = torch.ones(1000, 1, dtype=torch.bfloat16)
decay = torch.tensor([-0.001]).exp()
state = torch.zeros(1, dtype=x.dtype)  # FP207
for t in range(len(x)):
    state.copy_(decay * state + 0.001 * x[t].float())
result = state
```

## Use instead

```python
import torch

x = torch.ones(1000, 1, dtype=torch.bfloat16)
decay = torch.tensor([-0.001]).exp()
state = torch.zeros(1, dtype=torch.float32)
for t in range(len(x)):
    state.copy_(decay * state + 0.001 * x[t].float())
result = state
```

## Fix safety

No fix is offered.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Sees, Value, Violation
from fplint.lint.query.graph import MOVES, ancestors, constant_of, origin
from fplint.lint.query.updates import half_updates
from fplint.lint.symbolic.dtypes import BOOL
from fplint.lint.symbolic.events import HalfStore

_COPIES = MOVES - {"buffer"}
_FAST_DECAY = 0.9  # such a state forgets its rounding errors within a few steps


def check(program: Program) -> Iterator[Violation]:
    for store in program.events(HalfStore):
        start = next((each for each in ancestors(store.old, _holds_state) if each.op == "zeros" and each.half), None)
        if start is None or start.half is None or (decay := _decay(store)) is None:
            continue
        if any(each.op == "maximum" for each in ancestors(decay, _COPIES | {"exp", "sub", "mul", "div"})):
            continue  # an online softmax, which rescales its totals for each of a few blocks
        if not (_steps_through_time(store, start) or _is_cached(store, start, decay)):
            continue
        if start.half.seed is None and any(update.at is store for update in half_updates(program)):
            continue  # FP204 reports it
        yield Violation(
            start,
            f"this recurrent state is rounded to {start.dtype} at every step: "
            f"a change under {start.half.lost_fraction} of it is always lost",
            "keep the state in float32, and cast only what is read from it",
            because=start.half,
            causes={"updated": store},
        )


def _holds_state(step: Value) -> bool:
    return step.op in _COPIES or step.op == "either" or (step.op == "mul" and step.in_place)


def _decay(store: HalfStore) -> Value | None:
    """Returns the `decay` of `state = decay * state + ...`, unless it is known to be fast."""
    new, old = origin(store.new, _COPIES), origin(store.old, _COPIES)
    if new.op != "add":
        return None
    for term in new.args:
        term = origin(term, _COPIES)
        if term.op != "mul" or len(term.args) != 2:
            continue
        for state, decay in (term.args, term.args[::-1]):
            if origin(state, _COPIES) is old or (term is old and state is term.args[0]):  # `state.mul_(decay).add_(x)`
                number = constant_of(decay)
                is_slow = not _is_a_mask(decay) if number is None else _FAST_DECAY < number < 1
                return decay if is_slow else None
    return None


def _is_a_mask(factor: Value) -> bool:
    """Returns whether it only chooses between the old value and a new one."""
    return any(each.dtype == BOOL for each in ancestors(factor, lambda each: each.op in ("cast", "sub", "unsqueeze")))


def _steps_through_time(store: HalfStore, start: Value) -> bool:
    """Returns whether a long loop takes a slice of its data for each update."""
    loops = [loop for loop in store.context.loops if loop.repeats and not loop.short and loop.order > start.order]
    steps = ancestors(store.new, lambda each: bool(loops) and each.order > loops[0].order)
    return bool(loops) and any(each.op in ("index", "select", "split") for each in steps)


def _is_cached(store: HalfStore, start: Value, decay: Value) -> bool:
    """Returns whether a step function keeps the state between its calls. A plain moving average has no such gate."""
    call = store.context.call
    is_kept = store.outlives_call and call is not None and start.order < call.order
    return is_kept and origin(decay).op in ("exp", "sigmoid")


RULE = Rule("FP207", "half-recurrent-state", __doc__, check, in_tests=False, sees=Sees.SCENARIOS)
