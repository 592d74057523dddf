import os
import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn

import fplint

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML from a file. Any other request, console message, error or dialog fails the test."""
    tabs, complaints = [], []
    file = tmp_path / "report.html"

    def show(html, width=1200, *, unfold=True, **options):
        file.write_text(html, encoding="utf-8")
        tabs.append(tab := browser.new_page(viewport={"width": width, "height": 800}, **options))
        tab.on("request", lambda request: request.url == file.as_uri() or complaints.append(request.url))
        for event in ("console", "pageerror"):
            tab.on(event, lambda what: complaints.append(str(what)))
        tab.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        tab.goto(file.as_uri())
        for title in tab.locator(".more > summary").all() if unfold else ():
            title.evaluate("title => title.parentElement.open = true")
        return tab

    yield show
    for tab in tabs:
        tab.close()
    assert complaints == []


def profile_of(build, shape, gpu="a100", **options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return fplint.profile(build(), torch.randn(shape), gpu=gpu, **options)._profile


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(x)))


def overflowing():
    """Only the middle layer's result passes 65,504."""
    layers = [nn.Linear(1024, 1024), nn.Linear(1024, 64), nn.LayerNorm(64), nn.Linear(64, 64)]
    layers[1].weight.data *= 1e6
    return nn.Sequential(*layers)


@pytest.fixture(scope="session")
def deep():
    return profile_of(lambda: nn.Sequential(*(Block() for _ in range(100))), (4, 16), budget=1e-3)


@pytest.fixture(scope="session")
def unsafe():
    return profile_of(overflowing, (4, 1024), formats="fp16")


@pytest.fixture(scope="session")
def single():
    return profile_of(lambda: nn.Linear(8, 8), (4, 8))


@pytest.fixture(scope="session")
def profiled():
    return profile_of


@pytest.fixture(scope="session")
def trained(profiled):
    return profiled(
        lambda: nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)),
        (8, 16),
        train=True,
        steps=6,
        loss=lambda output, _: output.float().square().mean(),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-5),
    )
