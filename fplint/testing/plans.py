"""Define `assert_plan_holds`, the form of `fplint profile --check` for a test suite."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

from fplint.domain.errors import FplintError
from fplint.domain.plans import Plan


def assert_plan_holds(
    model: Any,
    plan: Plan | Mapping[str, Any] | str | PathLike[str],
    /,
    *args: Any,
    batches: Iterable[Any] | None = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    budget: float | None = None,
    gpu: str | None = None,
    evaluate: Callable[[Any], Any] | None = None,
    max_drop: float | None = None,
    **kwargs: Any,
) -> None:
    """Assert that the model, under the plan, is still judged as it was when the plan was saved.

    The inputs, `evaluate`, `loss` and `optimizer` are given as to `fplint.profile`. A plan for training is checked for
    training, and one that was chosen by a score needs its `evaluate`.
    """
    __tracebackhide__ = True
    # The profiler is slow to import, and `assert_accurate` needs only a part of it.
    from fplint.api.profiling import profile_with, scoring_by
    from fplint.profiler.options import Options
    from fplint.targets.subjects import subject_of

    plan = Plan.of(plan)
    given: dict[str, Any] = {"budget": budget, "gpu": gpu, "train": bool(loss or optimizer), "max_drop": max_drop}
    given = plan.completing(given | scoring_by(evaluate))
    if given["evaluate"] and evaluate is None:
        raise FplintError(f"the plan was chosen by the score of {given['evaluate']}: pass that function as `evaluate`")
    options = Options.of(formats=None, method="adjoint", check=plan, **given)
    report = profile_with(options, subject_of(model, args, kwargs), batches, loss, optimizer)
    if not report.plan.meets_budget:
        raise AssertionError(str(report))
