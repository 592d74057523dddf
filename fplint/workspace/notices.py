"""Defines the FP0xx findings, which are about a file or its suppressions and not about its arithmetic."""

from dataclasses import dataclass
from inspect import cleandoc

from fplint.domain.findings import Finding, Position

_TOP = Position(1, 1)


@dataclass(frozen=True)
class Notice:
    code: str
    name: str
    text: str
    default: bool = True

    @property
    def page(self) -> str:
        return cleandoc(self.text)

    def finding(self, message: str, help: str, position: Position = _TOP) -> Finding:
        return Finding(self.code, message, position, position, help)


class Uncheckable(Exception):
    """A file cannot be checked, for the reason in `finding`."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


SYNTAX_ERROR = Notice(
    "FP001",
    "syntax-error",
    """The file is not valid Python, so no rule ran on it.

    ## Why it matters

    A file that was not checked must not pass for a clean one. This finding is reported whatever
    `select` says; `ignore` switches it off.

    ## What to do

    Fix the syntax. List templates and Python 2 files under `exclude` in `[tool.fplint]`.
    """,
)

UNREADABLE = Notice(
    "FP002",
    "unreadable-file",
    """The file could not be read, so no rule ran on it.

    ## Why it happens

    Permission was denied, a symbolic link leads nowhere, the bytes are not in the declared encoding
    (UTF-8 unless a coding line names another), or a notebook is not JSON in notebook format 4.

    ## What to do

    Mend what the message names, or list the file under `exclude` in `[tool.fplint]`.
    """,
)

TOO_COMPLEX = Notice(
    "FP003",
    "file-too-complex",
    """The file is too large or too deeply nested to check, so no rule ran on it.

    ## Why it happens

    It is past fplint's limit on size, nesting or time, or it crashed the parser. Each operator of a chain
    such as `a + b + c`, each adjacent string and each `elif` is one level of nesting. Nearly always
    the file is generated.

    ## What to do

    Split the file or the statement, or list the file under `exclude` in `[tool.fplint]`.
    """,
)

INTERNAL_ERROR = Notice(
    "FP004",
    "internal-error",
    """fplint failed on this file, which is a bug in fplint.

    ## What to do

    Report the message, with the smallest file that causes it. Until it is mended, list the file under
    `exclude` in `[tool.fplint]`. The other files of the run were checked as usual.
    """,
)

UNUSED_SUPPRESSION = Notice(
    "FP005",
    "unused-suppression",
    """A `# noqa` comment names an fplint code that has nothing to silence there.

    ## Why it matters

    A stale suppression hides the next real bug on its line. Each code's rule is run to find out,
    selected or not, so `fplint check --select FP005` lists just the unused ones. A bare `# noqa` and
    other tools' codes are never reported.

    ## Example

    ```python
    steps = 1000  # noqa: E501, FP201
    ```

    ## Use instead

    ```python
    steps = 1000  # noqa: E501
    ```

    ## Fix safety

    Safe: it removes the code, and the `noqa` itself if no code is left. It keeps any words after it.
    """,
    default=False,
)

NOTICES = (SYNTAX_ERROR, UNREADABLE, TOO_COMPLEX, INTERNAL_ERROR, UNUSED_SUPPRESSION)
UNCHECKED = frozenset(notice.code for notice in NOTICES if notice is not UNUSED_SUPPRESSION)
