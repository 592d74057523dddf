"""Define `fplint.profile` and the report that it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from click import unstyle

from fplint.domain.blame import Blame
from fplint.domain.errors import FplintError
from fplint.domain.hazards import Hazard
from fplint.domain.plans import Plan
from fplint.domain.results import Layer, Profile
from fplint.profiler.options import Options
from fplint.profiler.pipeline import run_profile
from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Subject
from fplint.report.profile import html
from fplint.report.profile.data import as_dict
from fplint.report.profile.text import text
from fplint.targets.inputs import from_function
from fplint.targets.labels import with_labels_apart
from fplint.targets.signatures import function_of, signature_of
from fplint.targets.sizing import fit
from fplint.targets.subjects import subject_of
from fplint.targets.training import training_of


@dataclass(frozen=True, repr=False)
class Report:
    """Holds what `profile` found. It prints as the command's report."""

    _profile: Profile

    @property
    def plan(self) -> Plan:
        return self._profile.plan

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._profile.layers

    @property
    def hazards(self) -> tuple[Hazard, ...]:
        return self._profile.hazards

    @property
    def blame(self) -> Mapping[str, Blame]:
        return self._profile.blame

    def to_dict(self) -> dict[str, Any]:
        """Return what `--output-format json` prints."""
        return as_dict(self._profile)

    def text(self, *, verbose: bool = False) -> str:
        """Return what the command prints, with `--verbose` or without."""
        return unstyle(text(self._profile, verbose=verbose))

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return html.embedded(self._profile)


def profile(
    model: Any,
    /,
    *args: Any,
    budget: float | None = None,
    gpu: str | None = None,
    formats: str | Sequence[str] | None = None,
    method: str = "adjoint",
    logits: bool = False,
    metric: Callable[..., Any] | None = None,
    batches: Iterable[Any] | None = None,
    train: bool = False,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    lr: float | None = None,
    steps: int = 0,
    max_batches: int | None = None,
    explain: str | None = None,
    evaluate: Callable[[Any], Any] | None = None,
    max_drop: float | None = None,
    optimize: str | None = None,
    batch_size: int | None = None,
    **kwargs: Any,
) -> Report:
    """Find the fastest precision plan that keeps `model(*args, **kwargs)` within a relative error of `budget` (1e-2).

    `model` is a module, one of its methods or a function of tensors, and comes back unchanged. In place of one call's
    arguments, `batches` gives several: each a tensor, a tuple of arguments or a dict of keyword arguments, with or
    without labels. `evaluate(model)` gives a score, which may then drop by `max_drop` (0.01) in place of the budget.
    With `train`, `loss(output, *inputs)` gives the loss and `optimizer` is the optimizer or a function of the model
    that builds one. The other options are those of `fplint profile`.
    """
    # These go to the model if it has a parameter of the same name, as many have a `batch_size`.
    shared: dict[str, Any] = {"max_batches": max_batches, "explain": explain, "evaluate": evaluate}
    shared |= {"max_drop": max_drop, "optimize": optimize, "batch_size": batch_size}
    for name in signature_of(function_of(model)).parameters:
        if shared.get(name) is not None:
            kwargs[name] = shared.pop(name)
    subject = subject_of(model, args, kwargs)
    options = Options.of(
        budget=budget,
        gpu=gpu,
        formats=formats,
        method=method,
        logits=logits,
        metric=metric,
        train=train,
        lr=lr,
        steps=steps,
        **shared | scoring_by(shared.get("evaluate")),
    )
    return profile_with(options, subject, batches, loss, optimizer)


def scoring_by(evaluate: Any) -> dict[str, Any]:
    """Return the options for a function that scores a model, or for None."""
    if evaluate is not None and not callable(evaluate):
        raise FplintError(f"`evaluate` is a function that takes the model and returns a score, and not {evaluate!r}")
    name = None if evaluate is None else getattr(evaluate, "__name__", type(evaluate).__name__)
    return {"evaluate": name, "scorer": evaluate}


def profile_with(
    options: Options, subject: Subject, batches: Iterable[Any] | None, loss: Any, optimizer: Any
) -> Report:
    """Profile the subject, with the `batches`, `loss` and `optimizer` that `profile` takes."""
    if batches is not None:
        if subject.batches[0].args or subject.batches[0].kwargs:
            raise FplintError("give the model's arguments or `batches`, not both")
        inputs = from_function(lambda: iter(batches), options.max_batches, "`batches`")
        subject = replace(subject, batches=inputs.batches, assumptions=inputs.assumptions)
        subject = with_labels_apart(subject)
    if not options.train and (loss or optimizer):
        raise FplintError("`loss` and `optimizer` are about training: pass train=True")
    if options.train:
        subject = replace(subject, training=training_of(loss, optimizer, subject.model))
    return Report(run_profile(subject, options, Ranks(), fit))
