"""Outputs are judged as they are used, and only what reaches them refuses a recipe."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fplint


class With(nn.Module):
    """A linear layer, and a function of its output and the input."""

    def __init__(self, finish, outputs=32, gain=1.0, bias=None):
        super().__init__()
        self.finish, self.layer = finish, nn.Linear(32, outputs)
        self.layer.weight.data *= gain
        if bias is not None:
            self.layer.bias.data.fill_(bias)

    def forward(self, x):
        return self.finish(self.layer(x), x)


def verdicts(report):
    return {name: each["verdict"] for name, each in report.to_dict()["recipes"].items()}


def hazard(report, code):
    (found,) = [each for each in report.hazards if each.code == code]
    return found


def under_its_plan(model, report, *inputs):
    with fplint.emulate(report.plan.recipe):
        return fplint.apply(model, report.plan)(*inputs)


def test_an_offset_does_not_hide_the_error_of_the_differences(relative):
    model, x = With(lambda y, _: y, bias=300.0), torch.randn(256, 32)
    exact = model.double()(x.double())
    report = fplint.profile(model.float(), x)
    assert verdicts(report)["bf16"] == verdicts(report)["autocast-fp16"] == "unsafe"
    assert report.to_dict()["recipes"]["bf16"]["error"] < 1e-2
    assert "bf16" in hazard(report, "FP907").recipes
    found = under_its_plan(model, report, x).double()
    assert relative(found - found.mean(0), exact - exact.mean(0)) < 1e-2


def test_each_channel_may_have_an_offset_of_its_own():
    model = nn.Conv2d(2, 2, 1)
    model.bias.data = torch.tensor([280.0, -900.0])
    assert verdicts(fplint.profile(model, torch.randn(2, 2, 8, 8)))["bf16"] == "unsafe"


@pytest.mark.parametrize("finish", [lambda y, _: y + 3, lambda y, _: y[:1].expand(8, -1)])
def test_a_mild_offset_and_equal_rows_refuse_nothing(finish):
    assert set(verdicts(fplint.profile(With(finish), torch.randn(64, 32))).values()) == {"within budget"}


def test_scores_that_saturate_tie_however_wide_their_spread():
    model, x = With(lambda y, _: y.sigmoid(), outputs=1, gain=9), torch.randn(200, 32)
    report = fplint.profile(model, x)
    with fplint.emulate("autocast-bf16"):
        scores = model(x)
    assert hazard(report, "FP908").value == (scores == scores.max()).sum() > 10
    assert verdicts(report)["autocast-bf16"] == "unsafe"
    scores = under_its_plan(model, report, x)
    assert (scores == scores.max()).sum() < 3


def test_features_may_saturate():
    report = fplint.profile(With(lambda y, _: y.tanh(), outputs=48, gain=5), torch.randn(16, 32))
    assert verdicts(report)["bf16"] == "within budget"


@pytest.mark.parametrize(("dtype", "verdict"), [(None, "unsafe"), (torch.int64, "within budget")])
def test_ids_that_are_added_up_in_floats(dtype, verdict):
    def ids(y, _):
        digits = (y.sigmoid() * 4).round()
        return digits, (digits.to(dtype or y.dtype) * 5 ** torch.arange(5)).sum(-1).long()

    report = fplint.profile(With(ids, outputs=5), torch.randn(512, 32), budget=5e-2)
    assert verdicts(report)["bf16"] == verdict
    assert [each.code for each in report.hazards] == ["FP909"] * (verdict == "unsafe")


def test_near_ties_are_told_from_wholesale_flips():
    x = torch.randn(512, 32)
    model = With(lambda y, _: (y, y.topk(8).indices), outputs=256)
    with fplint.emulate("autocast-bf16"):
        rounded = model(x)[1]
    assert (rounded != model(x)[1]).any(-1).float().mean() > 0.1
    report = fplint.profile(model, x, formats="bf16")
    assert (verdicts(report)["autocast-bf16"], report.hazards) == ("within budget", ())

    def neighbours(points):
        apart = torch.cdist(points, points)
        return apart, apart.topk(4, largest=False).indices

    report = fplint.profile(neighbours, torch.rand(512, 3) + 1, formats="tf32")
    assert report.to_dict()["recipes"]["high"]["error"] < 1e-2
    assert (verdicts(report)["high"], report.plan.recipe) == ("unsafe", "highest")
    assert "high" in hazard(report, "FP906").recipes


@pytest.mark.parametrize(
    ("finish", "gain", "verdict"),
    [
        (lambda y, _: 0.5 * y * (1 + torch.tanh(0.8 * (y + 0.044715 * y.pow(3)))), 40, "within budget"),
        (lambda y, _: 0.5 * y * (1 + torch.tanh(0.8 * (y + 0.044715 * y.pow(3)))), 14, "within budget"),
        (lambda y, _: torch.where(y < 0, y.exp() - 1, y), 10, "within budget"),
        (lambda y, _: y + torch.tanh(1e-5 * y.pow(3)), 40, "unsafe"),
    ],
)
def test_an_overflow_refuses_only_if_it_can_change_the_output(finish, gain, verdict):
    model, x = With(finish, gain=gain), torch.randn(64, 32)
    report = fplint.profile(model, x, formats="fp16")
    assert report.to_dict()["recipes"]["fp16"]["error"] < 1e-2
    assert verdicts(report)["fp16"] == verdict
    assert bool(report.hazards) == (verdict == "unsafe")


@pytest.mark.parametrize("is_used", [True, False])
def test_rounded_positions_refuse_a_recipe_if_they_reach_the_output(is_used):
    def with_positions(y, x):
        with torch.autocast("cpu", enabled=False):
            angles = torch.arange(4096.0)[:, None].repeat(1, 2) @ torch.full((2, 32), 5e-5)
        return y + angles[-64:].cos().to(y.dtype) if is_used else y

    report = fplint.profile(With(with_positions), torch.randn(64, 32), formats="tf32")
    assert verdicts(report)["high"] == ("unsafe" if is_used else "within budget")


def test_fp64_is_advised_only_once_it_has_been_run():
    def factorised(x):
        return torch.linalg.cholesky(x @ x.T + 1e-9 * torch.eye(16, dtype=x.dtype))

    report = fplint.profile(factorised, torch.randn(16, 4, dtype=torch.float64))
    assert (verdicts(report)["highest"], report.plan.meets_budget) == ("fails", False)
    assert "this needs FP64" in " ".join(str(report).split())

    quantised = With(lambda y, _: (y * 1e-3).to(torch.float8_e4m3fn).to(y.dtype))
    text = " ".join(str(fplint.profile(quantised, torch.randn(8, 32))).split())
    assert "does not help: the model's own code rounds to float8_e4m3fn at test_uses.py" in text
    assert "model = model.double()" not in text


def test_a_formula_that_is_all_rounding_in_fp64_too_is_not_sent_there():
    def deviations(x):
        mean = x @ torch.full((7, 7), 1 / 7, dtype=x.dtype)
        variance = (x * x) @ torch.full((7, 7), 1 / 7, dtype=x.dtype) - mean * mean
        return torch.where(variance > 0, 1 / (variance.abs().sqrt() + 1e-6), 1.0)

    report = fplint.profile(deviations, torch.rand(64, 1).repeat(1, 7))
    assert report.to_dict()["fp64"]["verdict"] == "unsafe"
    assert "model.double() does not help" in " ".join(str(report).split())
    assert "model = model.double()" not in str(report)


def test_what_overflows_in_fp32_alone_gets_a_report():
    model = With(lambda y, _: (y + 100).exp() / (y + 100).exp().sum(-1, keepdim=True))
    report = fplint.profile(model, torch.randn(8, 32))
    assert (set(verdicts(report).values()), report.to_dict()["fp64"]["verdict"]) == ({"unsafe"}, "within budget")
    assert "`exp` overflows fp32" in " ".join(str(report).split())


def test_no_plan_is_slower_than_a_highest_that_is_within_budget():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.GELU(), nn.Conv2d(64, 64, 3))
    plan = fplint.profile(model, torch.randn(2, 64, 12, 12), formats="bf16", budget=1e-3).plan
    assert (plan.recipe, plan.overrides, plan.meets_budget) == ("highest", {}, True)


def test_a_cast_keeps_rotary_frequencies_wide(relative):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", 100.0 ** -(torch.arange(256.0) / 256), persistent=False)

        def forward(self, x):
            return (torch.arange(len(x), dtype=torch.float32)[:, None] * self.rates.float()).cos().to(x.dtype)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rotary, self.layers = Rotary(), nn.ModuleList(nn.Linear(256, 256) for _ in range(4))

        def forward(self, x):
            x = x * self.rotary(x)
            for layer in self.layers:
                x = F.layer_norm(x + layer(x), [256])
            return x

    model, long = Model(), torch.randn(1500, 256)
    exact = model.double()(long.double())
    report = fplint.profile(model.float(), torch.randn(8, 256), formats="fp16")
    assert (report.plan.recipe, report.plan.overrides) == ("fp16", {"rotary": "fp32"})
    assert (
        relative(under_its_plan(model, report, long), exact) < 2e-3 < 1e-2 < relative(model.half()(long.half()), exact)
    )


@pytest.mark.parametrize(("most", "used"), [(None, 8), (10, 10), (3, 3)])
def test_more_batches_can_be_asked_for(most, used):
    batches = [torch.randn(2, 32) for _ in range(12)]
    assert fplint.profile(nn.Linear(32, 4), batches=batches, max_batches=most, formats="").to_dict()["batches"] == used


def test_a_model_that_declares_a_new_option_gets_it():
    seen = set()

    def model(x, max_batches=None):
        seen.add(max_batches)
        return x @ x.T

    fplint.profile(model, torch.randn(4, 4), max_batches="mine", formats="")
    assert seen == {"mine"}


def test_a_score_beside_large_coordinates_is_judged_alone():
    def detections(y, _):
        return torch.cat([y[:, :4] * 500, (y[:, 4:] + 7).sigmoid()], 1)

    report = fplint.profile(With(detections, outputs=5), torch.randn(200, 32))
    assert report.to_dict()["recipes"]["bf16"]["error"] < 1e-2
    assert (verdicts(report)["bf16"], hazard(report, "FP907").message[:8]) == ("unsafe", "column 4")


def test_one_query_whose_candidates_all_tie_is_enough():
    def relevance(y, _):
        return (y + torch.linspace(-7, 8, 8, dtype=y.dtype)[:, None]).sigmoid()

    report = fplint.profile(With(relevance, outputs=100), torch.randn(8, 32))
    assert (verdicts(report)["bf16"], hazard(report, "FP908").value > 90) == ("unsafe", True)


def test_an_output_of_another_shape_is_not_called_nan():
    report = fplint.profile(With(lambda y, _: y[y[:, 0] > 0]), torch.randn(8192, 32), formats="bf16")
    assert report.to_dict()["recipes"]["bf16"]["reason"] == "the output's shape changes"
