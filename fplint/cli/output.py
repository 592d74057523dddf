"""Print to streams that may be full, closed or unable to spell a file's name."""

import errno
import os
import sys

import click

from fplint.domain.errors import FplintError
from fplint.report.plain import plain


def emit(result: str | bytes, *, err: bool = False) -> None:
    """Print a result. Bytes are the user's own source, and reach a file or a pipe unchanged."""
    stream = sys.stderr if err else sys.stdout
    if isinstance(result, bytes) and stream.isatty():
        lines = (line.decode(errors="backslashreplace").expandtabs(4) for line in result.splitlines())
        result = "".join(f"{plain(line)}\n" for line in lines)
    if isinstance(result, str):
        result = result.encode(stream.encoding, "backslashreplace").decode(stream.encoding)
    try:
        click.echo(result, nl=False, err=err, color=False if os.environ.get("NO_COLOR") else None)
    except OSError as error:
        # Python would try the unwritten rest again on exit, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if error.errno != errno.EPIPE:  # `| head` has seen enough, which is no failure
            raise FplintError(f"cannot write the output: {error.strerror}") from error


def note(message: str) -> None:
    """Print one line that is not a result."""
    emit(f"{plain(message)}\n", err=True)
