"""Parses text into a libcst tree, within limits that keep libcst's parser from crashing."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePath

import libcst as cst

from fplint.domain.errors import FplintError
from fplint.domain.files import with_line_feeds
from fplint.domain.findings import Position

# Brackets, chained operators, calls, adjacent strings or `elif`s. The parser overflows its stack past 2,000.
MAX_DEPTH = 1000

_STRING_OR_COMMENT = re.compile(
    r"#[^\n]*"
    r'|"""(?:[^"\\]++|\\.|"(?!""))*+"""'
    r"|'''(?:[^'\\]++|\\.|'(?!''))*+'''"
    r'|"(?:[^"\\\n]++|\\.)*+"'
    r"|'(?:[^'\\\n]++|\\.)*+'",
    re.DOTALL,
)
_STRUCTURE = re.compile(
    r"\\\n|[][(){},;\n]|\*\*|//|<<|>>|[-+*/%@&|^~$]|\.(?!\d)|\b(?:and|or|not|if|for|lambda|await)\b"
)
_BRANCH = re.compile(r"^([ \t]*)(if|elif)\b", re.MULTILINE)


class SourceError(FplintError):
    """The text cannot be checked."""

    def __init__(self, message: str, position: Position) -> None:
        super().__init__(message)
        self.position = position


class TooDeep(SourceError):
    def __init__(self, row: int) -> None:
        super().__init__(f"nested too deeply: the limit is {MAX_DEPTH:,} levels", Position(row, 1))


@dataclass(frozen=True, eq=False)
class SourceFile:
    name: str
    text: str  # with line feeds only
    module: cst.Module
    rows_above: int = 0  # where the text is only a part of the file


@dataclass(slots=True, eq=False)  # one is made for most expressions, and a frozen one is slower to build
class SourceNode:
    """A syntax node is paired with its file, so that a value can be traced to a line in any file."""

    file: SourceFile
    node: cst.CSTNode
    called_from: "SourceNode | None" = None  # the call, in another file, through which this one was entered


@contextmanager
def without_gc() -> Iterator[None]:
    """Pauses the collector, which would rescan a growing tree and free nothing."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def is_test(path: PurePath) -> bool:
    name = path.stem
    return (
        name.startswith("test_")
        or name.endswith(("_test", "_tests"))
        or name == "conftest"
        or path.parent.name == "tests"
    )


def code_only(text: str) -> str:
    """Returns the text without comments, and with a `$` for each string. Rows stay the same."""

    def blank(match: re.Match[str]) -> str:
        return "" if match[0][0] == "#" else "$" + "\\\n" * match[0].count("\n")

    return _STRING_OR_COMMENT.sub(blank, text)


def parse(text: str, filename: str) -> SourceFile:
    text = with_line_feeds(text)
    _refuse_deep_nesting(code_only(text))
    try:
        return SourceFile(filename, text, cst.parse_module(text))
    except cst.ParserSyntaxError as error:
        message = re.sub(r"^\w+ error: | at byte range [\d.]+$", "", error.message)
        raise SourceError(message[:1].lower() + message[1:], Position(error.raw_line, error.raw_column + 1)) from None
    except cst.CSTValidationError as error:
        raise SourceError(str(error), Position(1, 1)) from None


def _refuse_deep_nesting(code: str) -> None:
    row, depth = 1, 0
    starts: list[int] = []  # the depth just inside each open bracket
    for token in _STRUCTURE.findall(code):
        if token in "\\\n":
            row += 1
            depth = 0 if token == "\n" and not starts else depth
        elif token in ",;":
            depth = starts[-1] if starts else 0
        elif token in ")]}":
            depth = starts.pop() if starts else depth
        else:
            depth += 1
            if token in "([{":
                starts.append(depth)
            if depth > MAX_DEPTH:
                raise TooDeep(row)
    if code.count("elif") <= MAX_DEPTH:
        return
    chains: dict[str, int] = {}
    for match in _BRANCH.finditer(code):
        chains[match[1]] = chains.get(match[1], 0) + 1 if match[2] == "elif" else 0
        if chains[match[1]] > MAX_DEPTH:
            raise TooDeep(code.count("\n", 0, match.start()) + 1)
