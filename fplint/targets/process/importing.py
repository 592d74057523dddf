"""Import the user's file as it would be imported in their project."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from fplint.profiler.usercode import user_code
from fplint.targets.source import Source


def make_importable(source: Source) -> str:
    """Put the file's folder and its package's parent on the path, and return the package that the file is in."""
    folder = root = source.path.absolute().parent
    levels = max((getattr(node, "level", 0) for node in source.tree.body), default=0)  # the dots of `from ..a import b`
    has_relative_imports = levels > 0
    while root != root.parent and (levels > 0 or (root / "__init__.py").exists()):
        root, levels = root.parent, levels - 1
    sys.path[:0] = [str(folder)]
    sys.path += [str(root), str(folder.parent)]
    importlib.invalidate_caches()
    return ".".join(folder.relative_to(root).parts) if has_relative_imports else ""


def import_file(source: Source) -> ModuleType:
    package, path = make_importable(source), source.path.absolute()
    name = ".".join(filter(None, (package, path.stem.replace(".", "_"))))
    if package:  # Its __init__ may import the file.
        with user_code(f"importing {source.path}"):
            importlib.import_module(package)
    if name in sys.modules and getattr(sys.modules[name], "__file__", None) == str(path):
        return sys.modules[name]
    while name in sys.modules or name in sys.stdlib_module_names:
        name += "_"
    module = sys.modules[name] = new_module(name, path, package)
    with user_code(f"importing {source.path}"):
        exec(compile(source.without_training(), path, "exec", dont_inherit=True), vars(module))
    return module


def new_module(name: str, path: Path, package: str) -> ModuleType:
    module = ModuleType(name)
    module.__file__, module.__package__ = str(path), package
    return module
