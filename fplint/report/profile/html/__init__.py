"""Render a profile as HTML. Python lays things out and templates write all the markup, so all text is escaped."""

import linecache
from collections.abc import Sequence

from click import unstyle
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fplint.domain.gpus import GPUS
from fplint.domain.results import Profile
from fplint.domain.wording import count, some
from fplint.report.plain import plain
from fplint.report.profile import answers, blame_words, remarks, snippets, training_words, words
from fplint.report.profile.html import layers, source, summary, tradeoff, training
from fplint.report.profile.text import text

__all__ = ["embedded", "page", "templates_in"]


def page(profiles: Sequence[Profile], saved_as: str | None = None, *, verbose: bool = False) -> str:
    """Return a page that needs no other file. `saved_as` is the plan's file, and `verbose` opens every detail."""
    return _TEMPLATES.get_template("page.html").render(profiles=profiles, saved_as=saved_as, verbose=verbose)


def embedded(profile: Profile) -> str:
    """Return the report for a notebook: in a shadow tree, or as the terminal's text where scripts may not run."""
    lines = unstyle(text(profile)).splitlines()
    return _TEMPLATES.get_template("embedded.html").render(profile=profile, lines=lines)


def templates_in(package: str) -> Environment:
    """Return another report's templates, which may use this one's parts and style."""
    return _TEMPLATES.overlay(loader=ChoiceLoader([PackageLoader(package, "."), PackageLoader(__name__, ".")]))


def _printable(value: object) -> object:
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _source_line(file: str | None, line: int | None) -> str:
    return linecache.getline(file, line).strip()[:200] if file and line else ""


_TEMPLATES = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_printable,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(words=words, some=some, training_words=training_words, gpus=GPUS, source_line=_source_line)
_TEMPLATES.globals.update(summary=summary, tradeoff=tradeoff, layers=layers, training=training, count=count)
_TEMPLATES.globals.update(
    blame_words=blame_words, annotated=source, remarks=remarks, answers=answers, snippets=snippets
)
_TEMPLATES.filters.update(error=words.error, times=words.times, layer_name=words.layer_name)
_TEMPLATES.filters.update(share=training_words.share, zip=zip)
