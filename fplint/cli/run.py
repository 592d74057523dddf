"""Run `fplint run`."""

import sys
from pathlib import Path

import click

from fplint.api.watching import Watch
from fplint.domain.files import check_output
from fplint.report.watch import FORMATS
from fplint.targets.launch import read_script, run_script
from fplint.targets.sandbox.imports import when_imported
from fplint.workspace.measurements import Recorder
from fplint.workspace.settings import Selection


def _codes(text: str | None) -> tuple[str, ...] | None:
    return None if text is None else tuple(filter(None, text.split(",")))


@click.command("run")
@click.argument("script")
@click.argument("script_args", nargs=-1, metavar="[-- SCRIPT_ARGS]")
@click.option("--output-format", type=click.Choice(FORMATS), default="text", show_default=True)
@click.option(
    "-o", "--output", type=click.Path(path_type=Path, dir_okay=False),
    help="Write the report here and not to standard error.",
)  # fmt: skip
@click.option(
    "--save-step", type=click.Path(path_type=Path, file_okay=False), metavar="DIR",
    help="Save the step that fails here, for `fplint profile DIR`.",
)  # fmt: skip
@click.option("--select", metavar="CODES", help="Report only these codes or prefixes, separated by commas.")
@click.option("--ignore", metavar="CODES", help="Do not report these.")
def command(
    script: str,
    script_args: tuple[str, ...],
    output_format: str,
    output: Path | None,
    save_step: Path | None,
    select: str | None,
    ignore: str | None,
) -> None:
    """Run a training script, warn of what rounding loses, and explain the step at which it breaks.

    The script runs for real and to its end, as under `python`: it writes its own files, and its exit status is this
    command's.
    """
    source = read_script(Path(script))
    if output:
        named = [script, *script_args, *(each.partition("=")[2] for each in script_args)]
        check_output("-o", output, map(Path, named))
    selection = Selection(_codes(select), ignore=_codes(ignore) or ())
    watch = Watch(output_format, output, save_step, selection, Path(script).parent, Recorder("run", script))
    when_imported(["torch"], lambda _: watch._start())
    error = run_script(script, source, script_args)
    watch._finish(is_dying=error is not None and getattr(error, "code", 1) not in (0, None))
    if isinstance(error, SystemExit | KeyboardInterrupt):
        raise error
    sys.exit(1 if error else 0)
