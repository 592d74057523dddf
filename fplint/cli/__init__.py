"""Run the command line. Each command is the function `command` in the module of its name."""

import sys
from importlib import import_module
from typing import Any

import click

from fplint import __version__
from fplint.domain.errors import FplintError

_COMMANDS = ("check", "rule", "profile", "run", "updates", "compare", "server")
_PROFILE_EXTRA = {"torch", "numpy", "safetensors", "jinja2", "cloudpickle"}


class _Commands(click.Group):
    """Imports a command only when it is asked for, and turns fplint's errors into exit status 2."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"fplint.cli.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            sys.exit(130)  # click would exit with 1, which means findings
        except FplintError as error:
            message = str(error)
        except ModuleNotFoundError as error:
            if error.name not in _PROFILE_EXTRA:
                raise
            message = (
                f"`fplint {ctx.invoked_subcommand}` needs {error.name}, which is not installed. "
                "Install fplint with its `profile` extra: pip install 'fplint[profile]' "
                "(in a clone, pip install '.[profile]')"
            )
        click.echo(f"fplint: error: {message}", err=True)
        sys.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="fplint")
def main() -> None:
    """A precision linter and profiler for PyTorch."""
