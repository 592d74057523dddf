"""Turns a notebook cell into plain Python with the same rows."""

import keyword
import re
import tokenize
from collections.abc import Sequence

_PYTHON_BODY = re.compile(r"%%(time|timeit|capture|prun|debug|px)\b")
_ASSIGNED = re.compile(r"(\s*[\w.,\[\]\s]+=\s*)[!%]")
_TIMED = re.compile(r"(\s*)%time (\s*([^\W\d]\w*).*)", re.DOTALL)
_MAGIC = re.compile(
    r"""\s*(?:
        [%!?]
      | [\w.*\[\]]+\?{1,2}\s*$                                        # help
      | (?:pip|conda|cd|ls|cat|cp|mv|rm|mkdir|run|env|load_ext|autoreload|matplotlib)
        \s+(?:-{1,2}\w|[./~]+[\w/]|\.\.|(?!(?:if|in|is|not|and|or)\b)[\w"'$])    # a magic without its %
    )""",
    re.VERBOSE,
)


def is_cell_magic(line: str) -> bool:
    return line.lstrip().startswith("%%")


def mask(lines: Sequence[str]) -> list[str]:
    """Returns the lines, which have no ends, with plain Python in place of IPython's syntax."""
    head = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    if is_cell_magic(head) and not _PYTHON_BODY.match(head.lstrip()):
        return ["#"] * len(lines)
    lines = [line.removeprefix(_indent(head)) for line in lines]  # IPython forgives an indented cell
    masked: list[str] = []
    boundary = 0  # where the last statement that is known to be whole ended
    magic = ""  # so far, if it goes on in the next line
    for line in lines:
        placeholder = "#" if magic else _placeholder(line)
        if placeholder is None or not _is_complete(masked[boundary:]):
            masked.append(line)
            continue
        boundary = len(masked)
        masked.append(placeholder)
        magic = magic + line if _continues(magic + line) and not placeholder.lstrip().startswith("pass; ") else ""
    return masked


def _continues(magic: str) -> bool:
    unclosed = sum(map(magic.count, "([{")) > sum(map(magic.count, ")]}"))
    return magic.endswith("\\") or (unclosed and magic.lstrip().startswith("%"))


def _placeholder(line: str) -> str | None:
    # The statement after %time runs like any other, so what it assigns must be seen.
    if (timed := _TIMED.match(line)) and not keyword.iskeyword(timed[3]):
        return f"{timed[1]}pass; {timed[2]}"
    if assigned := _ASSIGNED.match(line):
        return f"{assigned[1]}__magic__"
    if _MAGIC.match(line):
        return f"{_indent(line)}pass"
    return None


def _indent(line: str) -> str:
    return line.removesuffix(line.lstrip())


def _is_complete(lines: Sequence[str]) -> bool:
    """Returns False inside brackets or a string, where a leading `%` or `!=` is Python's own."""
    try:
        list(tokenize.generate_tokens(iter(f"{line.lstrip()}\n" for line in lines).__next__))
    except tokenize.TokenError:
        return False
    return True
