from dataclasses import replace

import pytest
import torch
from torch import nn

from fplint.domain.recipes import RECIPES
from fplint.profiler.measure.trial import Runner
from fplint.profiler.options import Options
from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Batch, Subject, Training
from fplint.profiler.task import Task
from fplint.profiler.training import assess, prepare


@pytest.fixture(autouse=True)
def _seeded_and_emulated(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("fplint.profiler.options.local_gpu", lambda: "")


class Setup:
    """A model that learns the sine of its first four inputs, and the stages of --train on it."""

    def __init__(self, optimizer=None, model=None, batches=1, weight=1.0, inputs=None, subject=None, **options):
        self.model = model or nn.Sequential(
            nn.Linear(16, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 4)
        )
        self.inputs = inputs or [torch.randn(32, 16) for _ in range(batches)]
        self.weight = weight
        subject = dict(subject or {})
        training = Training(lambda y, batch: self.loss(y, *batch.args), optimizer, **subject.pop("training", {}))
        batches = tuple(Batch((x,)) for x in self.inputs)
        self.task = Task(Subject("model", self.model, batches, training=training, **subject), train=True)
        defaults = {"budget": None, "gpu": "a100", "formats": "bf16", "method": "adjoint", "train": True}
        self.options = Options.of(**defaults | options)

    def loss(self, output, x):
        return self.weight * (output - x[..., :4].sin()).square().mean()

    def prepare(self):
        return prepare(self.task, self.options, Ranks())

    def assess(self, plan=None):
        prepared = self.prepare()
        recipes = {name: None for name, recipe in RECIPES.items() if recipe.scheme in self.options.schemes}
        runner = Runner(prepared.task, self.options.gpu)
        judge = assess(prepared, runner, self.options, Ranks(), work=0.0)
        judge.train_leading(recipes)
        return replace(judge.training, curves=judge.curves | judge.trainer.curves({"the plan": plan} if plan else {}))


@pytest.fixture
def setup():
    return Setup


@pytest.fixture
def adamw():
    return lambda lr, **settings: lambda model: torch.optim.AdamW(model.parameters(), lr, **settings)


@pytest.fixture
def sgd():
    return lambda lr, **settings: lambda model: torch.optim.SGD(model.parameters(), lr, momentum=0.9, **settings)
