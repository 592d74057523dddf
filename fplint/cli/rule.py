"""Run `fplint rule`."""

import difflib
import sys

import click

from fplint.cli.output import emit
from fplint.domain.errors import FplintError
from fplint.workspace.rules import catalogue, documented


@click.command()
@click.argument("code", required=False)
def command(code: str | None) -> None:
    """Explain a rule, given by code or name, or list them all."""
    entries = documented()
    off = {key for key, entry in catalogue().items() if not entry.default}
    wanted = (code or "").upper()
    chosen = {key: entry for key, entry in entries.items() if key.startswith(wanted) or entry.name.upper() == wanted}
    if not chosen:
        close = difflib.get_close_matches(wanted.lower(), [entry.name for entry in entries.values()], n=1)
        advice = f"did you mean {close[0]}?" if close else "`fplint rule` lists them"
        raise FplintError(f"no rule has the code or name {code!r}: {advice}")
    if len(chosen) == 1:
        [(key, entry)] = chosen.items()
        hint = f"\n\nOff by default: switch it on with `--extend-select {key}`." if key in off else ""
        _print_page(f"# {key} {entry.name}\n\n{entry.page.strip()}{hint}\n")
        return
    width = max(len(entry.name) for entry in chosen.values())
    for key, entry in chosen.items():
        emit(f"{key}  {entry.name:<{width}}  {entry.page.splitlines()[0]}{' (off by default)' if key in off else ''}\n")


def _print_page(page: str) -> None:
    if not sys.stdout.isatty():
        emit(page)
        return
    from rich.console import Console
    from rich.markdown import Markdown

    console = Console()
    console.print(Markdown(page, code_theme="ansi_dark"), width=min(console.width, 100))
