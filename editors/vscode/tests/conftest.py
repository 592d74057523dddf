"""Runs VS Code (code-server) with the packaged extension, and drives it in Chromium. See `make test-vscode`."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

VSIX = Path(__file__).parents[1] / "fplint.vsix"
SCREENSHOTS = Path(__file__).parents[3] / "build" / "screenshots"
SETTINGS = {
    "workbench.startupEditor": "none",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "chat.disableAIFeatures": True,
    "telemetry.telemetryLevel": "off",
    "extensions.autoCheckUpdates": False,
    "files.autoSave": "off",
    "editor.quickSuggestions": {"other": False},
    "editor.minimap.enabled": False,
    "security.workspace.trust.startupPrompt": "never",
}
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-gpu", "--disable-sync"]

expect.set_options(timeout=60_000)


class VSCode:
    def __init__(self, folder, browser, stack):
        self.folder, self.project = folder, folder / "my project"
        self.project.mkdir()
        self.page = browser.new_page(viewport={"width": 1680, "height": 900})
        stack.callback(self.page.close)
        self._stack = stack
        self._command = ["code-server", "--config", folder / "config.yaml", "--user-data-dir", folder / "user"]
        self._command += ["--extensions-dir", folder / "extensions"]
        self._env = os.environ | {"FPLINT_MEASUREMENTS_DIR": str(folder / "measurements"), "EXTENSIONS_GALLERY": "{}"}
        self._env |= {f"XDG_{kind}_HOME": str(folder / "home") for kind in ("CACHE", "CONFIG", "DATA")}
        self.configure("User", SETTINGS)
        self.select(sys.executable)
        self.install(VSIX)

    def select(self, python):
        self.configure("Machine", {"fplint.interpreter": str(python)})

    def configure(self, scope, settings):
        file = self.folder / "user" / scope / "settings.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))

    def install(self, vsix):
        subprocess.run([*self._command, "--install-extension", vsix], env=self._env, check=True)

    def start(self, *, trusted=True):
        log = self.folder / "log"
        options = ["--auth", "none", "--bind-addr", "127.0.0.1:0", "--disable-telemetry", "--disable-update-check"]
        options += ["--disable-workspace-trust"] if trusted else []
        with log.open("w") as stream:
            server = subprocess.Popen([*self._command, *options], env=self._env, stdout=stream, start_new_session=True)
        self._stack.callback(server.wait)
        self._stack.callback(os.killpg, server.pid, signal.SIGKILL)
        deadline = time.monotonic() + 90
        while not (address := re.search(r"listening on (http://127\S+)", log.read_text())):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        # Nothing but this server is reached.
        self.page.route(lambda url: not url.startswith(address[1]), lambda route: route.abort())
        self.page.goto(f"{address[1]}?folder={quote(str(self.project))}")
        return self.page

    def open(self, name):
        self.page.get_by_role("treeitem", name=name, exact=True).dblclick(timeout=90_000)
        expect(self.line("")).to_be_visible()

    def run(self, command):
        self.page.keyboard.press("F1")
        self.page.locator(".quick-input-box input").fill(f">{command}")
        self.page.locator(".quick-input-list .monaco-list-row", has_text=command).first.click()

    def line(self, text):
        return self.page.locator(":is(.editor-instance, .notebookOverlay) .view-line", has_text=text).first

    def problem(self, text):
        """A row of the Problems panel, which has to be open."""
        return self.page.locator(".markers-panel .monaco-list-row", has_text=text)

    def quick_fix(self, title):
        self.page.keyboard.press("Control+.")
        expect(self.page.locator(".action-widget .monaco-list-row.focused")).to_contain_text(title)
        self.screenshot("quick-fix")
        self.page.keyboard.press("Enter")

    def screenshot(self, name):
        self.page.screenshot(path=SCREENSHOTS / f"{name}.png")


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def vscode(tmp_path, browser, request):
    with ExitStack() as stack:
        yield (editor := VSCode(tmp_path, browser, stack))
        editor.screenshot(request.node.name)
