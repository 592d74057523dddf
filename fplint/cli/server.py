"""Run `fplint server`."""

import click


@click.command()
@click.option("--stdio", is_flag=True, hidden=True, expose_value=False)  # some clients always pass it
def command() -> None:
    """Run the language server, over standard input and output."""
    from fplint.server.app import serve

    serve()
