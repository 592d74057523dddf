"""Render a comparison as a page that needs no other file, in the style of a profile's."""

from fplint.domain.comparisons import Comparison
from fplint.report.comparison import words
from fplint.report.profile.html import templates_in


def page(comparison: Comparison) -> str:
    return templates_in(__package__).get_template("comparison.html").render(comparison=comparison, said=words)
