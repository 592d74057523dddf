"""Decodes a file's bytes into Python text, and encodes edits of that text back into bytes."""

import io
import stat
import tokenize
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fplint.domain.files import is_notebook
from fplint.domain.findings import Edit
from fplint.domain.located import Cell
from fplint.workspace.notebooks import Notebook
from fplint.workspace.notices import TOO_COMPLEX, UNREADABLE, Uncheckable
from fplint.workspace.text import apply_edits

MAX_SOURCE_BYTES = 4_000_000
MAX_NOTEBOOK_BYTES = 200_000_000  # mostly outputs; its code is held to the limit on source

_EXCLUDE = "or list it under `exclude` in [tool.fplint]"


@dataclass(frozen=True)
class Script:
    text: str
    encoding: str  # "utf-8-sig" for a file with a BOM, so that encoding puts it back
    cells: tuple[Cell, ...] = ()

    def accepts(self, edit: Edit) -> bool:
        return edit.content.encode(self.encoding, "ignore").decode(self.encoding) == edit.content

    def edited(self, edits: Iterable[Edit]) -> bytes:
        return apply_edits(self.text, edits).encode(self.encoding)


Source = Script | Notebook


def read(path: Path, limit: int | None = None) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a named pipe would wait for ever
            raise Uncheckable(
                UNREADABLE.finding("not a regular file", "to check a stream, pipe it to `fplint check -`")
            )
        _require_size(status.st_size, limit or (MAX_NOTEBOOK_BYTES if is_notebook(path) else MAX_SOURCE_BYTES))
        return path.read_bytes()
    except OSError as error:
        message = f"cannot read the file: {error.strerror}"
        raise Uncheckable(UNREADABLE.finding(message, f"make it readable, {_EXCLUDE}")) from error


def decode(path: Path, data: bytes, encoding: str | None = None) -> Source:
    """Returns the file's source. `encoding` overrules the coding line, for text that an editor has decoded."""
    if is_notebook(path):
        notebook = Notebook.parse(data)
        _require_size(len(notebook.text), MAX_SOURCE_BYTES)
        return notebook
    _require_size(len(data), MAX_SOURCE_BYTES)
    try:
        encoding = encoding or tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        return Script(data.decode(encoding), encoding)
    except (SyntaxError, UnicodeError, LookupError) as error:
        advice = "save it as UTF-8, or name its encoding in a coding line"
        raise Uncheckable(UNREADABLE.finding(f"cannot decode the file: {error}", advice)) from error


def _require_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"{size:,} bytes are over the limit of {limit:,}"
        raise Uncheckable(TOO_COMPLEX.finding(message, f"split the file, {_EXCLUDE}"))
