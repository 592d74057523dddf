"""Run the command line. Each command is the function `command` in the module of its name."""

import sys
import traceback
from importlib import import_module
from typing import Any

import click

from fplint import __version__
from fplint.domain.errors import FplintError, shortage

_COMMANDS = ("check", "rule", "profile", "run", "updates", "compare", "server")
_PROFILE_EXTRA = {"torch", "numpy", "safetensors", "jinja2", "cloudpickle"}


class _Commands(click.Group):
    """Imports a command only when it is asked for, and turns every error into exit status 2, since 1 is a result."""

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
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise  # click handles these
        except Exception as error:
            message = shortage(error) or _missing_extra(error, ctx.invoked_subcommand)
            if not message:
                traceback.print_exc()
                message = "the command failed with the error above"
        click.echo(f"fplint: error: {message}", err=True)
        sys.exit(2)


def _missing_extra(error: Exception, command: str | None) -> str:
    if not isinstance(error, ModuleNotFoundError) or error.name not in _PROFILE_EXTRA:
        return ""
    return (
        f"`fplint {command}` needs {error.name}, which is not installed. "
        "Install fplint with its `profile` extra: pip install 'fplint[profile]' "
        "(in a clone, pip install '.[profile]')"
    )


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="fplint")
def main() -> None:
    """A precision linter and profiler for PyTorch."""
