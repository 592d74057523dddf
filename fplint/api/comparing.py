"""Define `fplint.compare` and the report that it returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fplint.compare import results
from fplint.compare.implementations.pipeline import compare_sides
from fplint.domain.comparisons import Comparison, PairVerdict
from fplint.domain.errors import FplintError
from fplint.domain.formats import format_named
from fplint.report.comparison import html
from fplint.report.comparison.data import comparison_json
from fplint.report.comparison.text import comparison_text
from fplint.report.strict_json import finite
from fplint.targets.pairs import side_of


@dataclass(frozen=True, repr=False)
class ComparisonReport:
    """Holds what `compare` found. It prints as the command's report."""

    _comparison: Comparison

    @property
    def verdict(self) -> PairVerdict:
        return self._comparison.verdict

    @property
    def is_equivalent(self) -> bool:
        """Whether `assert_equivalent` would pass."""
        return self._comparison.is_equivalent

    def to_dict(self) -> dict[str, Any]:
        """Return what `--output-format json` prints."""
        return finite(comparison_json(self._comparison))  # type: ignore[no-any-return]

    def to_html(self) -> str:
        """Return what `--output-format html` prints."""
        return html.page(self._comparison)

    def __repr__(self) -> str:
        return comparison_text(self._comparison)


def compare(
    a: Any,
    b: Any,
    /,
    *args: Any,
    train: bool = False,
    loss: Callable[..., Any] | None = None,
    formats: str | Sequence[str] | None = None,
    reference: Any = None,
    terms: int | None = None,
    **kwargs: Any,
) -> ComparisonReport:
    """Say whether `a` and `b` are identical, differ by rounding, or really differ, and where.

    They are two tensors or containers of tensors, or two modules or functions, which are both called with `args` and
    `kwargs` and come back unchanged. `train` compares gradients too: those of `loss(output, *inputs)`, or else of a
    random sum of the outputs. The other options are those of `fplint compare`.
    """
    names = formats.split(",") if isinstance(formats, str) else formats
    allowed = None if names is None else [format_named(name) for name in names]
    if callable(a) != callable(b):
        code, value = "AB" if callable(a) else "BA"
        raise FplintError(f"{code} can be called and {value} cannot: give two results, or two modules or functions")
    if not callable(a):
        if args or kwargs or train or loss:
            raise FplintError("A and B are results, so they take no inputs, `train` or `loss`")
        return ComparisonReport(results.compare(a, b, reference, terms, allowed))
    if reference is not None or terms is not None:
        raise FplintError("`reference` and `terms` are for two results. Modules and functions are run in FP64")
    if loss and not train:
        raise FplintError("`loss` is about gradients: pass train=True")
    sides = side_of("A", a, args, kwargs, loss), side_of("B", b, args, kwargs, loss)
    return ComparisonReport(compare_sides([sides], train, allowed))
