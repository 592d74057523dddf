"""Render a comparison as a page that needs no other file, in the style of a profile's."""

from jinja2 import ChoiceLoader, PackageLoader

from fplint.domain.comparisons import Comparison
from fplint.report.comparison import words
from fplint.report.profile.html import _TEMPLATES

_OWN = _TEMPLATES.overlay(
    loader=ChoiceLoader([PackageLoader(__package__, "."), PackageLoader("fplint.report.profile.html", ".")])
)


def page(comparison: Comparison) -> str:
    return _OWN.get_template("comparison.html").render(comparison=comparison, said=words)
