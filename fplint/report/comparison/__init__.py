"""Render a comparison: `words` holds what is said, and `text`, `html` and `data` lay it out."""

from fplint.report.comparison.text import inaccuracy_text

__all__ = ["inaccuracy_text"]
