import math
from dataclasses import replace

import pytest

from fplint.domain.training import Curve, LossScaling
from fplint.report.profile import html


def changed(profile, **fields):
    return html.page([replace(profile, training=replace(profile.training, **fields))])


def test_each_layers_bar_is_as_tall_as_its_lost_share(show, trained):
    tab = show(html.page([trained]), width=320)
    assert tab.evaluate("document.documentElement.scrollWidth") == 320
    chart = tab.locator(".lost").first
    heights = [bar.bounding_box()["height"] / chart.bounding_box()["height"] for bar in chart.locator(".over").all()]
    assert heights == pytest.approx([layer.lost["bf16"] for layer in trained.training.layers], abs=0.01)


def test_the_table_of_lost_updates_sorts_and_filters_by_itself(show, trained):
    tab = show(html.page([trained]))
    table = tab.locator("details.sortable")
    table.locator("summary").click()
    table.locator(".sort", has_text="Weights").click()
    assert table.locator("tbody td:last-child").all_inner_texts() == ["544", "132"]
    table.locator("input").fill("2")
    assert table.locator("tbody:visible th").all_inner_texts() == ["2"]
    assert tab.locator(".layers output").inner_text() == "2 of 2"


def test_roles_have_a_heat_map_each_and_the_first_layer_has_no_input_gradient(show, trained):
    maps = show(html.page([trained])).locator(".heat-map").all()
    assert [each.locator("g:has(rect)").count() for each in maps] == [2, 2, 1, 2]


def test_the_scales_that_work_leave_out_no_scale(show, trained):
    scaling = LossScaling("underflows", lost=0.4, lost_when_scaled=0.0, lowest=2.0**8, highest=2.0**24)
    tab = show(changed(trained, loss_scaling=scaling))
    band = tab.locator(".scales rect.fits").bounding_box()
    unscaled, first = (marker.bounding_box()["x"] for marker in tab.locator(".scales .marker").all())
    assert unscaled < band["x"]
    assert first == pytest.approx(band["x"] + band["width"] / 2, abs=2)  # GradScaler's 2**16 is halfway


def test_no_scale_that_works_means_no_chart(show, trained):
    tab = show(changed(trained, loss_scaling=LossScaling("forward fails")))
    assert tab.locator(".scales").count() == 0
    assert "No loss scale helps" in tab.locator("article").inner_text()


def test_a_curve_ends_where_its_run_did(show, trained):
    curves = {
        "fp64": Curve((4.0, 3.0, 2.0, 1.0, 1.0)),
        "fp16": Curve((4.0, 3.5, 3.0, math.nan), failure="its loss is NaN"),
        "bf16": Curve((), failure="no kernel"),
    }
    tab = show(changed(trained, curves=curves))
    widths = (
        tab.locator(".more .lines").first.locator("polyline").evaluate_all("all => all.map(x => x.getBBox().width)")
    )
    assert widths == [100, 50, 0]
    assert "pure bf16 stopped: no kernel" in tab.locator("article").inner_text()
