import runpy

import pytest

from fplint.report.profile import html

HOSTILE = "</code><script>alert(1)</script>"
SOURCE = f"""
def model(x):
    x = x * 2
    shifted = x + 300  # {HOSTILE} {"long " * 40}
    return shifted - 300
"""


@pytest.fixture(scope="module")
def page(profiled, tmp_path_factory):
    file = tmp_path_factory.mktemp("blame") / "model.py"
    file.write_text(SOURCE)
    return html.page([profiled(lambda: runpy.run_path(str(file))["model"], (64,))])


def test_the_source_is_shown_as_text_with_its_shares_and_the_repair(show, page):
    tab = show(page)
    row = tab.locator(".excerpt tr", has=tab.locator(".why"))
    assert row.locator("td.share, th").all_text_contents() == ["100%", "4"]
    assert HOSTILE in row.locator("code").first.text_content()
    assert tab.locator(".excerpt .repaired th").all_text_contents() == ["4", "5"]


def test_a_long_line_does_not_widen_a_small_screen(show, page):
    assert show(page, width=320).evaluate("document.documentElement.scrollWidth") == 320
