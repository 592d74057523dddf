"""Defines the outline of a file: all that is kept of it while other files are checked.

A reference is a string, so that an outline can be stored as JSON:

    pkg.models.Net, ..models.Net    an imported name, written out
    @Net                            a name that the file itself defines
    ?Net                            any class of that name, which a string gives
    @Net+                           the class and its subclasses
    @Net:encoder                    whatever the class keeps in that attribute
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fplint.lint.project.neighbours import FlatSpan, Mode
from fplint.lint.project.settings import Setting

BODY = "<module>"  # the definition that holds a script's own statements
BUILT_BY_NAME = "<configured>"  # a reference to whichever classes the configs name
PART = ":"
ANY_OPTION = "*"  # in place of the name of a setting, where the code does not show it

References = tuple[str, ...]


class Definition(NamedTuple):
    rows: tuple[tuple[int, int], ...] = ()  # the first and the last of each top-level statement that binds it
    references: References = ()
    bases: References = ()
    registries: References = ()  # the decorators that register it
    is_callable: bool = False  # a function or a class, and not a variable
    is_module: bool = False  # a class with a `forward`
    mentions_half: bool = False

    @property
    def length(self) -> int:
        return sum(last - first + 1 for first, last in self.rows)


class Use(NamedTuple):
    """A use is a place that casts models, runs them under autocast, or hands them to a framework that may do either.

    One with neither dtypes nor options does the opposite: it keeps a part of a model in float32.
    """

    mode: Mode
    dtypes: tuple[str, ...]  # those that the file itself names for it
    options: tuple[str, ...]  # the names of settings that may choose one
    models: References
    parameters: tuple[str, ...]  # the variables whose model comes from a caller
    within: tuple[str, ...]  # the top-level definition, and the method
    span: FlatSpan
    is_framework: bool  # the setting decides the mode, if it names one
    is_for_training: bool  # as far as the code around it shows
    is_in_script: bool  # a file that is run, and not imported
    is_pinned: bool = False  # the file gives the framework a constant, which no config overrules


class Outline(NamedTuple):
    definitions: Mapping[str, Definition] = {}
    imports: Mapping[str, str] = {}  # what each imported name stands for
    stars: References = ()  # the modules of `from module import *`
    uses: tuple[Use, ...] = ()
    settings: tuple[Setting, ...] = ()
    built: Mapping[str, References] = {}  # what may have built the value of each variable
    passed: Mapping[str, References] = {}  # the same for the arguments of each function, by its last name and by slot

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Outline":
        definitions, imports, stars, uses, settings, built, passed = fields
        return cls(
            {name: Definition(*each) for name, each in definitions.items()},
            imports,
            stars,
            tuple(Use(Mode(mode), *rest) for mode, *rest in uses),
            tuple(Setting(key, dtype, mode and Mode(mode), *rest) for key, dtype, mode, *rest in settings),
            built,
            passed,
        )
