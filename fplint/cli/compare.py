"""Run `fplint compare`."""

from pathlib import Path

import click

from fplint.domain.formats import format_named

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("compare", short_help="Say whether two results differ by a bug or by rounding.")
@click.argument("a", type=_FILE)
@click.argument("b", type=_FILE)
@click.option("--reference", type=_FILE, help="A more accurate result, to say which side is closer.")
@click.option(
    "--terms",
    type=click.IntRange(1, 2**40),
    metavar="K",
    help="Length of the longest sum behind a value.  [default: 4096]",
)
@click.option(
    "--formats",
    metavar="F,..",
    help="Formats below FP32 that may have been used, such as bf16,e4m3; fp32 for none.  [default: tf32,fp16,bf16]",
)
@click.option("--output-format", type=click.Choice(["text", "json"]), default="text", show_default=True)
def command(
    a: Path, b: Path, reference: Path | None, terms: int | None, formats: str | None, output_format: str
) -> None:
    """Say whether the results in two files are identical, differ by rounding, or really differ.

    A and B are .pt, .npy, .npz or .safetensors files with a tensor, or with dicts and lists of tensors.
    The exit status is 1 if they really differ.
    """
    from fplint.compare.results import compare
    from fplint.ops.files import load_tensors
    from fplint.report.comparison import comparison_json, comparison_text
    from fplint.report.strict_json import dumps

    allowed = None if formats is None else [format_named(name) for name in formats.split(",")]
    comparison = compare(load_tensors(a), load_tensors(b), reference and load_tensors(reference), terms, allowed)
    click.echo(dumps(comparison_json(comparison)) if output_format == "json" else comparison_text(comparison))
    if comparison.verdict == "different":
        raise SystemExit(1)
