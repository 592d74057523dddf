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
from fplint.workspace.imports import Imports, project_root
from fplint.workspace.rules import rules_folder


def default_folder() -> Path:
    return Path(os.environ.get("FPLINT_CACHE_DIR") or (project_root(Path.cwd()) or Path.cwd()) / ".fplint_cache")


class Cache:
    """The cache keeps one small file for each source file, with a checksum of its inputs and its own contents.

    An entry that is stale, torn, corrupt or from another version fails the checksum and is simply a miss,
    so runs need no lock. No failure of the cache is an error.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, job: Job) -> CheckResult | None:
        try:
            checksum, _, payload = self._entry(job).read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(job, payload):
            return None
        lookups, findings = json.loads(payload)
        if not Imports(job.path).agree_with(lookups):
            return None
        return CheckResult(tuple(_located(job.name, *fields) for fields in findings), tuple(map(tuple, lookups)))

    def put(self, job: Job, outcome: CheckResult) -> None:
        findings = [astuple(located)[1:] for located in outcome.findings]
        payload = json.dumps([outcome.lookups, findings], default=lambda rows: [rows.start, rows.stop]).encode()
        with suppress(OSError):
            with suppress(FileExistsError):
                self._folder.mkdir(parents=True)
                (self._folder / ".gitignore").write_text("*\n")
            entry = self._entry(job)
            entry.unlink(missing_ok=True)  # never write through a link
            with entry.open("xb") as stream:
                stream.write(_checksum(job, payload) + b"\n" + payload)

    def _entry(self, job: Job) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(job.path)).hexdigest()[:32]


def _checksum(job: Job, payload: bytes) -> bytes:
    parts = (_program(), os.fsencode(job.path), " ".join(sorted(job.codes)).encode(), job.data, payload)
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
    causes = tuple(Cause(text, Position(*first), Position(*last)) for text, first, last in causes)
    return Located(
        name,
        Finding(code, message, Position(*start), Position(*end), advice, causes, fix),
        line,
        scope,
        tuple(Cell(number, first_row, range(*rows)) for number, first_row, rows in cells),
    )
