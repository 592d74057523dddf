"""Keeping child processes from changing the real files.

Python programs and the commands in `commands` get the same view. Under Landlock any other program runs, and the kernel
refuses its writes. Without Landlock it runs only if it is known to only read, and is held back otherwise.
"""

import inspect
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from fplint.targets.sandbox import commands
from fplint.targets.sandbox.notes import record_command
from fplint.targets.sandbox.rebinding import replace_everywhere
from fplint.targets.sandbox.redirects import native_folder
from fplint.targets.sandbox.settings import VARIABLE, Settings
from fplint.targets.sandbox.view import View

_READERS = frozenset(
    "basename cat cd clear cut date df dirname du echo false free grep head hostname id ldd ls lscpu md5sum nproc "  # noqa: SIM905
    "nvidia-smi printf ps pwd readlink realpath rocm-smi sha256sum sleep stat sw_vers tail test tr true uname ver wc "
    "which whoami".split()
)
_READING_CALLS = re.compile(
    r"\S+ (--version|-V)|ldconfig -p|file -b .*|sysctl -n \S+|git( -C \S+| --no-pager)* "
    r"((rev-parse|rev-list|status|describe|diff|diff-index|log|show|ls-files|version|config --get|remote get-url)"
    r"( (?!--output)\S+)*|branch( --show-current)?|remote -v)"
)
_HARMLESS_REDIRECTIONS = re.compile(r"\d?>&\d\b|[\d&]?>>? ?/dev/null\b")
_PAST_LANDLOCK = re.compile(rf"/({'|'.join((*commands.HELD_BACK, 'touch'))})\b(?![/.])")  # by its full path
_SHELLS = ("sh", "bash", "dash", "zsh")


def install(view: View, settings: Settings) -> None:
    popen = subprocess.Popen.__init__
    signature = inspect.signature(popen)

    @wraps(popen)
    def start(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        if not _is_path(given["args"]):
            given["args"] = list(given["args"])
        words = [os.fsdecode(word) for word in ([given["args"]] if _is_path(given["args"]) else given["args"])]
        if given.get("shell"):
            words = ["sh", "-c", *words]
        elif given.get("executable"):
            words[0] = os.fsdecode(given["executable"])
        if not _admit(settings, words):
            given |= {"args": [sys.executable, "-c", ""], "shell": False, "executable": None}
        elif words[0] not in (*commands.NAMES, "git", "sh") and words[1:] and _keeps_to_the_view(words):
            given["args"][1:] = [_readable(view, word) for word in words[1:]]
        given["cwd"] = _start_folder(view, os.fsdecode(given.get("cwd") or "."), words)
        has_group = given.get("start_new_session") or given.get("preexec_fn") or "process_group" in given
        if os.name == "posix" and not has_group and os.getsid(0) == os.getsid(settings.process_group):
            given["process_group"] = settings.process_group
            if given.get("stdin") is None and os.isatty(0):  # only the foreground group may read the terminal
                given["stdin"] = subprocess.DEVNULL
        given["env"] = environment(settings, given.get("env"))
        popen(given.pop("self"), **given)

    subprocess.Popen.__init__ = start  # type: ignore[method-assign]
    subprocess._USE_POSIX_SPAWN = False  # type: ignore[misc]  # it would be admitted twice
    launchers = (getattr(os, name) for name in ("execv", "execve", "posix_spawn", "posix_spawnp") if hasattr(os, name))
    handlers: dict[Any, Callable[..., Any]] = {
        os.system: _system,
        **dict.fromkeys(launchers, partial(_launch, settings)),
    }
    replace_everywhere(handlers | dict.fromkeys((os.putenv, os.unsetenv), partial(_set_variable, settings)))


def _readable(view: View, word: str) -> str:
    """Return the real path of a file that exists only in the view, such as a generated script, or else the word."""
    with suppress(OSError, ValueError):
        if (entry := view.find(word)).is_upper and stat.S_ISREG(entry.mode) and not entry.is_real:
            return entry.upper
    return word


def _start_folder(view: View, path: str, words: Sequence[str]) -> str:
    folder = view.find(path)
    # git looks for its repository upwards, which from the scratch folder leads nowhere.
    while (
        folder.is_folder
        and folder.lower != folder.path
        and not folder.is_real
        and re.search(r"\bgit ", " ".join(words[:3]))
    ):
        folder = view.find(os.path.dirname(folder.path))
    return native_folder(view, folder)


def _set_variable(settings: Settings, real: Callable[..., None], name: Any, *value: Any) -> None:
    """Set or unset a variable, but keep those that lead to the view: multiprocessing's children inherit them."""
    real(name, *value)
    kept = inherited_variables(settings, {os.fsdecode(name): os.fsdecode(value[0])} if value else {})
    if os.fsdecode(name) in kept:
        inspect.unwrap(os.putenv)(name, kept[os.fsdecode(name)])


def environment(settings: Settings, given: Mapping[Any, Any] | None) -> dict[str, str]:
    """Return the environment that puts a child in the sandbox, or that leaves it out if processes are allowed."""
    own = {os.fsdecode(name): os.fsdecode(value) for name, value in (os.environ if given is None else given).items()}
    if settings.allow_processes:
        return {name: value for name, value in own.items() if name != VARIABLE}
    return (
        own | inherited_variables(settings, own) | {"PATH": _first(settings.path("bin"), own.get("PATH", os.defpath))}
    )


def inherited_variables(settings: Settings, own: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that give a Python process the view, and keep `git status` from writing its index."""
    return {
        VARIABLE: settings.to_json(),
        "PYTHONPATH": _first(settings.path("site"), own.get("PYTHONPATH", "")),
        "PYTHONDONTWRITEBYTECODE": "1",
        "GIT_OPTIONAL_LOCKS": "0",
    }


def _first(folder: str, folders: str) -> str:
    """Return a search path with the folder at its front."""
    return os.pathsep.join([folder, *(other for other in folders.split(os.pathsep) if other and other != folder)])


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _system(_: Callable[..., int], command: str) -> int:
    status = subprocess.call(command, shell=True)
    if os.name == "nt":
        return status
    return -status if status < 0 else status << 8  # as `os.wait` encodes a signal, or an exit status


def _launch(settings: Settings, real: Callable[..., Any], path: Any, argv: Any, env: Any = None, **options: Any) -> Any:
    if not _admit(settings, [os.fsdecode(word) for word in (path, *argv[1:])]):
        path, argv = sys.executable, [sys.executable, "-c", ""]
    elif real.__name__ == "posix_spawnp" and os.fsdecode(path) in commands.NAMES and not settings.allow_processes:
        path = settings.path("bin", os.fsdecode(path))  # it would search this process's PATH, and not the child's
    launch = inspect.unwrap(os.execve) if real.__name__ == "execv" else real
    return launch(path, argv, environment(settings, env), **options)


def _admit(settings: Settings, words: Sequence[str]) -> bool:
    """Decide whether a command runs, and record it for the report unless it works as it would outside."""
    if settings.allow_processes or _keeps_to_the_view(words):
        return True
    runs = settings.landlock and not _PAST_LANDLOCK.search(" ".join(words))
    record_command(settings, words, ran=runs)
    return runs


def _keeps_to_the_view(words: Sequence[str]) -> bool:
    """Return whether the command is known to only read, or to write only to the view."""
    if not words:
        return True
    if re.match(r"(?!PATH|PYTHON|FPLINT|GIT|LD_|DYLD_)\w+=", words[0]):
        return _keeps_to_the_view(words[1:])
    name, arguments = os.path.basename(words[0]), words[1:]
    if name in _SHELLS and len(arguments) == 2 and arguments[0] == "-c":
        return all(map(_keeps_to_the_view, _simple_commands(arguments[1])))
    if words[0] in commands.NAMES:
        return os.name == "posix"
    if words[0] == sys.executable or re.fullmatch(r"python3?", words[0]):
        return _runs_sitecustomize(words)
    if name in _READERS and _is_system_command(words[0]):
        return True
    return bool(_READING_CALLS.fullmatch(" ".join([name, *arguments])))


def _is_system_command(program: str) -> bool:
    """Tell `clear` and `/usr/bin/clear` from a project's own `./clear`."""
    return os.path.dirname(program) in ("", "/bin", "/usr/bin", *filter(os.path.isabs, os.get_exec_path()))


def _runs_sitecustomize(words: Sequence[str]) -> bool:
    is_this_python = os.path.dirname(shutil.which(words[0]) or "") == os.path.dirname(sys.executable)
    return is_this_python and not any(re.fullmatch(r"-\w*[IES]\w*", word) for word in words[1:])


def _simple_commands(line: str) -> Iterator[list[str]]:
    """Split a shell line at `;`, `&` and `|`. A line with any other syntax is given whole, as an unknown command."""
    plain = _HARMLESS_REDIRECTIONS.sub(" ", line)
    lexer = shlex.shlex(plain, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        tokens = list(lexer)
    except ValueError:
        tokens = ["("]
    if re.search(r"`|\$\(|\n", plain) or any(re.fullmatch(r"[;&|]*[<>()][;&|<>()]*", token) for token in tokens):
        yield ["(", line]
        return
    words: list[str] = []
    for token in [*tokens, ";"]:
        if token.strip(";&|"):
            words.append(token)
        else:
            yield words
            words = []
