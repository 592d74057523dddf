"""Run `fplint updates`."""

import click

from fplint.cli.output import emit
from fplint.domain.errors import FplintError
from fplint.domain.formats import format_named
from fplint.domain.updates import ErrorCorrection, Experiment, Rounding

_ROUNDING = click.Choice(["nearest", "stochastic"])


@click.command("updates", context_settings={"show_default": True})
@click.option("--format", "format_name", default="bf16", metavar="bf16|fp16", help="What the weight is stored in.")
@click.option("--weight", default=1.25, metavar="W", help="The weight at the start.")
@click.option("--step", default=1e-4, metavar="D", help="What each step should add; for Adam, about the learning rate.")
@click.option("--steps", default=2000, type=click.IntRange(1, 100_000), metavar="N", help="How many steps to take.")
@click.option(
    "--noise", default=3.0, type=click.FloatRange(0), metavar="R", help="Standard deviation of a noisy step, over D."
)
@click.option(
    "--ecc-range", default=ErrorCorrection.range, metavar="0.5|1", help="The correction's range, in spacings."
)
@click.option("--ecc-outer", default=ErrorCorrection.outer, type=_ROUNDING, help="How ecc rounds the weight.")
@click.option("--ecc-inner", default=ErrorCorrection.inner, type=_ROUNDING, help="How ecc rounds the correction.")
@click.option("--output-format", type=click.Choice(["text", "json"]), default="text")
def command(
    format_name: str,
    weight: float,
    step: float,
    steps: int,
    noise: float,
    ecc_range: float,
    ecc_outer: Rounding,
    ecc_inner: Rounding,
    output_format: str,
) -> None:
    """Show whether small updates reach a 16-bit weight.

    Compares five ways to store it: rounding to nearest, FP32 master weights, Kahan summation, stochastic rounding,
    and an 8-bit error correction (ecc).
    """
    fmt = format_named(format_name)
    if fmt.bytes != 2:
        raise FplintError(f"the schemes store 16-bit weights: choose --format bf16 or fp16, not {fmt.name}")
    if ecc_range not in (0.5, 1):
        raise FplintError(f"--ecc-range is 0.5 or 1, not {ecc_range:g}")
    experiment = Experiment(fmt, weight, step, steps, noise, ErrorCorrection(ecc_range, ecc_outer, ecc_inner))

    from fplint.numerics.updates import simulate
    from fplint.report.strict_json import dumps
    from fplint.report.updates import updates_json, updates_text

    simulation = simulate(experiment)
    report = dumps(updates_json(simulation)) if output_format == "json" else updates_text(simulation)
    emit(f"{report}\n")
