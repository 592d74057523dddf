"""Define `assert_equivalent`, the form of `fplint compare` for a test suite."""

from typing import Any


def assert_equivalent(a: Any, b: Any, /, *args: Any, **kwargs: Any) -> None:
    """Assert that `a` and `b` differ by no more than rounding. The arguments are those of `fplint.compare`.

    Results that only a narrower format than their dtypes explains fail, until `formats` says that it was used. So does
    a side with the right maths that errs far more than its format should.
    """
    __tracebackhide__ = True
    from fplint.api.comparing import compare  # it is slow to import, and `assert_accurate` needs none of it

    report = compare(a, b, *args, **kwargs)
    if not report.is_equivalent:
        raise AssertionError(str(report))
