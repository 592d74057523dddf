"""Render findings as SARIF 2.1.0."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

from fplint import __version__
from fplint.domain.findings import Position
from fplint.domain.hazards import ERROR_SOURCE
from fplint.domain.located import Located
from fplint.report.findings.ci import cell_note, fingerprints
from fplint.report.plain import plain


class Documented(Protocol):
    """This is anything with a name and a page, such as a rule or a kind of hazard."""

    @property
    def name(self) -> str: ...

    @property
    def page(self) -> str: ...


def sarif(findings: Sequence[Located], rules: Mapping[str, Documented]) -> str:
    """Return the SARIF log. `rules` has an entry for each code found. A finding with no path gets no location."""
    codes = sorted({located.finding.code for located in findings})
    run = {
        "tool": {
            "driver": {"name": "fplint", "version": __version__, "rules": [_rule(code, rules[code]) for code in codes]}
        },
        "columnKind": "unicodeCodePoints",
        "results": [
            _result(located, codes.index(located.finding.code), fingerprint)
            for located, fingerprint in zip(findings, fingerprints(findings), strict=True)
        ],
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


def _rule(code: str, rule: Documented) -> dict[str, Any]:
    summary = rule.page.partition("\n")[0]
    return {
        "id": code,
        "name": rule.name,
        "shortDescription": {"text": summary},
        "fullDescription": {"text": summary},
        "help": {"text": rule.page, "markdown": rule.page},
    }


def _result(located: Located, rule_index: int, fingerprint: str) -> dict[str, Any]:
    finding = located.finding
    advice = f" (help: {finding.help})" if finding.help else ""
    result: dict[str, Any] = {
        "ruleId": finding.code,
        "ruleIndex": rule_index,
        "level": "warning" if located.finding.code == ERROR_SOURCE.code else "error",
        "message": _message(cell_note(located) + finding.message + advice),
        "locations": [_location(located, finding.start, finding.end)] if located.path else [],
        # GitHub reads only the second key.
        "partialFingerprints": {"fplint/v1": fingerprint, "primaryLocationLineHash": fingerprint},
    }
    if finding.causes:
        result["relatedLocations"] = [
            {
                "id": number,
                "message": _message(cause.message),
                **_location(located.home_of(cause), cause.start, cause.end),
            }
            for number, cause in enumerate(finding.causes, start=1)
        ]
    # SARIF cannot mark a fix as unsafe, and a notebook's edits are not edits of its JSON.
    if finding.fix and finding.fix.safe and not located.cells:
        replacements = [
            {"deletedRegion": _region(located, edit.start, edit.end), "insertedContent": {"text": edit.content}}
            for edit in finding.fix.edits
        ]
        change = {"artifactLocation": _artifact(located), "replacements": replacements}
        result["fixes"] = [{"description": _message(finding.fix.message), "artifactChanges": [change]}]
    return result


def _message(text: str) -> dict[str, str]:
    """Escape a message, since in SARIF's plain text `[text](target)` is a link and `{0}` a placeholder."""
    if "](" in text:
        text = text.replace("[", "\\[").replace("]", "\\]")
    return {"text": plain(text).replace("{", "{{").replace("}", "}}")}


def _location(located: Located, start: Position, end: Position) -> dict[str, Any]:
    return {"physicalLocation": {"artifactLocation": _artifact(located), "region": _region(located, start, end)}}


def _artifact(located: Located) -> dict[str, str]:
    path = Path(located.path)
    return {"uri": path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))}


def _region(located: Located, start: Position, end: Position) -> dict[str, int]:
    rows = {"startLine": located.place(start).file_row, "endLine": located.place(end).file_row}
    return rows if located.cells else rows | {"startColumn": start.column, "endColumn": end.column}
