"""A run whose steps are costly stops early, and must still tell what a whole one would."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

import fplint
from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Batch, Subject, Training
from fplint.profiler.task import Task
from fplint.profiler.training import lost


def task(lr):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 8))
    batches = tuple(Batch((torch.randn(64, 32),), targets=(torch.randn(64, 8),)) for _ in range(4))
    training = Training(
        lambda output, batch: functional.mse_loss(output, *batch.targets),
        lambda model: torch.optim.AdamW(model.parameters(), lr),
    )
    return Task(Subject("model", model, batches, training=training), train=True)


@pytest.mark.parametrize(
    ("lr", "work", "steps"), [(1e-5, 3e10, (4, 12)), (1e-3, 3e10, (46, 54)), (1e-3, 1e11, (10, 18))]
)
def test_a_shorter_run_gives_the_same_verdict(lr, work, steps):
    short, whole = (lost.record_runs(task(lr), None, Ranks(), work=each) for each in (work, 0))
    assert (short["bf16"].measured_at, short["bf16"].diverged) == (steps, False)
    assert lost.measure(short).verdicts == lost.measure(whole).verdicts
    if steps == (10, 18):  # the weights still move, so later steps differ
        whole = {name: replace(run, updates=run.updates[:18]) for name, run in whole.items()}
    assert lost.measure(short).shares["bf16"] == pytest.approx(lost.measure(whole).shares["bf16"], abs=0.02)


def test_the_report_says_when_a_run_was_short(monkeypatch):
    monkeypatch.setattr(lost, "_COSTLY_STEP", 0)
    monkeypatch.setattr(lost, "_SLOW_STEP", 0)
    options = {"train": True, "loss": lambda output, _: (output - 1).square().mean(), "lr": 1e-3}
    report = fplint.profile(task(0).subject.model, torch.randn(64, 32), **options)
    assert "from steps 10 to 18" in " ".join(report.text(verbose=True).split())
