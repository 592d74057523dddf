"""Remembers each file's findings until something that they depend on changes."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import libcst

import fplint
from fplint.domain.findings import Cause, Edit, Finding, Fix, Position
from fplint.domain.located import Cell, Located
from fplint.workspace.checking import CheckResult, Job
from fplint.workspace.imports import project_root
from fplint.workspace.rules import rules_folder


def default_folder() -> Path:
    return Path(os.environ.get("FPLINT_CACHE_DIR") or (project_root(Path.cwd()) or Path.cwd()) / ".fplint_cache")


class Cache:
    """The cache keeps a file for each source file and project, with a checksum of its inputs and its own contents.

    An entry that is stale, torn, corrupt or from another version fails the checksum and is simply a miss,
    so runs need no lock. No failure of the cache is an error.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, job: Job) -> CheckResult | None:
        """Returns the result for these contents and settings. It holds if its lookups would get the same answers."""
        if (payload := self._read(job.path, _inputs(job))) is None:
            return None
        lookups, findings = json.loads(payload)
        located = tuple(_located(job.name, *fields) for fields in findings)
        return CheckResult(located, tuple((tuple(question), answer) for question, answer in lookups))

    def put(self, job: Job, outcome: CheckResult) -> None:
        findings = [astuple(located)[1:] for located in outcome.findings]
        payload = json.dumps([outcome.lookups, findings], default=lambda rows: [rows.start, rows.stop]).encode()
        self._write(job.path, _inputs(job), payload)

    def get_index(self, root: Path) -> bytes | None:
        return self._read(root, ())

    def put_index(self, root: Path, payload: bytes) -> None:
        self._write(root, (), payload)

    def _read(self, path: Path, inputs: tuple[bytes, ...]) -> bytes | None:
        try:
            checksum, _, payload = self._entry(path).read_bytes().partition(b"\n")
        except OSError:
            return None
        return payload if checksum == _checksum(path, *inputs, payload) else None

    def _write(self, path: Path, inputs: tuple[bytes, ...], payload: bytes) -> None:
        with suppress(OSError):
            with suppress(FileExistsError):
                self._folder.mkdir(parents=True)
                (self._folder / ".gitignore").write_text("*\n")
            entry = self._entry(path)
            entry.unlink(missing_ok=True)  # never write through a link
            with entry.open("xb") as stream:
                stream.write(_checksum(path, *inputs, payload) + b"\n" + payload)

    def _entry(self, path: Path) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def _inputs(job: Job) -> tuple[bytes, ...]:
    return " ".join(sorted((*job.codes, *job.assume))).encode(), job.data


def _checksum(path: Path, *inputs: bytes) -> bytes:
    parts = (_program(), os.fsencode(path), *inputs)
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest().encode()


@cache
def _program() -> bytes:
    """Returns a digest of Python, the parser and the linter's code, so that editing a rule invalidates the cache."""
    package = Path(fplint.__file__).parent
    folders = (package / "domain", package / "lint", package / "workspace", rules_folder())
    code = b"".join(file.read_bytes() for folder in folders for file in sorted(folder.rglob("[a-z_]*.py")))
    return hashlib.sha256(f"{sys.version} {libcst.LIBCST_VERSION} {fplint.__version__}".encode() + code).digest()


def _located(name: str, finding: list[Any], line: str, scope: str, cells: list[Any]) -> Located:
    code, message, start, end, advice, causes, fix = finding
    if fix is not None:
        title, edits, safe = fix
        fix = Fix(title, tuple(Edit(Position(*first), Position(*last), text) for first, last, text in edits), safe)
    causes = tuple(Cause(text, Position(*first), Position(*last), file) for text, first, last, file in causes)
    return Located(
        name,
        Finding(code, message, Position(*start), Position(*end), advice, causes, fix),
        line,
        scope,
        tuple(Cell(number, first_row, range(*rows)) for number, first_row, rows in cells),
    )
