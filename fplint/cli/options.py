"""Define the options of the commands that load a target."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

FILE = click.Path(path_type=Path, dir_okay=False)
_MODEL_FILES = (
    *("*config.json", "*.index.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.jinja"),
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.npz"),
)
_TARGET_OPTIONS = (
    click.argument("script_args", nargs=-1, metavar="[-- SCRIPT_ARGS]"),
    click.option(
        "--input", "input_specs", multiple=True, metavar="SPEC",
        help="A random input: 8x3x224x224, or 2x128:int64:50257 for token ids. Repeat for each argument.",
    ),
    click.option("--inputs", "inputs_file", type=FILE, help="Real inputs, from a .pt, .npz or .safetensors file."),
    click.option(
        "--max-batches", type=click.IntRange(1), metavar="N", help="Use up to N batches.  [default: 8; a script's 3]"
    ),
    click.option("--weights", type=click.Path(path_type=Path), help="A state dict or training checkpoint to load."),
    click.option("--text", "texts", multiple=True, help="A text for an hf: model. Each is one batch."),
    click.option("--image", "images", multiple=True, type=FILE, help="An image for an hf: model."),
    click.option("--audio", multiple=True, type=FILE, help="A recording for an hf: model."),
    click.option("--trust-remote-code", is_flag=True, help="Let an hf: model run code from its repository."),
    click.option("--model", metavar="NAME", help="Which of a script's models to use."),
    click.option(
        "--writable", multiple=True, type=click.Path(path_type=Path, file_okay=False), metavar="DIR",
        help="A folder that your code may really change, such as a data set's. All else that it writes is thrown away.",
    ),
    click.option(
        "--allow-processes", is_flag=True,
        help="Let the commands that your code starts, and its native code, really change your files.",
    ),
)  # fmt: skip


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that give a target its inputs and weights, and say what it may write."""
    for option in reversed(_TARGET_OPTIONS):
        command = option(command)
    return command


def files_named(given: dict[str, Any]) -> Iterator[Path]:
    """Yield the files that the command line names, and a model folder's own files."""
    named = [Path(given["target"].removeprefix("hf:")), given["weights"], given["inputs_file"], given["check"]]
    for path in filter(None, (*named, *given["images"], *given["audio"])):
        yield path
        if os.path.isdir(path):  # noqa: PTH112
            yield from (file for pattern in _MODEL_FILES for file in path.glob(pattern))
    for argument in given["script_args"]:
        yield from (Path(argument), Path(argument.partition("=")[2]))
