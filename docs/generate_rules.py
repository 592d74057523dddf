"""Writes docs/rules.md from the rules' pages: `python docs/generate_rules.py`."""

import re
from pathlib import Path

from fplint.workspace.rules import catalogue

HEAD = """\
# Rules

<!-- Generated from the docstrings in rules/ by docs/generate_rules.py. -->

`fplint rule FP201` prints one page. A rule marked *off* runs only when it is selected. "Half" means float16 or
bfloat16. A dtype's "spacing" is the gap between neighbouring values, which grows with their size: at 1 it is 0.008 in
bfloat16 and 0.001 in float16. A rule reports nothing where the source does not show a fact that it needs.

| Code | Name | Finds |
|---|---|---|
"""


def render() -> str:
    rows, pages = [], []
    for rule in catalogue().values():
        summary, _, body = rule.page.strip().partition("\n")
        off = "" if rule.default else " (*off*)"
        rows.append(f"| [{rule.code}](#{rule.code.lower()}) | {rule.name}{off} | {summary} |\n")
        body = re.sub(r"^## ", "### ", body, flags=re.MULTILINE)
        pages.append(f"\n## {rule.code}\n\n`{rule.name}`{off}: {summary}\n{body}\n")
    return HEAD + "".join(rows) + "".join(pages)


if __name__ == "__main__":
    Path(__file__).with_name("rules.md").write_text(render(), encoding="utf-8")
