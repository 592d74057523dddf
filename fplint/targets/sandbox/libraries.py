"""Libraries that open a path in native code, pointed at the view as they are imported."""

import os
import stat
import sys
from collections.abc import Callable
from functools import partial, reduce
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

from fplint.targets.sandbox.imports import when_imported
from fplint.targets.sandbox.rebinding import with_arguments_adjusted
from fplint.targets.sandbox.redirects import naming
from fplint.targets.sandbox.view import View


def _to_read(view: View, path: str) -> str:
    entry = view.find(path)
    return path if entry.is_folder or entry.lower == os.path.abspath(path) or not entry.mode else entry.location


def _to_replace(view: View, path: str) -> str:
    entry = view.find(path)
    return path if entry.mode and not stat.S_ISREG(entry.mode) else view.copy_up(entry, contents=False)


def _database(view: View, name: str) -> str:
    """Even a query may write to a database's journal, so the database and its journals are copied when it is opened."""
    is_uri = name.startswith("file:")
    uri = urlsplit(name if is_uri else "")
    path = unquote(uri.path) if is_uri else name
    if path in ("", ":memory:") or "mode=memory" in uri.query:
        return name
    entry = view.find(path)
    for suffix in ("-wal", "-journal"):
        view.copy_up(view.find(entry.path + suffix))
    copy = view.copy_up(entry)
    return f"file:{quote(copy)}?{uri.query}" if is_uri else copy


class _Opener(NamedTuple):
    name: str  # in its module
    position: int
    keyword: str
    redirect: Callable[[View, str], str]


# Each is listed under the module that defines it, so that it is replaced before another module imports it.
_OPENERS = {
    "_sqlite3": [_Opener("connect", 0, "database", _database), _Opener("Connection", 0, "database", _database)],
    "pyarrow": [_Opener("memory_map", 0, "path", _to_read), _Opener("input_stream", 0, "source", _to_read)],
    "pyarrow.parquet.core": [
        _Opener("ParquetWriter.__init__", 1, "where", _to_replace),
        _Opener("read_table", 0, "source", _to_read),
    ],
    "safetensors": [
        _Opener("serialize_file", 1, "filename", _to_replace),
        _Opener("safe_open", 0, "filename", _to_read),
    ],
    "tokenizers": [
        _Opener("Tokenizer.save", 1, "path", _to_replace),
        _Opener("Tokenizer.from_file", 0, "path", _to_read),
    ],
    "torch.export": [_Opener("save", 1, "f", _to_replace), _Opener("load", 0, "f", _to_read)],
    "torch.jit._script": [
        _Opener("ScriptModule.save", 1, "f", _to_replace),
        _Opener("RecursiveScriptModule.save", 1, "f", _to_replace),
    ],
    "torch.jit._serialization": [_Opener("save", 1, "f", _to_replace), _Opener("load", 0, "f", _to_read)],
    "torch.serialization": [_Opener("save", 1, "f", _to_replace), _Opener("load", 0, "f", _to_read)],
}


def install(view: View) -> None:
    when_imported(_OPENERS.keys(), partial(_redirect_module, view))
    # With this marker TensorBoard writes through Python even if TensorFlow is installed.
    sys.modules["tensorboard.compat.notf"] = ModuleType("notf")


def _redirect_module(view: View, module: ModuleType) -> None:
    for opener in _OPENERS[module.__name__]:
        *outer, name = opener.name.split(".")
        owner = reduce(getattr, outer, module)
        if real := getattr(owner, name, None):
            is_static = isinstance(vars(owner).get(name), staticmethod)
            redirected = with_arguments_adjusted(real, partial(_redirect, view, opener))
            setattr(owner, name, staticmethod(redirected) if is_static else redirected)


def _redirect(view: View, opener: _Opener, args: list[Any], kwargs: dict[str, Any]) -> None:
    holder: Any
    holder, key = (args, opener.position) if len(args) > opener.position else (kwargs, opener.keyword)
    if (
        (holder is args or key in kwargs)
        and isinstance(holder[key], str | bytes | os.PathLike)
        and "://" not in str(holder[key]).removeprefix("file:")
    ):
        with naming(holder[key]):
            holder[key] = opener.redirect(view, os.fsdecode(holder[key]))
