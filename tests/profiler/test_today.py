"""The program is judged as it runs today, and training's evidence reaches the verdicts."""

import json

import pytest
import torch
from torch import nn

import fplint
from fplint.testing import assert_plan_holds

LOOP = """
import torch.nn.functional as F
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
{setup}
optimizer = {optimizer}
for step in range(9):
    x, y = torch.randn(32, 16).to(model[0].weight.dtype), torch.randint(8, (32,))
    with torch.autocast("cpu", torch.{dtype}, enabled={mixed}):
        out = model(x)
    loss = {loss}
    if not loss.isfinite():
        break
    optimizer.zero_grad()
    {step}
"""
USUAL = {
    "setup": "",
    "optimizer": "torch.optim.SGD(model.parameters(), lr=0.01)",
    "dtype": "bfloat16",
    "mixed": False,
    "loss": "F.cross_entropy(out.float(), y)",
    "step": "loss.backward(); optimizer.step()",
}
SCALED = "scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()"
MASTERS = """
class Masters(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                kept = self.state[p].setdefault("kept", p.detach().float().clone())
                p.copy_(kept.add_(p.grad.float(), alpha=-group["lr"]).to(p.dtype))
                if not KEEPS:
                    kept.copy_(p)
model.bfloat16()
"""


@pytest.fixture
def trained(profile_file):
    def run(*options, source=LOOP, **parts):
        result = profile_file(source.format(**USUAL | parts), "--train", "--output-format", "json", *options)
        assert result.exit_code < 2, result.stderr
        return json.loads(result.stdout)

    return run


def test_a_model_in_fp32_is_not_known_to_run_so():
    assert fplint.profile(nn.Linear(8, 8), torch.randn(4, 8), formats="").to_dict()["current"] is None


def test_a_16_bit_model_is_run_as_it_is_and_opens_the_report(relative):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).bfloat16(), torch.randn(32, 64).bfloat16()
    report = fplint.profile(model, x, budget=1e-3)
    today = report.to_dict()["current"]
    assert today["verdict"] == "over budget"
    assert today["error"] == pytest.approx(relative(model(x), model.double()(x.double())), rel=0.1)
    assert str(report).splitlines()[2].startswith("What you run today, bf16 weights, is off by")
    assert "cannot see what a load, a merge or a cast" in " ".join(str(report).split())


def test_one_narrow_weight_is_named():
    model = nn.Sequential(nn.Embedding(9, 8).bfloat16(), nn.LayerNorm(8), nn.Linear(8, 8))
    model[0].register_forward_hook(lambda *given: given[-1].to(model[1].weight.dtype))
    report = fplint.profile(model, torch.arange(9), formats="tf32")
    assert report.to_dict()["warnings"][0].startswith("0.weight is stored in bf16")
    assert "whichever you run" not in str(report)


@pytest.mark.parametrize(("logit", "reason"), [(12, "NaN or inf"), (6.8, "nearly takes log(0)"), (3, None)])
def test_the_loss_runs_in_its_real_dtype(trained, logit, reason):
    report = trained(
        "--formats=fp16",
        setup=f"model[2].bias.data[0] = {logit}; scaler = torch.amp.GradScaler('cpu', 16.0)",
        dtype="float16",
        mixed=True,
        loss="-torch.log(1 - torch.sigmoid(out)).mean()",
        step=SCALED,
    )
    assert report["current"]["reason"] == report["recipes"]["autocast-fp16"]["reason"] == reason
    assert report["plan"]["meets_budget"]
    assert {each["line"] for each in report["hazards"]} == ({13} if reason else set())


def test_a_gradient_that_is_nan_in_fp32_is_said_to_be(profile_file):
    parts = {"setup": "model[2].weight.data *= 40", "loss": "-torch.log(1 - torch.sigmoid(out)).mean()"}
    result = profile_file(LOOP.format(**USUAL | parts), "--train", "--formats=")
    assert (result.exit_code, "finite in FP64 but not in FP32" in result.stderr) == (2, True)


@pytest.mark.parametrize(("cast", "verdict"), [("", "unsafe"), (".float()", "within budget")])
def test_a_log_ratio_that_is_all_rounding(trained, cast, verdict):
    before = "torch.no_grad()(model)(x).log_softmax(-1)"
    loss = f"(out{cast}.log_softmax(-1) - {before}).exp().gather(1, y[:, None]).mean()"
    assert trained("--formats=bf16", mixed=True, loss=loss)["current"]["verdict"] == verdict


@pytest.mark.parametrize("has_scaler", [True, False])
def test_fp16_without_a_scaler(trained, has_scaler):
    parts = {"setup": "scaler = torch.amp.GradScaler('cpu')", "step": SCALED} if has_scaler else {}
    report = trained(
        "--formats=fp16", dtype="float16", mixed=True, loss="1e-6 * F.cross_entropy(out.float(), y)", **parts
    )
    assert report["recipes"]["autocast-fp16"]["verdict"] == "within budget"
    assert report["current"]["verdict"] == ("within budget" if has_scaler else "unsafe")


@pytest.mark.parametrize("keeps", [True, False])
def test_an_optimizer_with_master_weights_loses_nothing(trained, keeps):
    report = trained("--formats=bf16", setup=f"KEEPS = {keeps}{MASTERS}", optimizer="Masters(model.parameters(), 1e-4)")
    expected = "within budget" if keeps else "loses updates"
    assert report["current"]["verdict"] == report["recipes"]["bf16"]["verdict"] == expected


def test_one_16_bit_layer_that_stalls_is_enough(trained):
    widen = "model[0].bfloat16().register_forward_hook(lambda *given: given[-1].to(model[2].weight.dtype))"
    report = trained("--formats=", setup=widen, optimizer="torch.optim.AdamW(model.parameters(), lr=1e-5)")
    assert (report["current"]["verdict"], report["plan"]["widen_to_fp32"]) == ("loses updates", True)


@pytest.mark.parametrize("fused", [True, False])
def test_a_fused_optimizer_decays_and_divides_in_fp32(trained, fused):
    report = trained("--formats=fp16", optimizer=f"torch.optim.AdamW(model.parameters(), lr=1e-2, fused={fused})")
    kinds = {each["kind"] for each in report["training"]["cautions"]}
    assert kinds & {"weight decay", "epsilon"} == (set() if fused else {"weight decay", "epsilon"})
    assert (report["training"]["verdicts"]["fp16"] == "breaks") != fused


def test_a_plan_whose_own_run_breaks_is_not_advised(trained):
    parts = {"loss": "-1e-3 * out.float().mean()", "optimizer": "torch.optim.Adam(model.parameters(), lr=3.0)"}
    assert trained("--gpu=t4", **parts)["recipes"]["autocast-fp16"]["verdict"] == "within budget"
    report = trained("--gpu=t4", "--steps=40", **parts)
    assert report["training"]["curves"]["autocast-fp16"]["failure"]
    assert report["recipes"]["autocast-fp16"]["verdict"] == report["recipes"]["fp16"]["verdict"] == "unsafe"
    assert (report["plan"]["recipe"], report["plan"]["overrides"]) == ("highest", {})


def test_a_curve_that_ends_far_from_fp64s_refuses_its_recipe():
    model, x = nn.Linear(16, 1), torch.randn(64, 16)
    model.bias.data.fill_(100)
    options = {"loss": lambda y, x: (y.float() - 100 - x[:, :1] * 3).square().mean(), "formats": "bf16", "budget": 0.5}
    report = fplint.profile(
        model, x, train=True, optimizer=torch.optim.SGD(model.parameters(), 0.1), steps=60, **options
    )
    curves, recipe = report.to_dict()["training"]["curves"], report.to_dict()["recipes"]["autocast-bf16"]
    assert curves["autocast-bf16"]["losses"][-1] > 2 * curves["fp64"]["losses"][-1]
    assert (recipe["verdict"], recipe["reason"][:9], report.plan.recipe) == ("unsafe", "loss ends", "highest")


def test_a_checkpoints_optimizer_state_is_said_to_be_left_out(trained, tmp_path):
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
    state = {"model": model.state_dict(), "opt": torch.optim.AdamW(model.parameters(), lr=3e-5).state_dict()}
    torch.save(state, tmp_path / "late.pt")
    assert any(
        "is not loaded" in note and "--lr 3e-05" in note for note in trained("--formats=", "--weights=late.pt")["notes"]
    )


CHANGING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(256, 256), nn.Linear(256, 256)
    def forward(self, x):
        h = self.first(x) * (x > 0)
        return self.last(torch.sqrt(h * h + 1e-10) if {changed} else h)
def get_inputs():
    return torch.randn(16, 256)
def get_loss(output):
    return output.square().mean()
"""


def test_a_check_judges_what_the_plan_was_judged_on(profile_file, tmp_path):
    assert not profile_file(
        CHANGING.format(changed=False), "--train", "--formats=fp16", "--save-plan=plan.json"
    ).exit_code
    plan = fplint.Plan.load(tmp_path / "plan.json")
    assert (plan.recipe, plan.judged_with) == ("autocast-fp16", {"train": True})
    for changed in (False, True):
        assert profile_file(CHANGING.format(changed=changed), "--check=plan.json").exit_code == changed

    def check(changed):
        scope = {"torch": torch, "nn": nn}
        exec(CHANGING.format(changed=changed), scope)
        assert_plan_holds(
            scope["Net"](), tmp_path / "plan.json", batches=[scope["get_inputs"]()], loss=scope["get_loss"]
        )

    check(False)
    with pytest.raises(AssertionError, match="no longer holds"):
        check(True)


def test_assert_plan_holds_takes_a_calls_arguments():
    model, x = nn.Linear(256, 256), torch.randn(8, 256)
    plan = fplint.profile(model, x, formats="fp16").plan
    assert_plan_holds(model, plan, x)
    with pytest.raises(AssertionError, match="unsafe: it overflows"):
        assert_plan_holds(model, plan, 1e5 * x)
    with pytest.raises(fplint.FplintError, match="made for Linear"):
        assert_plan_holds(nn.Linear(256, 8), plan, x)


def test_a_plan_is_checked_on_the_weights_as_it_would_leave_them():
    model, x = nn.Linear(256, 256), torch.randn(8, 256)
    plan = fplint.profile(model, x, formats="tf32", budget=1e-3).plan
    model, x = model.bfloat16(), x.bfloat16()
    with pytest.raises(AssertionError, match="does not widen"):
        assert_plan_holds(model, plan, x)
    assert_plan_holds(model, fplint.profile(model, x, formats="tf32", budget=1e-3).plan, x)


def test_a_models_own_fp16_gets_a_scaler():
    model = nn.Linear(512, 512)
    model.forward = torch.autocast("cpu", torch.float16)(model.forward)
    report = fplint.profile(
        model, torch.randn(8, 512), train=True, loss=lambda y: 1e-4 * y.float().square().mean(), formats="fp16"
    )
    assert "GradScaler" in str(report)


def test_a_hand_written_step_on_16_bit_weights_loses_updates(trained):
    step = "loss.backward(); [p.data.sub_(1e-5 * p.grad) for p in model.parameters()]"
    report = trained("--formats=", setup="model.bfloat16()", optimizer="model", step=step)
    assert report["current"]["verdict"] == "loses updates"


@pytest.mark.parametrize(("steps", "verdict"), [(1, "within budget"), (256, "unsafe")])
def test_today_divides_the_loss_as_the_script_does(trained, steps, verdict):
    step = f"(loss / {steps}).backward()"
    source = LOOP.replace("optimizer.zero_grad()", "pass")
    parts = {"dtype": "float16", "mixed": True, "loss": "1e-3 * F.cross_entropy(out.float(), y)", "step": step}
    assert trained("--formats=fp16", source=source, **parts)["current"]["verdict"] == verdict


def test_a_scaler_that_raises_fails_today(trained):
    report = trained("--formats=", setup="model.half(); scaler = torch.amp.GradScaler('cpu')", step=SCALED)
    assert (report["current"]["verdict"], "unscale FP16" in report["current"]["failure"]) == ("fails", True)


def test_a_loss_that_the_model_keeps_is_followed(trained):
    keep = "lambda layer, _, y: setattr(layer, 'penalty', 50 * ((y + 300) - 300).square().mean())"
    parts = {"setup": f"model[0].register_forward_hook({keep})", "loss": "F.cross_entropy(out, y) + model[0].penalty"}
    assert trained("--formats=bf16", **parts)["recipes"]["autocast-bf16"]["error"] > 0.3
