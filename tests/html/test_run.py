from fplint.domain.watching import Failure, RunHazard, Sample, WatchedRun
from fplint.report.watch import rendered

HOSTILE = "</p><script>alert(1)</script>"
SAMPLES = (Sample(0, 1000.0, 65536.0, 0.0), Sample(50, 10.0, 256.0, 0.5), Sample(100, 1.0, 1.0, 1.0))


def test_headroom_loss_scale_and_lost_updates_are_plotted_over_the_steps(show):
    tab = show(rendered(WatchedRun(101, samples=SAMPLES), "html"), width=320)
    lines = tab.locator("polyline").evaluate_all("all => all.map(line => [...line.points].map(at => [at.x, at.y]))")
    assert [[x for x, _ in line[1:]] for line in lines] == [[0, 50, 100]] * 3
    assert [y for _, y in lines[2][1:]] == [100, 50, 0]
    assert lines[0][1][1] < lines[0][2][1] < lines[0][3][1]
    assert tab.evaluate("document.documentElement.scrollWidth") == 320


def test_names_stay_text(show):
    hazard = RunHazard("FP902", 3, HOSTILE, HOSTILE, 1, HOSTILE, 1.0)
    failure = Failure(9, "the loss is NaN", "data", HOSTILE, HOSTILE, 1, HOSTILE, notes=(HOSTILE,))
    tab = show(rendered(WatchedRun(10, hazards=(hazard,), failure=failure, notes=(HOSTILE,)), "html"))
    assert (tab.locator("script").count(), HOSTILE in tab.locator(".failure").text_content()) == (0, True)
