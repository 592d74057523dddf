"""Each planted hazard is named on its line, and its repaired twin is silent."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fplint


class Planted(nn.Module):
    def __init__(self, repaired):
        super().__init__()
        self.repaired, self.layer, self.other = repaired, nn.Linear(32, 32), nn.Linear(32, 32)


class RmsNorm(Planted):
    def forward(self, x):
        h = self.layer(400 * x)
        h = h.float() if self.repaired else h
        variance = (h * h).mean(-1, keepdim=True)  # planted
        return self.other((h * torch.rsqrt(variance + 1e-6)).to(x.dtype))


class Rotary(Planted):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            positions, rates = torch.arange(3000.0)[:, None], 100.0 ** -(torch.arange(32.0)[None] / 32)
            angles = positions * rates if self.repaired else positions @ rates  # planted
        return self.layer(x[:1] * angles.cos().to(x.dtype))


class Coordinates(Planted):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            points = torch.stack([torch.arange(3000.0), torch.arange(3000.0).flip(0)], 1)
            rates = 100.0 ** -(torch.arange(64.0).view(2, 32) / 64)
            angles = (points[..., None] * rates).sum(1) if self.repaired else points @ rates  # planted
        return self.layer(x[:1] * angles.cos().to(x.dtype))


class Positions(Planted):
    def forward(self, x):
        positions = torch.arange(3000).to(torch.float32 if self.repaired else x.dtype)  # planted
        return self.layer(x[:1] * positions.float().cos()[:, None].to(x.dtype))


class Epsilon(Planted):
    def forward(self, x):
        h = self.layer(x).relu()
        logs = torch.log((h.float() if self.repaired else h) + 1e-10)  # planted
        return self.other(logs.to(x.dtype))


class Neighbours(Planted):
    def forward(self, x):
        points = x + 30
        mode = "donot_use_mm_for_euclid_dist" if self.repaired else "use_mm_for_euclid_dist"
        distances = torch.cdist(points, points, compute_mode=mode)
        nearest = distances.topk(4, largest=False).indices  # planted
        return self.layer(x)[nearest].mean(1)


class Residual(Planted):
    def forward(self, x):
        total = self.layer(x).float() if self.repaired else self.layer(x)
        for _ in range(8):
            total = total + 9000 * self.other(x).sigmoid().clamp(min=0.95)  # planted
        return total.clamp(max=6e4)


class Tiny(Planted):
    def forward(self, x):
        h = self.layer(x).float() if self.repaired else self.layer(x)
        small = h * 1e-7  # planted
        return self.other((small.float() * 1e7).to(x.dtype))


class Offset(Planted):
    def forward(self, x):
        shifted = self.layer(x) + (0 if self.repaired else 1000)
        return self.other(shifted - shifted.mean(-1, keepdim=True))  # planted


class Fill(Planted):
    def forward(self, x):
        scores = self.layer(x)
        least = torch.finfo(scores.dtype).min if self.repaired else -1e9
        return scores.masked_fill(x > 1, least).softmax(-1)  # planted


def planted_line(cls):
    lines, first = inspect.getsourcelines(cls)
    return first + next(place for place, line in enumerate(lines) if "# planted" in line)


@pytest.mark.parametrize(
    ("cls", "code", "formats", "recipe"),
    [
        (RmsNorm, "FP901", None, "fp16"),
        (Coordinates, "FP905", None, "high"),
        (Positions, "FP905", None, "bf16"),
        (Epsilon, "FP901", "fp16", "fp16"),
        (Neighbours, "FP906", "tf32", "high"),
        (Residual, "FP901", None, "autocast-fp16"),
        (Tiny, "FP903", None, "fp16"),
        (Offset, "FP904", None, "bf16"),
        (Fill, "FP901", None, "autocast-fp16"),
    ],
)
def test_planted_and_repaired(cls, code, formats, recipe):
    x = torch.randn(64, 32)
    report = fplint.profile(nn.Sequential(cls(repaired=False)), x, formats=formats)
    (hazard,) = [each for each in report.hazards if each.code == code]
    assert (hazard.layer, hazard.file, hazard.line) == ("0", __file__, planted_line(cls))
    assert recipe in hazard.recipes
    assert report.plan.meets_budget
    assert report.plan.recipe != recipe or report.plan.overrides
    assert fplint.profile(nn.Sequential(cls(repaired=True)), x, formats=formats).hazards == ()


def test_an_outer_product_of_positions_is_not_in_tf32_on_an_h100():
    model, x = Rotary(repaired=False), torch.randn(64, 32)
    report = fplint.profile(model, x, formats="tf32", gpu="h100")
    assert (report.hazards, report.to_dict()["recipes"]["high"]["verdict"]) == ((), "within budget")
    assert [each.code for each in fplint.profile(model, x, formats="tf32", gpu="mi300x").hazards] == ["FP905"]


def test_a_batch_of_one_row_is_said_to_hide_tf32():
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    assert ["never uses TF32" in str(fplint.profile(model, rows)) for rows in (x[:1], x)] == [True, False]


def test_a_swallowed_overflow_has_its_true_size():
    model, x = RmsNorm(repaired=False), torch.randn(64, 32)
    report = fplint.profile(model, x, formats="fp16")
    assert report.hazards[0].value == pytest.approx(model.layer(400 * x).square().max().item(), rel=0.01)
    recipe = report.to_dict()["recipes"]["fp16"]
    assert recipe["verdict"] == "unsafe"
    assert recipe["error"] is not None


def test_every_overflowing_layer_is_named_and_kept_wide():
    layers = [nn.Linear(256, 256) for _ in range(12)]
    for place in (3, 8):
        layers[place].weight.data *= 2e5
    model = nn.Sequential(*(nn.Sequential(layer, nn.LayerNorm(256)) for layer in layers))
    report = fplint.profile(model, torch.randn(32, 256), formats="tf32,fp16")
    assert {each.layer for each in report.hazards if each.code == "FP901"} == {"3.0", "8.0"}
    assert report.plan.overrides == {"3.0": "tf32", "8.0": "tf32"}
    assert "{3,8}.0" in str(report)


def test_low_headroom_keeps_fp16_out_of_the_plan():
    model, x = nn.Linear(32, 32, bias=False), torch.randn(8, 32)
    model.weight.data *= 40_000 / model(x).abs().max().item()
    report = fplint.profile(model, x, formats="tf32,fp16")
    assert [(each.code, round(each.value, -2)) for each in report.hazards] == [("FP902", 40_000)]
    assert report.to_dict()["recipes"]["fp16"]["verdict"] == "low headroom"
    assert report.layers[0].recommended != "fp16"


class Masked(Planted):
    def forward(self, x, given):
        scores = 30 * self.layer(x) @ self.other(x).T
        causal = torch.full_like(scores, torch.finfo(scores.dtype).min).triu(1)
        first = (scores + causal + given).softmax(-1)
        second = torch.baddbmm(given[None].to(scores.dtype), self.layer(x)[None], x.T[None]).softmax(-1)
        return first @ x, second, F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=given.to(x.dtype))


@pytest.mark.parametrize("value", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
def test_attention_masks_are_no_overflow(value):
    report = fplint.profile(Masked(True), torch.randn(16, 32), torch.full((16, 16), value).triu(1))
    assert report.hazards == ()
    assert report.to_dict()["recipes"]["autocast-fp16"]["verdict"] == "within budget"


def test_healthy_models_are_silent_at_a_tight_budget():
    padded = nn.Sequential(nn.Embedding(9, 32, padding_idx=0), nn.LayerNorm(32, eps=1e-12), nn.Linear(32, 32))
    assert fplint.profile(padded, torch.arange(9), budget=1e-4).hazards == ()

    scales = torch.logspace(-2, 3, 32)
    unnormalised = nn.Linear(32, 32)
    unnormalised.weight.data /= scales
    assert fplint.profile(unnormalised, torch.randn(64, 32) * scales, budget=1e-4).hazards == ()

    class LayerScale(Planted):
        def forward(self, x):
            return self.other(x + 1e-6 * self.layer(x))

    assert fplint.profile(LayerScale(True), torch.randn(64, 32), budget=1e-4).hazards == ()


def test_a_buffer_that_overflows_in_the_cast_is_named():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))
    model[1].running_var[0] = 3e5
    report = fplint.profile(model, torch.randn(8, 32), budget=0.5)
    assert [(each.code, each.layer, each.value, each.recipes) for each in report.hazards] == [
        ("FP901", "1", 3e5, ("fp16",))
    ]


def test_a_harmless_nan_does_not_hide_what_follows():
    class Guarded(Planted):
        def forward(self, x):
            h = self.layer(x)
            roots = torch.where(h > 0, h.sqrt(), h)
            return (roots * -1e5 * 1e-5).tanh()  # planted

    (hazard,) = fplint.profile(Guarded(True), torch.randn(64, 32)).hazards
    assert (hazard.code, hazard.line) == ("FP901", planted_line(Guarded))


def test_only_the_used_end_of_a_sort_counts():
    class Nearest(Planted):
        def forward(self, x):
            scores = self.layer(x) + 20 * torch.eye(32)[:1].to(x.dtype)
            return self.other(x).gather(1, scores.argsort(1, descending=True)[:, :1])

    assert fplint.profile(Nearest(True), torch.randn(64, 32)).hazards == ()


def test_an_output_that_is_zero_but_for_rounding_is_not_judged():
    class Centred(Planted):
        def forward(self, x):
            return {"y": self.layer(x), "mean": F.layer_norm(self.other(x), [32]).mean()}

    report = fplint.profile(Centred(True), torch.randn(64, 32))
    assert (report.to_dict()["judged"], report.plan.meets_budget) == ("y", True)


def test_an_infinite_loss_is_an_infinite_error():
    class Summed(Planted):
        def forward(self, x):
            return (self.layer(10 * x) ** 2).sum()

    assert fplint.profile(Summed(True), torch.randn(256, 32)).to_dict()["recipes"]["fp16"]["error"] is None


def test_a_model_that_returns_only_indices_is_judged_on_its_scores():
    class Nearest(nn.Module):
        def forward(self, points):
            return torch.cdist(points, points).topk(4, largest=False).indices

    report = fplint.profile(Nearest(), torch.randn(64, 8) + 30, formats="tf32", budget=0.05)
    assert report.to_dict()["judged"] == "what enters `topk`"
    assert "FP906" in {each.code for each in report.hazards}
    assert report.plan.recipe == "highest"
