"""`rm`, `mkdir`, `cp` and their like, written in Python so that they act on the view.

A child process finds these first on its PATH. The ones that change a mode, an owner or a time are here for another
reason too: Landlock does not cover those.
"""

import getopt
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from fplint.targets.sandbox.notes import record_command
from fplint.targets.sandbox.settings import Settings


def _rm(flags: set[str], paths: list[str]) -> None:
    for path in paths:
        if os.path.isdir(path) and not os.path.islink(path) and flags & {"r", "R"}:
            shutil.rmtree(path)
        elif os.path.lexists(path) or "f" not in flags:
            os.unlink(path)


def _rmdir(flags: set[str], paths: list[str]) -> None:
    for path in paths:
        os.rmdir(path)


def _mkdir(flags: set[str], paths: list[str]) -> None:
    for path in paths:
        Path(path).mkdir(parents="p" in flags, exist_ok="p" in flags)


def _touch(flags: set[str], paths: list[str]) -> None:
    for path in paths:
        Path(path).touch()


def _pairs(paths: list[str]) -> Iterator[tuple[str, str]]:
    *sources, target = paths
    for source in sources:
        yield source, os.path.join(target, os.path.basename(source.rstrip("/"))) if os.path.isdir(target) else target


def _cp(flags: set[str], paths: list[str]) -> None:
    for source, target in _pairs(paths):
        if os.path.isdir(source) and flags & {"r", "R", "a"}:
            shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
        elif flags & {"p", "a"}:
            shutil.copy2(source, target)
        else:
            shutil.copy(source, target)


def _mv(flags: set[str], paths: list[str]) -> None:
    for source, target in _pairs(paths):
        os.replace(source, target)


def _ln(flags: set[str], paths: list[str]) -> None:
    replaces_link = "n" in flags and os.path.islink(paths[-1])  # even one that leads to a folder
    pairs = [(paths[0], paths[-1])] if replaces_link else _pairs(paths)
    for source, target in pairs:
        if "f" in flags:
            _rm(flags, [target])
        if "s" in flags:
            os.symlink(source, target)
        else:
            os.link(source, target)


# With the short and the long options that each understands. A long option must mean the same as its first letter.
_ON_THE_VIEW: dict[str, tuple[Callable[[set[str], list[str]], None], str, list[str]]] = {
    "rm": (_rm, "rRfv", ["recursive", "force", "verbose"]),
    "rmdir": (_rmdir, "v", ["verbose"]),
    "mkdir": (_mkdir, "pv", ["parents", "verbose"]),
    "touch": (_touch, "", []),
    "cp": (_cp, "rRafpv", ["recursive", "force", "verbose"]),
    "mv": (_mv, "fv", ["force", "verbose"]),
    "ln": (_ln, "sfnv", ["force", "verbose"]),
}
HELD_BACK = ("chmod", "chown", "chgrp", "chattr", "setfacl", "setfattr", "truncate")
NAMES = (*_ON_THE_VIEW, *HELD_BACK)


def main(name: str, arguments: list[str]) -> int:
    """Run the command on the view, or hold it back if it or one of its options is not understood."""
    settings = Settings.inherited()
    if settings is None:  # without the view it would change the real files
        return 1
    try:
        command, letters, long_options = _ON_THE_VIEW[name]
        options, paths = getopt.gnu_getopt(arguments, letters, long_options)
    except (KeyError, getopt.GetoptError):
        record_command(settings, [name, *arguments], ran=False)
        return 0
    try:
        command({option.lstrip("-")[0] for option, _ in options}, paths)
    except (OSError, ValueError) as error:
        sys.stderr.write(f"{name}: {error}\n")
        return 1
    return 0
