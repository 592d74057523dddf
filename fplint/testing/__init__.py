"""Assertions for tests, with tolerances that nobody has to guess."""

from fplint.testing.accuracy import assert_accurate

__all__ = ["assert_accurate"]
