"""Render findings as annotations for GitHub Actions and as a GitLab code quality report."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from fplint.domain.located import Located
from fplint.report.findings.text import where
from fplint.report.plain import plain


def fingerprints(findings: Sequence[Located]) -> Iterator[str]:
    """Yield a fingerprint for each finding, which outlives moved lines, changed indentation and reworded messages."""
    seen = Counter[str]()
    for located in findings:
        identity = json.dumps(
            [PurePath(located.path).as_posix(), located.finding.code, located.scope, located.statement]
        )
        seen[identity] += 1
        yield hashlib.sha256(f"{identity}{seen[identity]}".encode()).hexdigest()[:32]


def github(findings: Sequence[Located]) -> str:
    return "".join(map(_annotation, findings))


def gitlab(findings: Sequence[Located]) -> str:
    issues = [
        {
            "check_name": located.finding.code,
            "description": f"{located.finding.code} {cell_note(located)}{located.finding.message}",
            "severity": "major",
            "fingerprint": fingerprint,
            "location": {
                "path": PurePath(located.path).as_posix(),
                "lines": {
                    "begin": located.place(located.finding.start).file_row,
                    "end": located.place(located.finding.end).file_row,
                },
            },
        }
        for located, fingerprint in zip(findings, fingerprints(findings), strict=True)
    ]
    return json.dumps(issues, indent=2) + "\n"


def cell_note(located: Located) -> str:
    """Return the prefix that names a finding's cell in a message, since CI tools point into a notebook's JSON."""
    place = located.place(located.finding.start)
    return "" if place.cell is None else f"cell {place.cell}, line {place.row}: "


def _annotation(located: Located) -> str:
    finding = located.finding
    start, end = located.place(finding.start), located.place(finding.end)
    properties: dict[str, object] = {
        "title": f"fplint ({finding.code})",
        "file": plain(PurePath(located.path).as_posix()),
        "line": start.file_row,
        "endLine": end.file_row,
    }
    if start.cell is None and start.row == end.row:  # GitHub takes columns on a single line only
        properties |= {"col": start.column, "endColumn": end.column}
    lines = [f"{where(located, finding.start)}:{start.column}: {finding.code} {finding.message}"]
    lines += [f"{cause.message} at {where(located.home_of(cause), cause.start)}" for cause in finding.causes]
    lines += [f"help: {finding.help}"] if finding.help else []
    listed = ",".join(f"{key}={_escaped(str(value), '%:,')}" for key, value in properties.items())
    return f"::error {listed}::{'%0A'.join(_escaped(plain(line), '%') for line in lines)}\n"


def _escaped(text: str, special: str) -> str:
    return text.translate({ord(char): f"%{ord(char):02X}" for char in special})
