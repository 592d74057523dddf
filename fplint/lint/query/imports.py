"""Searches the first-party modules that a file imports."""

import re
from collections.abc import Iterator

from fplint.domain.files import with_line_feeds
from fplint.lint.query.program import Program
from fplint.lint.source import code_only

_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|.*)", re.MULTILINE)
_MAX_MODULES = 200


def mentions(program: Program, pattern: re.Pattern[str]) -> bool:
    """Returns whether the file or its imports match. They are not parsed, which would cost more than the lint."""
    pending, seen = [("", program.source)], set()
    for name, source in pending:
        code = code_only(with_line_feeds(source))
        if pattern.search(code):
            return True
        for imported in _imported(name, code):
            if imported not in seen and len(pending) < _MAX_MODULES:
                seen.add(imported)
                if (text := program.imports(imported)) is not None:
                    pending.append((imported, text))
    return False


def _imported(importer: str, code: str) -> Iterator[str]:
    """Yields the modules that this code may import, named as the linted file would name them."""
    for source, names in _IMPORT.findall(code):
        members = [part.split()[0] for part in names.strip("()").split(",") if part.split()]
        if not source:
            yield from (prefix for member in members for prefix in _with_packages(member))
            continue
        for base in _absolute(importer, source):
            yield from _with_packages(base)
            prefix = base if base.endswith(".") else f"{base}."
            yield from (prefix + member for member in members if member.isidentifier())


def _with_packages(name: str) -> Iterator[str]:
    while name.strip("."):
        yield name
        name = name.rpartition(".")[0]


def _absolute(importer: str, name: str) -> list[str]:
    """Returns both readings of a relative name, since the importer may be a module or a package."""
    rest = name.lstrip(".")
    levels = len(name) - len(rest)
    if not importer or not levels:
        return [name]
    dots, parts = importer[: len(importer) - len(importer.lstrip("."))], importer.lstrip(".").split(".")
    kept = [len(parts) - up for up in (levels, levels - 1) if up <= len(parts)]
    return list(filter(None, (dots + ".".join(filter(None, (*parts[:count], rest))) for count in kept)))
