"""Run `fplint profile`."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fplint.cli.options import FILE, files_named, target_options
from fplint.cli.output import emit, note
from fplint.cli.progress import progress_bar
from fplint.domain.errors import FplintError
from fplint.domain.files import check_output, is_stream, write_atomically
from fplint.domain.gpus import GPUS
from fplint.domain.hazards import HAZARDS
from fplint.domain.plans import Plan
from fplint.domain.results import Profile
from fplint.domain.schemes import SCHEMES
from fplint.targets.request import Request, file_of
from fplint.targets.sandbox.supervisor import run_sandboxed
from fplint.workspace.measurements import Recorder

if TYPE_CHECKING:
    from fplint.profiler.subject import Subject

_SLOW_SECONDS = 120
_PROFILE_OPTIONS = (
    *("budget", "gpu", "formats", "method", "logits", "metric"),
    *("train", "lr", "steps", "max_batches", "explain"),
    *("evaluate", "max_drop", "optimize", "batch_size"),
)


@click.command("profile")
@click.argument("target")
@target_options
@click.option(
    "--budget",
    type=float,
    help="The relative error allowed against FP64.  [default: 1e-2; with --train, set by the noise]",
)
@click.option("--gpu", metavar="NAME", help=f"One of {', '.join(GPUS)}.  [default: the GPU present, else a100]")
@click.option(
    "--formats", metavar="LIST",
    help=f"Candidates below FP32, from {', '.join(list(SCHEMES)[1:])}.  [default: tf32,bf16,fp16]",
)  # fmt: skip
@click.option(
    "--evaluate", metavar="FILE:NAME",
    help="Plan by a score: a function of the model, higher is better. For an hf: model, also perplexity or agreement.",
)  # fmt: skip
@click.option("--max-drop", type=float, metavar="D", help="How far that score may fall below FP32's.  [default: 0.01]")
@click.option("--optimize", type=click.Choice(["speed", "memory"]), help="What to save.  [default: speed]")
@click.option(
    "--batch-size", type=int, metavar="N",
    help="Estimate costs for serving N samples at once.  [default: many; with low-bit formats, as in the inputs]",
)  # fmt: skip
@click.option(
    "--method", type=click.Choice(["adjoint", "exact"]), default="adjoint", show_default=True,
    help="How sensitivity is found: by probes, or by a replay for each layer and format.",
)  # fmt: skip
@click.option(
    "--explain", metavar="RECIPE",
    help="Name the lines behind this recipe's error, or today's.  [default: today, and the fastest recipe that misses]",
)  # fmt: skip
@click.option("--logits", is_flag=True, help="The outputs are logits, whatever they are called.")
@click.option("--metric", metavar="FILE:NAME", help="Your own metric: a function of (output, FP64 output).")
@click.option("--train", is_flag=True, help="Judge the gradient, loss scaling and the optimizer's updates.")
@click.option("--lr", type=float, help="With --train: the learning rate.  [default: the schedule's peak]")
@click.option("--steps", type=int, metavar="N", help="With --train: compare loss curves over N real steps.")
@click.option("--save-plan", type=FILE, help="Write the plan, for fplint.apply.")
@click.option("--check", type=FILE, metavar="PLAN", help="Exit with 1 unless this saved plan still holds.")
@click.option(
    "--output-format", type=click.Choice(["text", "concise", "json", "sarif", "html"]), default="text",
    help="concise and sarif list the hazards and the lines to blame.  [default: text]",
)  # fmt: skip
@click.option("-v", "--verbose", is_flag=True, help="Also show every setting that was tried, the layers and all notes.")
@click.option("-o", "--output", type=FILE, help="Write the report here and not to standard output.")
def command(
    output_format: str,
    output: Path | None,
    verbose: bool,
    save_plan: Path | None,
    writable: tuple[Path, ...],
    allow_processes: bool,
    **given: Any,
) -> None:
    """Find the precision that each layer of a model can afford, and what to type.

    TARGET is file.py, file.py:name, package.module:name or hf:owner/model. A script is run as far as its first few
    model calls, on a copy-on-write view of your files. Exits with 1 if nothing meets the budget.
    """
    # `fplint run` saves a failed step as a folder with this file.
    if os.path.isfile(saved := Path(given["target"], "step.py")):  # noqa: PTH113 (a call may be too long for a name)
        given |= {"target": str(saved), "train": True}  # the failure may lie in its loss or its gradient
    _check_outputs(output, save_plan, list(files_named(given)))
    job = partial(_profiles, one_model=save_plan is not None, **given)
    code, recorder = [Path(file_of(given["target"]))], Recorder("profile", given["target"])
    profiles, notes = run_sandboxed(job, writable=writable, allow_processes=allow_processes, code=code)
    profiles = [replace(profile, notes=(*profile.notes, *notes)) for profile in profiles]
    if not profiles:  # under torchrun, rank 0 reports
        return
    _keep_for_editors(recorder, profiles, given["target"])
    if save_plan and not profiles[0].plan.meets_budget:
        note(f"{save_plan} was not written, since the plan does not meet the budget")
        save_plan = None
    if save_plan:
        profiles[0].plan.save(save_plan)
    report = _rendered(profiles, output_format, given["target"], save_plan, verbose)
    if output:
        write_atomically(output, click.unstyle(report).encode(errors="backslashreplace"))
    else:
        emit(report.encode(errors="backslashreplace") if output_format == "html" else report)  # a page is UTF-8
    if output or output_format in ("concise", "sarif"):
        from fplint.report.profile.answers import in_short, scope

        for profile in profiles:
            note(f"{profile.model}: {in_short(profile)} This covers {scope(profile)}.")
        for line in notes:
            note(line)
    sys.exit(0 if all(profile.plan.meets_budget for profile in profiles) else 1)


def _check_outputs(output: Path | None, save_plan: Path | None, inputs: list[Path]) -> None:
    for option, path in (("-o", output), ("--save-plan", save_plan)):
        if path:
            check_output(option, path, inputs)
    if output and save_plan and os.path.realpath(output) == os.path.realpath(save_plan) and not is_stream(output):
        raise FplintError(f"-o and --save-plan both name {output}: give each its own file")


def _keep_for_editors(recorder: Recorder, profiles: Sequence[Profile], target: str) -> None:
    from fplint.report.hints import hints
    from fplint.report.profile.data import as_findings

    recorder.keep((found for each in profiles for found in as_findings(each, file_of(target))), hints(profiles))


def _profiles(*, one_model: bool, check: Path | None, **given: Any) -> list[Profile]:
    """Load and profile the target. This runs in the sandbox's worker, which must import torch no sooner."""
    from fplint.profiler.options import Options
    from fplint.profiler.pipeline import run_profile
    from fplint.profiler.ranks import launched_ranks
    from fplint.targets.loading import load, load_callable, load_scorer

    plan = Plan.load(check) if check else None
    if plan:
        given = plan.completing(given)
    options = Options.of(check=plan, **{name: given[name] for name in _PROFILE_OPTIONS})
    with load(Request(**{field.name: given[field.name] for field in fields(Request)})) as subjects:
        if len(subjects) > 1 and (one_model or plan or options.evaluate):
            what = "a plan" if one_model or plan else "--evaluate"
            raise FplintError(f"{what} is for one model: pick it with --model ({', '.join(s.name for s in subjects)})")
        if options.evaluate:
            options = replace(options, scorer=load_scorer(options.evaluate, given["target"], subjects[0]))
        options = replace(options, metric=load_callable(given["metric"]) if given["metric"] else None)
        with progress_bar() as progress, launched_ranks(progress) as ranks:
            profiles = [run_profile(subject, options, ranks, partial(_fit, ranks.rank)) for subject in subjects]
    return profiles if ranks.rank == 0 else []


def _fit(rank: int, subject: "Subject", train: bool) -> "Subject":
    """Size the subject, and say at once if its profile will be slow."""
    from fplint.targets.sizing import duration, fit

    fitted = fit(subject, train)
    if rank == 0 and (seconds := fitted.expected_seconds or 0) >= _SLOW_SECONDS:
        note(
            f"The profile of {subject.name} will take about {duration(seconds)} on one core. "
            "For a quicker one, use fewer layers, a shorter sequence or a smaller image."
        )
    return fitted


def _rendered(
    profiles: Sequence[Profile], output_format: str, target: str, save_plan: Path | None, verbose: bool
) -> str:
    from fplint.report import strict_json
    from fplint.report.findings.sarif import sarif
    from fplint.report.findings.text import concise
    from fplint.report.profile import data, html, text

    saved_as = str(save_plan) if save_plan else None
    if output_format == "text":
        width = min(max(shutil.get_terminal_size().columns, 80), 100)
        return "\n".join(text.text(each, width, saved_as, verbose=verbose) for each in profiles)
    if output_format == "html":
        return html.page(profiles, saved_as, verbose=verbose)
    if output_format == "json":
        reports = [data.as_dict(each) for each in profiles]
        return strict_json.dumps(reports[0] if len(reports) == 1 else reports) + "\n"
    findings = [finding for each in profiles for finding in data.as_findings(each, file_of(target))]
    return concise(findings) if output_format == "concise" else sarif(findings, HAZARDS)
