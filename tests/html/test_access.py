"""Every kind of page on paper, on a phone, and by keyboard alone."""

import re
from dataclasses import replace

import pypdfium2
import pytest
import torch
from torch import nn

import fplint
from fplint.domain.schemes import SCHEMES
from fplint.domain.watching import RunHazard, Sample, WatchedRun
from fplint.report import watch
from fplint.report.comparison import html as comparison_html
from fplint.report.profile import html

LONG = "encoder.block.{}.layer.1.DenseReluDense.projection"
ORANGE = (0xF5, 0xA2, 0x3C)  # "over" in the legends


def renamed(profile, count):
    layer = replace(profile.layers[0], file="modeling_something_rather_long.py", line=1234)
    return replace(profile, layers=tuple(replace(layer, name=LONG.format(place)) for place in range(count)))


@pytest.fixture(scope="module")
def pages(profiled, unsafe, trained):
    def quantised():
        return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))

    tensors = {LONG.format(place): torch.ones(8) for place in range(3)}
    doubled = {name: 2 * x for name, x in tensors.items()}
    samples = (Sample(0, 1000.0, 65536.0, 0.0), Sample(100, 1.0, 1.0, 1.0))
    hazard = RunHazard("FP902", 3, "head", "train.py", 1, "a value reaches 40,000", 1.0)
    every_format = profiled(quantised, (4, 64), gpu="b200", formats=list(SCHEMES), logits=True, optimize="memory")
    return {
        "inference": html.page([renamed(unsafe, 120)]),
        "low-bit": html.page([renamed(every_format, 3)]),
        "training": html.page([trained]),
        "comparison": comparison_html.page(fplint.compare(tensors, doubled)._comparison),
        "run": watch.rendered(WatchedRun(101, hazards=(hazard,), samples=samples), "html"),
    }


def squeezed(text):
    return re.sub(r"\s", "", text)


def printed(tab):
    """Return the sheets, and the text that lies on each."""
    sheets = pypdfium2.PdfDocument(tab.pdf(format="A4"))
    return sheets, [squeezed(sheet.get_textpage().get_text_bounded()) for sheet in sheets]


@pytest.mark.filterwarnings("ignore:this device has no kernel")
@pytest.mark.parametrize("kind", ["inference", "low-bit", "training", "comparison", "run"])
def test_paper_has_every_column_and_legend(show, pages, kind):
    tab = show(pages[kind], unfold=False)
    wanted = "thead th, .legend span, h2, figure > p, tbody:first-of-type > tr:first-child > :last-child"
    words = [word for text in tab.locator(wanted).all_text_contents() for word in text.split()]
    _, texts = printed(tab)
    assert len(words) > 10
    assert [word for word in words if word not in "".join(texts)] == []
    titles = map(squeezed, tab.locator("section h2, figure > p:not(.picked), .more > summary").all_text_contents())
    assert [title for title in titles if any(text.endswith(title) for text in texts)] == []
    assert len(texts[0]) > 150
    # Chromium would shrink or cut what is wider than the paper.
    tab.emulate_media(media="print")
    tab.set_viewport_size({"width": 703, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") == 703


def test_each_sheet_of_a_long_table_has_its_headings(show, pages):
    _, texts = printed(show(pages["inference"], unfold=False))
    sheets = [text for text in texts if text.count("rather_long.py:1234") > 3]
    assert len(sheets) > 1
    assert all("TypicalPeakWorkSource" in text for text in sheets)
    assert sum(text.count("rather_long.py:1234") for text in sheets) > 110


def test_a_legend_keeps_its_colours_on_paper(show, single):
    tab = show(html.page([single]), unfold=False)
    assert tab.locator(":is(rect, td).over").count() == 0
    sheets, _ = printed(tab)
    assert any(
        ORANGE in {colour for _, colour in each.render().to_pil().convert("RGB").getcolors(10**6)} for each in sheets
    )


# For each table that scrolls sideways: at its far end, the heading and the name that lie at its left edge.
AT_THE_EDGE = """boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).map(box => {
  box.scrollLeft = box.scrollWidth;
  box.scrollIntoView();
  const table = box.querySelector("table"), left = box.getBoundingClientRect().left + 30;
  return [table.tHead.lastElementChild, table.tBodies[0].rows[0]]
    .map(row => document.elementFromPoint(left, row.getBoundingClientRect().bottom - 8))
    .map(node => node.closest("th, td").textContent.trim());
})"""


def test_names_stay_under_their_heading_on_a_phone(show, pages):
    def found(kind):
        return show(pages[kind], width=390).locator(".scroll:has(thead):visible").evaluate_all(AT_THE_EDGE)

    assert found("low-bit") == [["Setting", "FP32 (highest)"]] * 2 + [["Layer", LONG.format(0)]]
    assert [head for head, _ in found("training")] == ["Setting", "bf16 storage", "Layer"]


IS_UNCOVERED = """() => {
  const focused = document.activeElement, box = focused.getBoundingClientRect();
  return focused.contains(document.elementFromPoint(box.left + 8, box.top + 6));
}"""


@pytest.mark.parametrize("width", [390, 1280])
def test_the_keyboard_alone_unfolds_filters_sorts_and_opens(show, pages, width):
    tab = show(pages["inference"], width=width, unfold=False)
    keys = tab.keyboard

    def reach(selector):
        for _ in range(20):
            keys.press("Tab")
            if tab.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    reach(".more:has(.layers) > summary")
    keys.press("Enter")
    reach(".heat-map")
    for key in ("End", "ArrowLeft"):
        keys.press(key)
    assert tab.locator(".picked").inner_text().startswith(f"{LONG.format(118)} in fp32")
    keys.press("Enter")
    assert tab.locator(".layers details[open]").text_content() == LONG.format(118)
    for _ in range(30):
        keys.press("Shift+Tab")
        assert tab.evaluate(IS_UNCOVERED)

    tab.locator(".heat-map").focus()
    reach(".layers input")
    keys.type("block.11 projection")
    assert tab.locator(".layers output").inner_text() == "1 of 120"
    reach(".layers .name .sort")
    keys.press("Space")
    assert tab.locator("[aria-sort]").text_content() == "Layer"


def test_copy_hides_no_code(show, unsafe):
    plan = replace(unsafe.plan, overrides={LONG.format(1) * 4: "fp32"})
    tab = show(html.page([replace(unsafe, plan=plan)]), width=1280)
    assert tab.locator("pre").evaluate("pre => pre.scrollWidth <= pre.clientWidth")
    code, button = tab.locator("pre").bounding_box(), tab.locator(".copy").bounding_box()
    assert code["x"] + code["width"] <= button["x"]
