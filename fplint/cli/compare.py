"""Run `fplint compare`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from fplint.cli.options import FILE, files_named, target_options
from fplint.cli.output import emit, note
from fplint.domain.comparisons import Comparison
from fplint.domain.errors import FplintError
from fplint.domain.files import check_output, write_atomically
from fplint.domain.formats import Format, format_named
from fplint.report.comparison.findings import as_findings
from fplint.targets.request import Request, file_of
from fplint.targets.sandbox.supervisor import run_sandboxed
from fplint.workspace.measurements import Recorder

_TENSOR_FILES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".npy", ".npz", ".safetensors")


@click.command("compare", short_help="Say whether two models or results differ by a bug or by rounding.")
@click.argument("a")
@click.argument("b")
@target_options
@click.option("--train", is_flag=True, help="Compare the gradients too.")
@click.option("--reference", type=FILE, help="For files: a more accurate result, to say which side is closer.")
@click.option(
    "--terms", type=click.IntRange(1, 2**40), metavar="K",
    help="For files: the length of the longest sum behind a value.  [default: 4096]",
)  # fmt: skip
@click.option(
    "--formats", metavar="F,..",
    help="Formats below FP32 that may have been used, such as bf16,e4m3; fp32 for none.  "
    "[default: tf32,fp16,bf16 for files; for targets, those that they are seen to use]",
)  # fmt: skip
@click.option("--output-format", type=click.Choice(["text", "json", "html"]), default="text", show_default=True)
@click.option("-o", "--output", type=FILE, help="Write the report here and not to standard output.")
def command(
    a: str,
    b: str,
    reference: Path | None,
    terms: int | None,
    formats: str | None,
    output_format: str,
    output: Path | None,
    writable: tuple[Path, ...],
    allow_processes: bool,
    **given: Any,
) -> None:
    """Say whether A and B are identical, differ by rounding, or really differ, and where they part.

    They are two targets, as for `fplint profile`, which run on a copy-on-write view of your files. The options for
    inputs and weights apply to both. Or they are two .pt, .npy, .npz or .safetensors files with a tensor, or with
    dicts and lists of tensors. The exit status is 1 if they really differ.
    """
    allowed = None if formats is None else [format_named(name) for name in formats.split(",")]
    if output:
        read = [path for target in (a, b) for path in files_named(given | {"target": target, "check": reference})]
        check_output("-o", output, read)
    if _are_files(a, b):
        if any((*given.values(), writable, allow_processes)):
            raise FplintError(
                "A and B are tensor files, so nothing runs: leave out the inputs and the options for targets"
            )
        comparison = _of_files(Path(a), Path(b), reference, terms, allowed)
    elif reference or terms:
        raise FplintError("--reference and --terms are for tensor files. Targets are run in FP64")
    else:
        job, code = partial(_of_targets, Request(a, **given), b, allowed), [Path(file_of(a)), Path(file_of(b))]
        recorder = Recorder("compare", a, b)
        comparison, notes = run_sandboxed(job, writable=writable, allow_processes=allow_processes, code=code)
        comparison = replace(comparison, assumptions=(*comparison.assumptions, *notes))
        recorder.keep(as_findings(comparison))
    _write(comparison, output_format, output)
    if comparison.verdict == "different":
        sys.exit(1)


def _are_files(a: str, b: str) -> bool:
    if _is_target(a) != _is_target(b):
        file, target = (b, a) if _is_target(a) else (a, b)
        if not os.path.exists(file):  # noqa: PTH110
            raise FplintError(f"{file} does not exist")
        raise FplintError(f"{target} is a target and {file} is not: give two targets, or two tensor files")
    return not _is_target(a)


def _is_target(name: str) -> bool:
    """Whether it names code or a model. Anything else counts as a tensor file, whose reader explains it."""
    if name.endswith(".py") or ".py:" in name or name.startswith("hf:"):
        return True
    # Not pathlib, which raises for a call that is longer than a file name may be.
    if os.path.exists(name):  # noqa: PTH110
        return os.path.isdir(name)  # noqa: PTH112
    return ":" in name and not name.lower().endswith(_TENSOR_FILES)


def _of_files(
    a: Path, b: Path, reference: Path | None, terms: int | None, formats: Sequence[Format] | None
) -> Comparison:
    from fplint.compare.results import compare
    from fplint.ops.files import load_tensors

    return compare(load_tensors(a), load_tensors(b), reference and load_tensors(reference), terms, formats)


def _of_targets(request: Request, other: str, formats: Sequence[Format] | None) -> Comparison:
    from fplint.compare.implementations.pipeline import compare_sides
    from fplint.targets.pairs import load_pair

    with load_pair(request, other) as loaded:
        comparison = compare_sides(loaded.pairs[: request.max_batches], request.train, formats)
    return replace(comparison, assumptions=(*loaded.notes, *comparison.assumptions))


def _write(comparison: Comparison, output_format: str, output: Path | None) -> None:
    from fplint.report import strict_json
    from fplint.report.comparison import data, text, words

    if output_format == "html":
        from fplint.report.comparison.html import page

        report = page(comparison)
    elif output_format == "json":
        report = strict_json.dumps(data.comparison_json(comparison)) + "\n"
    else:
        report = text.comparison_text(comparison) + "\n"
    if output:
        write_atomically(output, report.encode(errors="backslashreplace"))
        note(f"{words.verdict(comparison)}: {words.summary(comparison)}")
    else:
        emit(report.encode(errors="backslashreplace") if output_format == "html" else report)  # a page is UTF-8
