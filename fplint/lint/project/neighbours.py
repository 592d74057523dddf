"""Declares what the linter may ask about the rest of a project."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol

FlatSpan = tuple[int, int, int, int]  # the first row and column, and the last


class Mode(StrEnum):
    """A model gets into half precision in one of these ways."""

    CAST = "cast"  # its weights and buffers
    LOAD = "load"  # its weights alone, as by `from_pretrained(dtype=...)`
    AUTOCAST = "autocast"


class Symbol(NamedTuple):
    """A symbol is a name at the top level of a file."""

    file: str
    name: str


ANY_MODEL = Symbol("", "<any>")  # has the evidence of all models, a library's included


class Clue(NamedTuple):
    """A clue is one place in the project, which a finding shows as a cause."""

    message: str
    file: str
    span: FlatSpan


class Evidence(NamedTuple):
    """These clues show that a class runs in half precision."""

    mode: Mode
    dtype: str
    is_for_training: bool
    clues: tuple[Clue, ...]

    @property
    def kind(self) -> tuple[Mode, str, bool]:
        return self.mode, self.dtype, self.is_for_training


class Caller(NamedTuple):
    entry: Symbol  # where to start
    through: tuple[Symbol, ...]  # the definitions between there and the callee


class Neighbours(Protocol):
    def module(self, importer: str, name: str) -> str | None:
        """Returns the path of the first-party module that this file would import by this name."""

    def text(self, path: str) -> str | None: ...

    def may_have_evidence(self) -> bool:
        """Returns False if `evidence` is sure to be empty for every class, which saves looking for findings."""

    def evidence(self, cls: Symbol) -> Sequence[Evidence]: ...

    def callers(self, callee: Symbol) -> Sequence[Caller]:
        """Returns a few definitions in other files that lead to this one, and may bring half precision or a scaler."""


class NoNeighbours:
    """These are the neighbours of a file that has none."""

    def module(self, importer: str, name: str) -> str | None:
        return None

    def text(self, path: str) -> str | None:
        return None

    def may_have_evidence(self) -> bool:
        return False

    def evidence(self, cls: Symbol) -> Sequence[Evidence]:
        return ()

    def callers(self, callee: Symbol) -> Sequence[Caller]:
        return ()
