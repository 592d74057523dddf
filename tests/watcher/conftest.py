import itertools
import linecache

import pytest
import torch
from torch import nn

import fplint


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def mark():
    """Return the comment on the line of a finding."""
    return lambda found: linecache.getline(found.file, found.line).partition("# ")[2].strip()


@pytest.fixture
def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 4))


@pytest.fixture
def train():
    """Watch some steps. `loss_of` is given the step, and `after` runs after each."""

    def run(model, loss_of, steps=12, optimizer=None, scaler=None, after=None, passes=1, **options):
        optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-3)
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        with fplint.watch(model, optimizer, **options) as watch:
            for step, part in itertools.product(range(steps), range(passes)):
                scaler.scale(loss_of(step + part / passes)).backward()  # backward
                if part == passes - 1:
                    scaler.step(optimizer)  # step
                    scaler.update()
                    optimizer.zero_grad()
                    if after:
                        after(step)
        assert watch.to_dict()["notes"] in ((), [])
        return watch

    return run
