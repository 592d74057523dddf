import math
import random
import re
from dataclasses import replace
from itertools import combinations

import pytest
from click.testing import CliRunner
from torch import nn

from fplint.cli.profile import command
from fplint.domain.hazards import Hazard
from fplint.domain.results import Outcome
from fplint.report.profile import html

ROWS = ".layers tbody[data-row]"


def names(tab):
    return tab.locator(f"{ROWS}:visible summary").all_text_contents()


def sort_by(tab, title):
    tab.locator(".layers .sort", has_text=title).click()


def boxes(tab, selector):
    return tab.locator(selector).evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")


def middle(box):
    return (box["top"] + box["bottom"]) / 2


def overlap(a, b):
    """By more than the blank margin of a line of text."""
    return min(a["right"], b["right"]) > max(a["left"], b["left"]) and abs(middle(a) - middle(b)) < 11


def test_two_hundred_layers_load_offline_and_sort(show, deep):
    tab = show(html.page([deep]))
    assert len(names(tab)) == 200
    worst_first = [layer.name for layer in sorted(deep.layers, key=lambda layer: -layer.sensitivity["fp16"])]
    sort_by(tab, "fp16")
    assert names(tab) == worst_first
    sort_by(tab, "fp16")
    assert names(tab) == worst_first[::-1]
    sort_by(tab, "Layer")
    assert names(tab) == [f"{block}.{part}" for block in range(100) for part in ("down", "up")]
    sort_by(tab, "#")
    assert names(tab) == [layer.name for layer in deep.layers]


def test_the_filter_needs_every_word_and_searches_sources(show, deep):
    tab = show(html.page([deep]))
    tab.locator("input").fill("7.UP conftest.py")
    assert names(tab) == ["7.up"]
    for number in ("1", "16", "32"):  # and not block 10, nor fp16 or TF32
        tab.locator("input").fill(f"{number} down")
        assert names(tab) == [f"{number}.down"]
    assert tab.locator("output").inner_text() == "1 of 200"
    tab.locator("input").fill("(")
    assert names(tab) == []
    tab.locator("input").fill("")
    assert len(names(tab)) == 200


def test_picking_a_column_opens_that_layer_despite_a_filter(show, deep):
    tab = show(html.page([deep]))
    tab.locator("input").fill("down")
    tab.locator(".heat-map g").nth(150).locator("rect").first.click()
    opened = tab.locator(f"{ROWS}:has(details[open])")
    assert opened.locator("summary").text_content() == "75.up"
    assert 0 < opened.bounding_box()["y"] < 800
    assert "return x + self.down(torch.tanh(self.up(x)))" in opened.inner_text()
    (matmul,) = deep.layers[150].matmuls
    shown = [float(cell) for cell in opened.locator(".matmul td").all_inner_texts() if cell]
    rows = matmul.local_error, matmul.probable_bound, matmul.worst_case_bound
    assert shown == pytest.approx([error for row in rows for error in row.values()], rel=0.05)


def test_the_verdict_and_code_that_runs_come_first(show, unsafe):
    tab = show(html.page([unsafe]), permissions=["clipboard-read", "clipboard-write"])
    assert tab.locator(".answers h2").all_inner_texts() == [
        "Is what I run broken?",
        "What should I use?",
        "What do I type?",
        "Why?",
    ]
    assert tab.locator(".answer").last.inner_text().startswith("Use pure fp16 with 1 layer in FP32.")
    assert tab.locator("pre").bounding_box()["y"] < 300
    tab.get_by_role("button", name="Copy").click()
    tab.get_by_role("button", name="Copied").wait_for()
    scope = {"model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))}
    exec(tab.evaluate("navigator.clipboard.readText()"), scope)
    assert [layer.weight.element_size() for layer in scope["model"]] == [2, 4]


def test_a_saved_plan_is_pasted_by_name(unsafe):
    assert "fplint.apply(model, &#34;plan.json&#34;)" in html.page([unsafe], "plan.json")


def test_an_overflow_shows_in_every_view(show, unsafe):
    tab = show(html.page([unsafe]))
    assert "overflows fp16" in tab.locator(".hazard").inner_text()
    assert tab.locator(".heat-map .overflow title").all_text_contents() == ["1 in fp16: inf"]
    limit = middle(boxes(tab, ".ranges line.limit")[0])
    assert [bar["top"] < limit for bar in boxes(tab, ".ranges rect")] == [False, True, False]
    sort_by(tab, "fp16")
    assert names(tab)[0] == "1"


def test_points_lie_on_their_side_of_the_budget(show, deep):
    tab = show(html.page([deep]))
    (budget,) = boxes(tab, ".tradeoff path.limit")
    within, over = boxes(tab, ".tradeoff .good"), boxes(tab, ".tradeoff .warn")
    assert len(over) == sum(each.error > deep.budget for each in deep.recipes.values()) > 0
    assert max(map(middle, over)) < middle(budget) + 0.5 < min(map(middle, within)) + 1
    assert set(tab.locator(".pair .legend span").all_inner_texts()) == {"within budget", "over budget", "advised"}


def test_labels_lie_on_their_points_side_of_the_budget(show, single):
    recipes = {name: Outcome("over budget", 1.02e-2, 2.0 + place / 20) for place, name in enumerate(single.recipes)}
    tab = show(html.page([replace(single, recipes=recipes | {"highest": Outcome("within budget", 1e-7, 1.0)})]))
    (budget,) = boxes(tab, ".tradeoff path.limit")
    below = [middle(box) > middle(budget) for box in boxes(tab, ".tradeoff text:not([class])")]
    assert (len(below), sum(below)) == (7, 1)


def test_what_is_neither_run_nor_advised_is_folded(show, single):
    assert not re.search("bf16|fp16|TF32", show(html.page([single]), unfold=False).locator("body").inner_text())
    assert "TF32 (high)" in show(html.page([single], verbose=True), unfold=False).locator("body").inner_text()


@pytest.mark.parametrize("seed", range(4))
def test_labels_of_crowded_points_do_not_overlap(show, unsafe, single, seed):
    draw = random.Random(seed).uniform
    error, speed = 10 ** draw(-2.5, -1.5), draw(1, 9)

    def nearby():
        return Outcome("over budget", error * draw(1, 1.5), speed * draw(1, 1.1))

    recipes = {name: nearby() for name in single.recipes} | {"highest": Outcome("within budget", 1e-7, 1.0)}
    tab = show(html.page([replace(unsafe, recipes=recipes, outcome=nearby())]))
    assert [pair for pair in combinations(boxes(tab, ".tradeoff text"), 2) if overlap(*pair)] == []


def test_a_point_does_not_hide_one_with_another_verdict(show, single):
    plan = replace(single.plan, recipe="highest")
    recipes = {"highest": Outcome("within budget", 1e-3, 1.0), "bf16": Outcome("loses updates", 1e-3, 1.0)}
    tab = show(html.page([replace(single, recipes=recipes, plan=plan)]))
    (good,), (warning,) = boxes(tab, ".tradeoff .good"), boxes(tab, ".tradeoff .warn")
    assert good["right"] < warning["left"]
    assert "to be seen: pure bf16" in tab.locator(".pair").inner_text()


def test_figures_say_how_they_were_found(show, single):
    def headings(profile):
        return " ".join(show(html.page([profile])).locator(".recipes thead").text_content().split())

    assert "Error emulated Speed estimated Memory estimated" in headings(single)
    assert "Error measured Speed measured Memory estimated" in headings(replace(single, execution="native"))


def test_failures_and_extreme_figures(show, single):
    failed = Outcome("fails", math.inf, failure="RuntimeError: no kernel")
    extremes = [(0.0, 0.0), (1e-300, 1e300), (math.inf, math.inf), (math.nan, math.nan)]
    profile = replace(
        single,
        recipes={"highest": Outcome("within budget", 0.0, 1.0), "high": Outcome("unsafe", math.nan), "fp16": failed},
        outcome=failed,
        plan=replace(single.plan, recipe="fp16", meets_budget=False),
        checked=True,
        layers=tuple(
            replace(single.layers[0], name=str(rms), rms=rms, peak=peak, flops=0, sensitivity={"fp32": peak})
            for rms, peak in extremes
        ),
    )
    tab = show(html.page([profile]))
    assert "no longer holds" in tab.locator("header").inner_text()
    assert "no kernel" in tab.locator("header").inner_text()
    assert "Not drawn: TF32, pure fp16." in tab.locator(".pair").inner_text()
    assert tab.locator("pre").count() == 0


def test_a_budget_that_nothing_meets(show, profiled):
    tab = show(html.page([profiled(lambda: nn.Linear(8, 8), (4, 8), budget=1e-12)]))
    assert "needs FP64" in tab.locator("header").inner_text()
    assert tab.locator("pre").inner_text().startswith("model = model.double()")
    assert names(tab) == ["(root)"]


def test_several_models_share_a_page_and_keep_their_own_tables(show, unsafe, single):
    tab = show(html.page([unsafe, single]))
    assert tab.locator("nav a").all_inner_texts() == ["Sequential", "Linear"]
    tab.locator("input").first.fill("nothing")
    assert names(tab) == ["(root)"]


@pytest.mark.parametrize("render", [lambda profile: html.page([profile]), html.embedded], ids=["page", "embedded"])
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("<script>alert(1)</script>", None),
        ("</title></script><!--<script>", None),
        ("\"'><img src=x onerror=alert(1)>", None),
        ("{{ 1 + 1 }} [red] ::error:: &amp;", None),
        ("two\nlines\u202e\udc80", r"two\nlines\u202e\udc80"),
    ],
    ids=["script", "end tags", "quotes", "markup", "unprintable"],
)
def test_names_stay_text(show, unsafe, render, name, shown):
    first = unsafe.layers[0]
    layer = replace(first, name=name, file=name, line=1, matmuls=(replace(first.matmuls[0], file=name, line=1),))

    def with_name(text):
        return replace(
            unsafe,
            model=text,
            judged=text,
            warnings=(text,),
            notes=(text,),
            plan=replace(unsafe.plan, overrides={text: "fp32"}),
            hazards=(Hazard("FP901", text, text, text, 1, ("fp16",), 1.0),),
            layers=(replace(layer, name=text),),
        )

    tab, harmless = show(render(with_name(name))), show(render(with_name("harmless")))
    assert names(tab) == [shown or name]
    assert tab.locator("*").count() == harmless.locator("*").count()


@pytest.mark.parametrize("width", [320, 768])
def test_nothing_is_wider_than_a_small_screen(show, deep, width):
    long = "long" * 100
    layers = tuple(replace(layer, name=f"{long}.{layer.name}", file=long) for layer in deep.layers[:20])
    hazard = Hazard("FP904", long, long, long, 1, ("bf16",), 1.0)
    tab = show(html.page([replace(deep, model=long, layers=layers, hazards=(hazard,))]), width=width)
    assert tab.evaluate("document.documentElement.scrollWidth") == width


# Each text's colour and the nearest background behind it, as sRGB.
COLOURS = """() => {
  const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const rgba = (colour) => {
    canvas.clearRect(0, 0, 1, 1); canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1);
    return [...canvas.getImageData(0, 0, 1, 1).data];
  };
  const behind = (node) => {
    const colour = rgba(getComputedStyle(node).backgroundColor);
    return colour[3] ? colour : behind(node.parentElement);
  };
  return [...document.querySelectorAll("article :is(h1, h2, summary, p, li, small, span, code, th, td, button)")]
    .map((node) => [rgba(getComputedStyle(node).color), behind(node)]);
}"""


def luminance(colour):
    """As WCAG 2 defines it."""
    linear = [part / 3294.6 if part <= 10 else ((part / 255 + 0.055) / 1.055) ** 2.4 for part in colour[:3]]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast_on_every_shade(show, unsafe, scheme):
    errors = [math.inf, *(unsafe.budget * 10 ** (-step / 33) for step in range(-1, 100))]
    layers = tuple(replace(unsafe.layers[0], name=str(error), sensitivity={"fp16": error}) for error in errors)
    tab = show(html.page([replace(unsafe, layers=layers, warnings=("Careful.",))]), color_scheme=scheme)
    pairs = [[luminance(colour) + 0.05 for colour in pair] for pair in tab.evaluate(COLOURS)]
    assert (pairs[0][0] > pairs[0][1]) == (scheme == "dark")
    assert min(max(pair) / min(pair) for pair in pairs) >= 4.5


def test_it_reads_without_scripts(show, unsafe):
    tab = show(html.page([unsafe]), java_script_enabled=False)
    assert sorted(names(tab)) == ["0", "1", "3"]
    tab.locator(f"{ROWS} summary").first.click()
    assert tab.locator(".matmul:visible").count() == 1


def test_two_reports_in_a_notebook_keep_to_themselves(show, unsafe, single):
    notebook = "<style>body { color: #eee } h1 { display: none }</style><p class='note'>Mine</p>"
    look = "node => [...getComputedStyle(node)].map(name => getComputedStyle(node).getPropertyValue(name))"
    before = show(notebook)
    tab = show(notebook + html.embedded(unsafe) + html.embedded(single))
    assert tab.locator("body > p").evaluate(look) == before.locator("body > p").evaluate(look)
    assert tab.evaluate("Object.keys(window)") == before.evaluate("Object.keys(window)")
    assert tab.locator("h1:visible").count() == 2
    assert tab.locator(".fplint-report").first.evaluate("host => getComputedStyle(host).colorScheme") == "dark"
    sort_by(tab.locator(".fplint-report").first, "#")
    assert names(tab) == ["0", "1", "3", "(root)"]
    tab.locator("input").last.fill("nothing")
    assert names(tab) == ["0", "1", "3"]


def test_an_untrusted_notebook_shows_the_text(show, unsafe):
    without_scripts = re.sub(r"<script.*?</script>", "", html.embedded(unsafe), flags=re.DOTALL)
    tab = show(without_scripts)
    assert tab.locator("body *").count() == 2
    assert tab.locator("pre").inner_text().startswith("Sequential on A100: inference")
    assert "fplint.apply(model" in tab.locator("pre").inner_text()


def test_the_command_writes_a_page_for_a_file_with_a_hostile_name(show, tmp_path):
    target = tmp_path / "<script>\nü.py"
    target.write_text("import torch\nweight = torch.ones(8, 8)\ndef project(x):\n    return x @ weight  # <b>\n")
    result = CliRunner().invoke(command, [f"{target}:project", "--input", "4x8", "--output-format", "html"])
    assert result.exit_code == 0, result.output
    tab = show(result.stdout_bytes.decode())
    assert tab.locator(".matmul .source").text_content() == r"<script>\nü.py:4 return x @ weight  # <b>"
