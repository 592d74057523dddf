import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import pytest_asyncio
from click.testing import CliRunner
from lsprotocol import types
from pytest_lsp import ClientServerConfig, client_capabilities

from fplint.cli import main

ROOT = Path(__file__).parents[2]


class Project:
    """A scratch repository, which is also the working directory."""

    # FP503, with a safe fix, at 2:5.
    BUG = "import torch\ny = torch.log(1 + torch.rand(3))\n"
    FIXED = "import torch\ny = torch.log1p(torch.rand(3))\n"
    CALL = "torch.log(1 + torch.rand(3))"
    # FP201 on row 4, caused on row 3.
    HALF = (
        "import torch\n"
        "model = torch.nn.Linear(4, 4)\n"
        "model = model.to(torch.bfloat16)\n"
        "optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)\n"
        "model(torch.ones(4, dtype=torch.bfloat16)).sum().backward()\n"
        "optimizer.step()\n"
    )
    # FP101, with an unsafe fix, unless the module `policy` chooses a precision.
    TRAIN = (
        "import torch\n"
        "import policy\n"
        "if __name__ == '__main__':\n"
        "    model = torch.nn.Linear(4, 4).cuda()\n"
        "    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "    for _ in range(100):\n"
        "        model(torch.ones(4).cuda()).sum().backward()\n"
        "        optimizer.step()\n"
    )
    POLICY = "import torch\ntorch.set_float32_matmul_precision('high')\n"

    def __init__(self, root):
        self.root = root

    def write(self, name, content=BUG):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def settings(self, table, folder="."):
        return self.write(f"{folder}/pyproject.toml", f"[tool.fplint]\n{table}\n")

    def notebook(self, name, *cells, language="python"):
        """A cell that starts with "md:" is Markdown. Laid out as Jupyter saves it."""
        stored = [
            {"cell_type": "markdown", "metadata": {}, "source": [cell]}
            if cell.startswith("md:")
            else {"cell_type": "code", "metadata": {}, "outputs": [], "source": cell.splitlines(keepends=True)}
            for cell in cells
        ]
        whole = {"cells": stored, "metadata": {"kernelspec": {"language": language}}, "nbformat": 4}
        return self.write(name, json.dumps(whole, indent=1, ensure_ascii=False) + "\n")

    def check(self, *args, input=None):
        return CliRunner().invoke(main, ["check", *args], input=input, catch_exceptions=False)

    def json(self, *args, **kwargs):
        return json.loads(self.check("--output-format", "json", *args, **kwargs).stdout)

    def found(self, *args, **kwargs):
        """Each finding as "path:row CODE"."""
        return [
            f"{os.path.relpath(item['filename'])}:{item['location']['row']} {item['code']}"
            for item in self.json(*args, **kwargs)
        ]

    def start(self, *args, **kwargs):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-m", "fplint", "check", *args], **streams | kwargs)


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "project"
    (root / ".git").mkdir(parents=True)
    monkeypatch.chdir(root)
    monkeypatch.delenv("FPLINT_CACHE_DIR", raising=False)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return Project(root)


@pytest.fixture
def measurements(tmp_path, monkeypatch):
    """The folder in which this test's runs keep their measurements."""
    monkeypatch.setenv("FPLINT_MEASUREMENTS_DIR", str(tmp_path / "measurements"))
    return tmp_path / "measurements"


class Editor:
    """One open document, whose text is never saved."""

    def __init__(self, client, uri):
        self.client = client
        self.document = types.TextDocumentIdentifier(uri)
        self.text, self.version = None, 0

    def beside(self, path):
        return Editor(self.client, path.as_uri())

    def send(self, text):
        uri, self.version = self.document.uri, self.version + 1
        if self.text is None:
            item = types.TextDocumentItem(uri, "python", self.version, text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        else:
            versioned = types.VersionedTextDocumentIdentifier(self.version, uri)
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(versioned, [change]))
        self.text = text

    async def published(self):
        await asyncio.wait_for(self.client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS), 60)
        return list(self.client.diagnostics[self.document.uri])

    async def type(self, text):
        self.send(text)
        return await self.published()

    async def actions(self, line, only=None):
        cursor = types.Range(types.Position(line, 0), types.Position(line, 0))
        params = types.CodeActionParams(self.document, cursor, types.CodeActionContext([], only))
        return list(await self.client.text_document_code_action_async(params))

    async def hints(self):
        everywhere = types.Range(types.Position(0, 0), types.Position(10_000, 0))
        return list(await self.client.text_document_inlay_hint_async(types.InlayHintParams(self.document, everywhere)))

    def edited(self, action):
        """Apply the action as a client that counts in UTF-16 does."""
        lines = [line.decode().encode("utf-16-le") for line in self.text.encode().splitlines(keepends=True)]
        data = b"".join(lines)
        for edit in sorted(action.edit.changes[self.document.uri], key=lambda edit: edit.range.start, reverse=True):
            start, end = (
                sum(map(len, lines[: at.line])) + 2 * at.character for at in (edit.range.start, edit.range.end)
            )
            data = data[:start] + edit.new_text.encode("utf-16-le") + data[end:]
        return data.decode("utf-16-le")


@pytest_asyncio.fixture
async def editor(project, measurements):
    # If the server or its worker imported any of these from the project, they would fail.
    for module in ("torch", "signal", "pickle", "random"):
        project.write(f"{module}.py", "raise SystemExit('the project was imported')")
    client = await ClientServerConfig([sys.executable, "-P", "-m", "fplint", "server"]).start()
    client.hints_refreshed = asyncio.Event()
    client.feature(types.WORKSPACE_INLAY_HINT_REFRESH)(lambda _: client.hints_refreshed.set())
    capabilities = client_capabilities("visual-studio-code")
    capabilities.workspace.inlay_hint = types.InlayHintWorkspaceClientCapabilities(refresh_support=True)
    await client.initialize_session(types.InitializeParams(capabilities, root_uri=project.root.as_uri()))
    yield Editor(client, (project.root / "my model.py").as_uri())
    await client.shutdown_session()
    await client.stop()


@pytest.fixture
def program():
    """The path of a program that a test drives. Without it the test skips, but not in CI."""

    def find(name):
        path = shutil.which(name)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
        return path

    return find


@pytest.fixture
def documented():
    """The code blocks of one language in a page of the docs."""

    def blocks(language, page="integrations.md"):
        return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)

    return blocks
