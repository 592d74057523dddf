from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional

from fplint.domain.errors import FplintError
from fplint.profiler.subject import Batch, Training, call_forward
from fplint.targets.sizing import fit, forecast
from fplint.targets.sizing.dry_run import Cost, dry_run
from fplint.targets.subjects import subject_of


@pytest.fixture
def slow_machine(monkeypatch):
    """One on which a forward pass of 60,000 FLOPs is the most that is quick."""
    rates = forecast.Rates(flop=1 / 4000, byte=0, product=0, gathered=0, op=0, weight=0, start=0)
    monkeypatch.setattr(forecast, "RATES", {False: rates, True: replace(rates, flop=3 * rates.flop)})


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(30, 8), nn.LSTM(8, 8, 2), nn.Linear(8, 30)

    def forward(self, tokens, hidden):
        states, hidden = self.rnn(self.embed(tokens), hidden)
        return self.head(states).flatten(0, 1), hidden


def test_a_small_batch_is_left_alone():
    subject = subject_of(nn.Linear(4, 4), [torch.ones(64, 4)])
    fitted = fit(subject, train=True)
    assert (fitted.batches[0] is subject.batches[0], fitted.assumptions, fitted.samples) == (True, (), 64)


def test_the_cost_is_counted_without_being_paid():
    outer = subject_of(lambda x: (x[:, None] * x) @ x[:, None])
    cost = dry_run(outer.model, call_forward, Batch((torch.ones(10**6),)), train=False).cost
    assert cost == Cost(flops=2e12, bytes=8e6 + 8e12 + 8e6, products=8e6, largest=8e12, ops=2)


def test_in_place_ops_run_once_and_never_on_the_callers_weights():
    class Decaying(nn.Linear):
        def forward(self, x):
            self.weight.data.mul_(0.5)
            return x.add_(x)

    model = Decaying(4, 4)
    weight = model.weight.clone()
    output = dry_run(model, call_forward, Batch((torch.ones(9000, 4),)), train=False).output
    assert output.unique().tolist() == [2]
    assert torch.equal(model.weight, weight)


def test_the_batch_is_cut_and_the_report_says_so(slow_machine):
    x = torch.randn(1000, 10, 10)
    fitted = fit(subject_of(nn.Linear(10, 10), [x]), train=False)
    assert (fitted.full_batch, fitted.batch) == (1000, 30)
    assert torch.equal(fitted.batches[0].args[0], x[:30])
    assert "cut from 1000 to 30" in fitted.assumptions[0]


def test_time_major_inputs_states_and_flat_labels_are_cut_together(slow_machine):
    tokens, labels, state = torch.randint(30, (7, 20)), torch.randint(30, (7, 20)), torch.randn(2, 20, 8)
    batch = Batch((tokens, (state, state + 1)), targets=(labels.flatten(),))
    training = Training(lambda output, batch: functional.cross_entropy(output[0], batch.targets[0]), None)
    fitted = fit(replace(subject_of(Recurrent()), batches=(batch,), training=training), train=True)
    cut, size = fitted.batches[0], fitted.batch
    assert size < fitted.full_batch == 20
    assert torch.equal(cut.args[0], tokens[:, :size])
    assert torch.equal(cut.args[1][1], state[:, :size] + 1)
    assert torch.equal(cut.targets[0], labels[:, :size].flatten())


@pytest.mark.parametrize(
    ("function", "shape", "cut"),
    [
        (lambda x: x.cumsum(0) @ torch.eye(10), (100, 50, 10), (100, 3, 10)),
        (lambda x: x.cumsum(1) @ torch.eye(10), (50, 100, 10), (3, 100, 10)),
        (lambda x: x.cumsum(1) @ torch.eye(10), (1, 900, 10), (1, 900, 10)),
        (lambda x: (x @ x.T).softmax(-1) @ x, (100, 10), (100, 10)),
    ],
)
def test_a_sequence_is_never_shortened(slow_machine, function, shape, cut):
    assert fit(subject_of(function, [torch.randn(shape)]), train=False).batches[0].args[0].shape == cut


def test_batch_norm_keeps_two_samples_in_training(slow_machine):
    subject = subject_of(nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(200)), [torch.randn(9, 200)])
    assert (fit(subject, train=False).batch, fit(subject, train=True).batch) == (1, 2)


def test_a_model_that_branches_on_values_is_still_cut():
    def branching(x):
        y = x @ x.mT
        return y if y.sum() > 0 else -y

    fitted = fit(subject_of(branching, [torch.ones(1, 400, 400).expand(300, -1, -1)]), train=False)
    assert fitted.batch < fitted.full_batch == 300


def test_what_cannot_fit_is_refused_with_the_estimate():
    subject = subject_of(lambda x: (x @ x.mT).softmax(-1) @ x, [torch.ones(1, 10**6, 4)])
    with pytest.raises(FplintError, match=r"(?s)[\d,]{6}\.\d GB of FP64 activations.*never shortens a sequence"):
        fit(subject, train=False)


def test_a_batch_with_few_flops_and_many_bytes_is_cut():
    images = torch.ones(1, 8, 512, 512).expand(16, -1, -1, -1)
    fitted = fit(subject_of(nn.Conv2d(8, 8, (3, 1), groups=8), [images]), train=False)
    assert fitted.batch < fitted.full_batch == 16
    assert 10 < fitted.expected_seconds < 30


def test_the_cut_fits_a_limit_on_the_process(monkeypatch):
    resource = pytest.importorskip("resource")
    subject = subject_of(nn.Conv2d(8, 8, 1), [torch.ones(1, 8, 512, 512).expand(16, -1, -1, -1)])
    usual = fit(subject, train=False).batch
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10**9, 10**9))
    assert fit(subject, train=False).batch < usual


def test_training_that_cannot_fit_is_refused_until_layers_are_frozen(monkeypatch):
    model = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 10))
    subject = subject_of(model, [torch.ones(2, 1000)])
    monkeypatch.setattr(forecast, "memory_of", lambda _: 20e6)  # five times the weights
    assert fit(subject, train=False).expected_seconds
    with pytest.raises(FplintError, match=r"training 1 million weights.*freeze some"):
        fit(subject, train=True)
    model[0].requires_grad_(False)
    assert fit(subject, train=True).expected_seconds
