"""Putting a Python process in the sandbox: the worker, and every Python process that it starts."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from fplint.targets.sandbox import commands, landlock, libraries, processes, redirects
from fplint.targets.sandbox.settings import Settings
from fplint.targets.sandbox.view import View

# A child's Python imports this at start-up. It then hands over to the `sitecustomize` that it hides, if any.
_SITECUSTOMIZE = """\
import os, sys
sys.path.remove(os.path.dirname(__file__))
if sys.version_info >= (3, 11):
    sys.path.insert(0, {root})
    from fplint.targets.sandbox.startup import join
    del sys.path[0]
    join()
own = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = own
"""
_COMMAND = """\
import sys
sys.path.insert(0, {root})
from fplint.targets.sandbox import commands, startup
startup.join()
sys.exit(commands.main(sys.argv[1], sys.argv[2:]))
"""


def enter(settings: Settings) -> None:
    """Set up the scratch folder and restrict this process, which must have started no thread yet."""
    view = View(settings.scratch, settings.writable)
    os.environ["TMPDIR"] = view.overlay("t", os.path.realpath(tempfile.gettempdir()))
    tempfile.tempdir = None
    # Inductor would write them to the view of the temporary folder, where the C++ compiler does not find them.
    os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
    for folder in settings.made:  # a script downloads its data if the folder is missing
        if not (entry := view.find(folder)).is_real and entry.is_folder and not view.names(entry):
            view.remove(entry, folder=True)
    for folder in ("site", "bin"):
        os.mkdir(settings.path(folder))
    root = ascii(str(Path(__file__).parents[3]))
    Path(settings.path("site", "sitecustomize.py")).write_text(_SITECUSTOMIZE.format(root=root))
    for name in commands.NAMES:
        command = shlex.join([sys.executable, "-IBSc", _COMMAND.format(root=root), name])
        script = Path(settings.path("bin", name))
        script.write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
        script.chmod(0o700)
    os.environ.update(processes.inherited_variables(settings, os.environ))
    if not settings.allow_processes:
        os.environ["WANDB_MODE"] = "disabled"  # its helper process cannot start without writing to the project
    if settings.landlock:
        # CUDA writes to /dev and /proc. Standard error may be a log file, which code opens again by that name.
        landlock.restrict([settings.scratch, *settings.writable, "/dev", "/proc", "/dev/stderr"])
    join()


def join() -> None:
    """Give this process the view of the sandbox that its environment names."""
    if settings := Settings.inherited():
        sys.dont_write_bytecode = True
        view = View(settings.scratch, settings.writable)
        redirects.install(view)
        libraries.install(view)
        processes.install(view, settings)
