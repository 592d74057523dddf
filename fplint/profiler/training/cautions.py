"""What else stops working in a model that is cast to 16 bits. A new check is one function and one entry."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from fplint.domain.formats import BF16, FP16, FP32
from fplint.domain.training import Caution, OptimizerUsed
from fplint.profiler.training.run import RecordedSteps

_DECOUPLED = ("AdamW", "Adafactor", "Lion", "Muon")  # they multiply the weight by 1 - lr * decay
_DIVIDE = ("Adam", "AdamW", "NAdam", "RMSprop")
_DECAY_RATES = ("betas", "alpha", "rho", "momentum")


@dataclass(frozen=True)
class _Setup:
    model: nn.Module
    optimizer: str
    run: RecordedSteps


def find_cautions(model: nn.Module, optimizer: OptimizerUsed, run: RecordedSteps) -> tuple[Caution, ...]:
    checks = (_statistics,) if optimizer.keeps_small_steps else _CHECKS
    return tuple(caution for check in checks for caution in check(_Setup(model, optimizer.name, run)))


def _cannot_shrink_by(share: float) -> tuple[str, ...]:
    """Return the formats in which x * (1 - share) rounds back to x, whatever x is."""
    return tuple(fmt.name for fmt in (BF16, FP16, FP32) if 0 < share < fmt.roundoff / 2)


def _epsilon(setup: _Setup) -> Iterator[Caution]:
    """Warn if the first step's divisor, sqrt((1 - beta2) g^2) + eps, can round to zero."""
    zero, group = FP16.min_subnormal / 2, setup.run.groups[0]
    beta = group["betas"][-1] if "betas" in group else group.get("alpha")
    if setup.optimizer not in _DIVIDE or not isinstance(beta, float) or group.get("eps", 1) > zero:
        return
    if group["fused"]:  # it divides in FP32
        return
    if share := setup.run.mean((1 - beta) * setup.run.first_gradient.square() <= zero):
        many = f"{share:.0%}" if share >= 0.01 else "some"
        message = f"the first step makes {many} of the weights NaN or infinite (eps={group['eps']:g} rounds to 0)"
        yield Caution("epsilon", (FP16.name,), message)


def _weight_decay(setup: _Setup) -> Iterator[Caution]:
    decoupled = any(name in setup.optimizer for name in _DECOUPLED)
    shares = [
        float(group.get("lr") or 0) * float(group.get("weight_decay") or 0)
        for group in setup.run.groups
        if group.get("decoupled_weight_decay", decoupled)
    ]
    formats = _cannot_shrink_by(share := max(shares, default=0.0))
    # A fused kernel subtracts the decay and the step in FP32, and rounds to 16 bits once.
    if formats and (FP32.name in formats or not setup.run.groups[0]["fused"]):
        message = f"weight decay does nothing (lr x decay = {share:.2g})"
        yield Caution("weight decay", formats, message)


def _moment_decay(setup: _Setup) -> Iterator[Caution]:
    settings = [group[key] for group in setup.run.groups for key in _DECAY_RATES if key in group]
    rates = [rate for each in settings for rate in (each if isinstance(each, tuple | list) else [each])]
    slowest = max((rate for rate in rates if isinstance(rate, float) and rate < 1), default=0.0)
    if formats := _cannot_shrink_by(1 - slowest):
        message = f"the optimizer never forgets old gradients (multiplying its averages by {slowest:g} changes nothing)"
        yield Caution("moment decay", formats, message)


def _statistics(setup: _Setup) -> Iterator[Caution]:
    """Warn that a running mean stops once its step, momentum * (target - mean), is under half a spacing."""
    norms = [part for part in setup.model.modules() if part.training and getattr(part, "running_var", None) is not None]
    if not norms:
        return
    momentum = min(getattr(part, "momentum", None) or 0.0 for part in norms)
    gap = f"up to {BF16.roundoff / momentum:.0%}" if momentum > BF16.roundoff else "far"
    message = f"normalisation statistics stop {gap} short of their true values unless kept in FP32"
    yield Caution("statistics", (BF16.name,), message)


_CHECKS: tuple[Callable[[_Setup], Iterator[Caution]], ...] = (_epsilon, _weight_decay, _moment_decay, _statistics)
