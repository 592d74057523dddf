"""Offer assertions for tests, with tolerances that nobody has to guess."""

from fplint.testing.accuracy import assert_accurate
from fplint.testing.equivalence import assert_equivalent
from fplint.testing.plans import assert_plan_holds

__all__ = ["assert_accurate", "assert_equivalent", "assert_plan_holds"]
