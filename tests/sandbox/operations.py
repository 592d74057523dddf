"""Seeded random sequences of file operations, and everything that a script can observe of them."""

import errno
import glob
import io
import os
import random
import shutil
import stat
import tempfile
from pathlib import Path

NAMES = ("a", "b", "c d", "é")
STEPS = 40


def plant(root, seed):
    """Files, folders and links, some of them dangling or circular."""
    rng = random.Random(seed)
    root.mkdir(parents=True)
    for name in NAMES:
        kind, path = rng.random(), root / name
        if kind < 0.08:
            path.mkdir()
        elif kind < 0.4 and len(path.parts) - path.parts.index("top") < 3:
            plant(path, rng.random())
        elif kind < 0.7:
            path.write_text(f"was {name} {kind}")
        elif kind < 0.8:
            path.symlink_to(rng.choice(NAMES))


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)
        return file.name, file.tell()


def write_raw(path, text):
    with io.FileIO(path, "w") as file:
        return file.write(text.encode())


def save_by_rename(path, text):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path) or ".", delete=False) as file:
        file.write(text)
    try:
        os.replace(file.name, path)
    except OSError:
        os.remove(file.name)
        raise


def inside(path, action):
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        return action(descriptor)
    finally:
        os.close(descriptor)


def describe(path, follow):
    status = os.stat(path, follow_symlinks=follow)
    return stat.filemode(status.st_mode), stat.S_ISREG(status.st_mode) and status.st_size


def set_time(path):
    os.utime(path, (5, 7))
    return os.path.getmtime(path)


def entries(path):
    with os.scandir(path) as found:
        return sorted((entry.path, entry.is_dir(), entry.is_file(), entry.is_symlink()) for entry in found)


def copy_tree(source, target):
    # A copy into its own source depends on the order of listing.
    if not os.path.realpath(target).startswith(os.path.realpath(source)):
        shutil.copytree(source, target, symlinks=True)


def move(source, target):
    if not os.path.realpath(target).startswith(os.path.realpath(source)):
        shutil.move(source, target)


OPERATIONS = {
    **{f"open {mode}": lambda p, q, text, mode=mode: write(p, mode, text) for mode in ("w", "a", "x", "r+")},
    "read": lambda p, q, text: Path(p).read_text(),
    "raw": lambda p, q, text: write_raw(p, text),
    "save by rename": lambda p, q, text: save_by_rename(p, text),
    "truncate": lambda p, q, text: os.truncate(p, 3),
    "touch": lambda p, q, text: Path(p).touch(),
    "chmod": lambda p, q, text: os.chmod(p, 0o750),
    "utime": lambda p, q, text: set_time(p),
    "mkdir": lambda p, q, text: os.mkdir(p),
    "makedirs": lambda p, q, text: os.makedirs(p, exist_ok=True),
    "remove": lambda p, q, text: os.remove(p),
    "rmdir": lambda p, q, text: os.rmdir(p),
    "rmtree": lambda p, q, text: shutil.rmtree(p),
    "rename": lambda p, q, text: os.rename(p, q),
    "replace": lambda p, q, text: os.replace(os.fsencode(p), os.fsencode(q)),
    "move": lambda p, q, text: move(p, q),
    "copy": lambda p, q, text: shutil.copy2(p, q),
    "copytree": lambda p, q, text: copy_tree(p, q),
    "symlink": lambda p, q, text: os.symlink(q.replace("..", "."), p),
    "link": lambda p, q, text: os.link(p, q),
    "readlink": lambda p, q, text: os.readlink(p),
    "stat": lambda p, q, text: describe(p, True),
    "lstat": lambda p, q, text: describe(p, False),
    "access": lambda p, q, text: os.access(p, os.X_OK),
    "listdir": lambda p, q, text: sorted(os.listdir(os.fsencode(p))),
    "scandir": lambda p, q, text: entries(p),
    "glob": lambda p, q, text: sorted(glob.glob(p + "/*/*")),
    "realpath": lambda p, q, text: os.path.relpath(os.path.realpath(p)),
    "unlink at": lambda p, q, text: inside(p, lambda folder: os.unlink("a", dir_fd=folder)),
    "mkdir at": lambda p, q, text: inside(p, lambda folder: os.mkdir("b", dir_fd=folder)),
}


def contents(root):
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in (*folders, *files)):
            held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path.relative_to(root))] = (describe(path, False), held)
    return found


def run(root, seed):
    """Return what each operation gave, and then the whole tree."""
    rng, seen = random.Random(seed), []

    def path():
        names = rng.choices(NAMES, k=rng.choice((1, 1, 1, 2, 2, 3)))
        if rng.random() < 0.1 and os.path.isdir(names[0]) and not os.path.islink(names[0]):
            names[1:1] = ["..", rng.choice(NAMES)]
        return rng.choice(("", "", "./")) + "/".join(names)

    os.chdir(root)
    for step in range(STEPS):
        name, first, second = rng.choice(sorted(OPERATIONS)), path(), path()
        try:
            if rng.random() < 0.04:
                name, outcome = "chdir", os.chdir(os.path.join(root, first))
            else:
                outcome = OPERATIONS[name](first, second, f"step {step}")
        except OSError as error:
            outcome = type(error).__name__, errno.errorcode.get(error.errno)
        seen.append((name, first, second, outcome, os.path.relpath(os.getcwd(), root)))
    return [*seen, contents(root)]
