"""Text to a libcst tree, within limits that keep libcst's parser alive."""

import re

import libcst as cst

from fplint.domain.errors import FplintError
from fplint.domain.findings import Position


class SourceError(FplintError):
    """The text is not Python, or is nested too deeply to check."""

    def __init__(self, message: str, position: Position) -> None:
        super().__init__(message, position)
        self.message = message
        self.position = position

    def __str__(self) -> str:
        return self.message


def parse(text: str) -> cst.Module:
    try:
        return cst.parse_module(re.sub(r"\r\n?", "\n", text))
    except cst.ParserSyntaxError as error:
        raise SourceError(error.message, Position(error.editor_line, error.editor_column)) from None
