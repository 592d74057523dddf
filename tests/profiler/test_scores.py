"""Planning by `evaluate`, and batches with labels."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import fplint
from fplint.testing import assert_plan_holds

SMALLEST = {"formats": "int8-weights,int4-weights", "optimize": "memory"}


class Residual(nn.Module):
    def __init__(self, count=12):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(count))

    def forward(self, x):
        for place, block in enumerate(self.blocks):
            x = x + 3 * 0.7**place * functional.gelu(block(functional.layer_norm(x, (64,))))
        return x


def accuracy_on(x, calls=None):
    labels = Residual()(x).argmax(-1)

    def evaluate(model):
        if calls is not None:
            calls.append(model)
        return (model(x).argmax(-1) == labels).float().mean()

    return evaluate


def flat(report):
    return " ".join(str(report).split())


def test_the_plan_is_near_the_smallest_that_keeps_the_score_and_takes_few_calls():
    calls, x = [], torch.randn(4000, 64)
    evaluate = accuracy_on(x, calls)
    report = fplint.profile(Residual(), x[:64], evaluate=evaluate, max_drop=0.06, **SMALLEST)
    data = report.to_dict()
    assert len(calls) == data["scoring"]["calls"] <= 12
    assert data["plan"]["error"] > 1e-2  # the default budget does not apply
    assert data["plan"]["score"] == pytest.approx(float(evaluate(fplint.apply(Residual(), report.plan))), abs=2e-3)
    assert accuracy_on(torch.randn(4000, 64))(fplint.apply(Residual(), report.plan)) >= 0.94

    def score_with_last(count):
        overrides = {f"blocks.{place}": f"int{4 if place >= 12 - count else 8}-weights" for place in range(12)}
        return evaluate(fplint.apply(Residual(), {"recipe": "highest", "overrides": overrides}))

    most = max(count for count in range(13) if score_with_last(count) >= 0.94)
    assert most - 2 <= list(report.plan.overrides.values()).count("int4-weights") < 12


def test_a_budget_applies_too_if_it_is_given():
    x = torch.randn(500, 64)
    report = fplint.profile(Residual(), x[:64], evaluate=accuracy_on(x), max_drop=1, budget=2e-2, **SMALLEST)
    assert report.plan.error <= 2e-2
    assert report.to_dict()["uniform"]["int4-weights"]["verdict"] == "over budget"


def test_a_score_refuses_a_recipe_that_the_budget_allows():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(64, 64)
    exact = copy.deepcopy(model).double()(x.double())
    assert fplint.profile(model, x, formats="bf16").plan.recipe.endswith("bf16")
    report = fplint.profile(
        model, x, formats="bf16", evaluate=lambda model: -(model(x) - exact).abs().max(), max_drop=1e-4
    )
    assert (report.plan.recipe, report.plan.overrides, report.plan.meets_budget) == ("highest", {}, True)
    assert "drops too far" in str(report)


def test_the_model_and_the_generator_come_back_unchanged():
    model, x = Residual(2), torch.randn(64, 64)

    def careless(model):
        with torch.no_grad():
            score = -float(model.train()(x).float().square().mean())
            model.blocks[0].bias.add_(torch.rand(64))
        return score

    state = torch.get_rng_state()
    report = fplint.profile(model.eval(), x, evaluate=careless, max_drop=1, **SMALLEST)
    assert report.to_dict()["scoring"]["noise"] < 0.1
    assert torch.equal(torch.get_rng_state(), state)
    assert not model.training
    torch.testing.assert_close(model.state_dict(), Residual(2).state_dict(), rtol=0, atol=0)


def test_a_drop_within_the_noise_is_said_to_be():
    report = fplint.profile(Residual(2), torch.randn(8, 64), evaluate=lambda model: np.random.rand(), max_drop=1e-3)
    assert "within the score's own noise" in flat(report)


def test_a_score_that_ignores_the_model_is_pointed_out():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(6)))
    report = fplint.profile(model, torch.randn(8, 64), evaluate=lambda model: 1, **SMALLEST)
    assert "Check that evaluate uses the model that it is given" in flat(report)


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [
        (lambda model: 1 / 0, r"(?s)evaluate\(model\).*ZeroDivisionError"),
        (lambda model: math.nan, "returned NaN for the model in FP32"),
        (lambda model: None, "returned None: it must return one number"),
        (lambda model: {"accuracy": 1.0}, "returned a dict"),
        (lambda model: "0.9", "returned a str"),
        (lambda model: torch.ones(3), r"returned a Tensor of shape \(3,\)"),
        (lambda: 1.0, r"(?s)evaluate\(model\).*0 positional arguments"),
        (0.9, "is a function that takes the model"),
    ],
)
def test_a_faulty_evaluate_gets_a_clear_message(evaluate, message):
    with pytest.raises(fplint.FplintError, match=message):
        fplint.profile(nn.Linear(4, 4), torch.randn(2, 4), evaluate=evaluate)


@pytest.mark.parametrize(
    ("in_16_bits", "verdict"), [(lambda: math.nan, "unsafe"), (lambda: math.inf, "unsafe"), (lambda: 1 / 0, "fails")]
)
def test_a_score_that_breaks_under_a_recipe_refuses_that_recipe(in_16_bits, verdict):
    def evaluate(model):
        return in_16_bits() if model(torch.ones(2, 64)).dtype == torch.bfloat16 else 1.0

    data = fplint.profile(nn.Linear(64, 64), torch.randn(8, 64), formats="bf16", evaluate=evaluate).to_dict()
    assert data["recipes"]["bf16"]["verdict"] == verdict
    assert data["plan"]["recipe"] == "highest"


SCORED_FILE = """
    def get_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))

    def get_inputs():
        return X

    X = torch.randn(64, 64, generator=torch.Generator().manual_seed(1))
    EXPECTED = get_model()(X)

    def closeness(model):
        return -{scale} * (model(X) - EXPECTED).abs().mean()
"""


def test_check_enforces_the_score(profile_file, tmp_path):
    options = ("--evaluate", "model.py:closeness", "--max-drop", "0.002", "--formats", "bf16", "--save-plan", "p.json")
    assert profile_file(SCORED_FILE.format(scale=1), *options).exit_code == 0
    plan = json.loads((tmp_path / "p.json").read_text())
    assert (plan["recipe"], plan["judged_with"]) == (
        "autocast-bf16",
        {"evaluate": "model.py:closeness", "max_drop": 0.002},
    )
    assert profile_file(SCORED_FILE.format(scale=1), "--check", "p.json").exit_code == 0
    result = profile_file(SCORED_FILE.format(scale=10), "--check", "p.json")
    assert result.exit_code == 1
    assert "no longer holds: it lowers the score by" in flat(result.stdout)


def test_assert_plan_holds_needs_the_score_and_enforces_it():
    x = torch.randn(1000, 64)
    evaluate = accuracy_on(x)
    plan = fplint.profile(Residual(), x[:16], evaluate=evaluate, max_drop=0.06, **SMALLEST).plan
    assert_plan_holds(Residual(), plan, x[:16], evaluate=evaluate)
    with pytest.raises(AssertionError, match="no longer holds"):
        assert_plan_holds(Residual(), plan, x[:16], evaluate=lambda model: 10 * evaluate(model))
    with pytest.raises(fplint.FplintError, match="pass that function as `evaluate`"):
        assert_plan_holds(Residual(), plan, x[:16])


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


@pytest.mark.parametrize("kind", [nn.Linear, Masked])
@pytest.mark.parametrize("named", [False, True])
def test_a_loader_with_labels(kind, named):
    model, x, y = (
        nn.Sequential(kind(16, 4)) if kind is nn.Linear else kind(16, 4),
        torch.randn(24, 16),
        torch.arange(24) % 4,
    )
    name = "input" if kind is nn.Linear else "x"
    rows = [{name: each, "label": label} for each, label in zip(x, y, strict=True)] if named else TensorDataset(x, y)
    report = fplint.profile(
        model,
        batches=DataLoader(rows, batch_size=8),
        metric=lambda output, reference, labels: functional.cross_entropy(output, labels),
    )
    assert report.to_dict()["reference_metric"] == pytest.approx(functional.cross_entropy(model(x), y).item(), rel=1e-5)
    assert "taken to be labels" in flat(report)


def test_a_second_input_is_no_label():
    report = fplint.profile(Masked(16, 4), batches=[(torch.randn(8, 16), torch.rand(8, 16))])
    assert "labels" not in str(report)


@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: functional.cross_entropy(out, y),
        lambda out, x, y: functional.cross_entropy(out, y),
        nn.CrossEntropyLoss(),
    ],
)
def test_a_loss_gets_the_labels(loss):
    loader = DataLoader(TensorDataset(torch.randn(16, 16), torch.arange(16) % 4), batch_size=8)
    report = fplint.profile(nn.Sequential(nn.Linear(16, 4)), batches=loader, train=True, loss=loss, formats="tf32")
    assert report.plan.meets_budget


def test_a_score_of_another_model_is_refused():
    other, x = Residual(2), torch.randn(8, 64)
    with pytest.raises(fplint.FplintError, match="ran another model"):
        fplint.profile(Residual(2), x, evaluate=lambda model: other(x).sum(), **SMALLEST)
    report = fplint.profile(Residual(2), x, evaluate=lambda model: copy.deepcopy(model)(x).sum(), **SMALLEST)
    assert report.to_dict()["uniform"]["int4-weights"]["drop"] != 0


def test_a_score_that_loads_weights_over_emulated_ones_passes_no_plan(monkeypatch):
    def reloading(model):
        model.load_state_dict(Residual(2).state_dict())
        return model(x).sum()

    x = torch.randn(8, 64)
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: None)
    report = fplint.profile(Residual(2), x, evaluate=reloading, **SMALLEST)
    assert report.plan.overrides == {}
    assert "weights were overwritten" in report.to_dict()["uniform"]["int4-weights"]["failure"]


def test_a_plain_recipe_wins_a_tie_with_a_quantised_one():
    x = torch.randn(8, 64)
    options = {"formats": "bf16,int8-weights", "batch_size": 65536, "max_drop": 1}
    plan = fplint.profile(
        nn.Sequential(nn.Linear(64, 1024), nn.Linear(1024, 1024)),
        x,
        evaluate=lambda model: model(x.to(model[0].bias.dtype)).mean(),
        **options,
    ).plan
    assert (plan.recipe.endswith("bf16"), plan.overrides) == (True, {})


def test_one_label_is_not_taken_for_a_flag():
    class Flagged(nn.Linear):
        def forward(self, x, features=False):
            return x if features else super().forward(x)

    assert len(fplint.profile(Flagged(8, 8), batches=[(torch.randn(1, 8), torch.tensor([3]))]).layers) == 1
