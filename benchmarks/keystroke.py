"""What a keystroke costs the language server, against linting the same file once.

    python benchmarks/keystroke.py [--keystrokes N]

The file is the modeling file of the installed Transformers that is nearest to 1,000 lines, with one bug added. A
keystroke is timed by the clock, from sending the change to receiving its diagnostics. Figures are medians.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import distribution
from pathlib import Path

from lsprotocol import types
from pytest_lsp import ClientServerConfig, client_capabilities

from fplint.workspace.checking import Job
from fplint.workspace.rules import default_codes
from fplint.workspace.run import Run
from fplint.workspace.settings import SettingsFinder
from fplint.workspace.workers import Workers


def timed(function, *args, **kwargs) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


async def measure(path: Path, keystrokes: int, run: Run) -> dict[str, float]:
    client = await ClientServerConfig([sys.executable, "-m", "fplint", "server"]).start()
    await client.initialize_session(types.InitializeParams(client_capabilities("visual-studio-code")))
    uri, text = path.as_uri(), path.read_text()
    client.text_document_did_open(types.DidOpenTextDocumentParams(types.TextDocumentItem(uri, "python", 0, text)))
    if not (await client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)).diagnostics:
        sys.exit("the server missed the planted finding")

    def type_a_key(version: int) -> None:
        change = types.TextDocumentContentChangeWholeDocument(text + "0" * version)
        document = types.VersionedTextDocumentIdentifier(version, uri)
        client.text_document_did_change(types.DidChangeTextDocumentParams(document, [change]))

    async def until_diagnosed(versions: range) -> float:
        start = time.perf_counter()
        for version in versions:
            type_a_key(version)
        while (await client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)).version != versions[-1]:
            pass
        return time.perf_counter() - start

    command = [sys.executable, "-m", "fplint", "check", "--no-cache", str(path)]
    rounds = [
        {
            "keystroke": await until_diagnosed(range(version, version + 1)),
            "burst": await until_diagnosed(range(version + 1, version + 21)),
            "lint": timed(run.check_text, Job(path, path.name, (text + "0" * version).encode(), default_codes()), ()),
            "command": timed(subprocess.run, command, capture_output=True),
        }
        for version in range(1, 21 * keystrokes, 21)
    ]
    await client.shutdown_session()
    await client.stop()
    return {name: statistics.median(times[name] for times in rounds) for name in rounds[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keystrokes", type=int, default=20)
    options = parser.parse_args()
    files = Path(str(distribution("transformers").locate_file("transformers"))).glob("models/*/modeling_*.py")
    lines = {path: path.read_bytes().count(b"\n") for path in sorted(files)}
    path = min(lines, key=lambda path: abs(lines[path] - 1000))
    with tempfile.TemporaryDirectory() as scratch:  # the server is silent on installed packages
        edited = Path(scratch, path.name)
        edited.write_bytes(path.read_bytes() + b"\nvalue = torch.log(1 + torch.rand(3)) + 1")
        with Workers(1, fork=False) as workers:
            times = asyncio.run(measure(edited, options.keystrokes, Run(SettingsFinder(), workers, sys.exit)))
    print(f"{path.name}, {lines[path]:,} lines: a keystroke takes {times['keystroke'] * 1e3:.0f} ms")
    print(f"keystroke / `fplint check` on the file            {times['keystroke'] / times['command']:.2f}x")
    print(f"keystroke / one lint inside a running process     {times['keystroke'] / times['lint']:.2f}x")
    print(f"each of 20 keystrokes at once / that same lint    {times['burst'] / 20 / times['lint']:.2f}x")


if __name__ == "__main__":
    main()
