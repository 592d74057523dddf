"""The lines to paste, run on the model as its owner holds it, give the error that the report shows."""

import copy

import pytest
import torch
from torch import nn

import fplint
from fplint.report.profile import snippets


def network(kind):
    torch.manual_seed(1)
    layers = [nn.Linear(128, 128) for _ in range(4)]
    if kind == "overflows":
        layers[1].weight.data *= 2e5
    if kind == "cancels":  # the signal rides on an offset that the next layer removes
        layers[1].bias.data += 3000
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.LayerNorm(128), nn.GELU())))


def pasted(report):
    if "Keep what you run today" in str(report):  # there is nothing to paste, but the plan's lines must still be right
        return "\n".join(snippets.code(report._profile))
    after_plan = str(report).split("\n\n")[2]
    assert after_plan.startswith("    ")
    return "\n".join(line[4:] for line in after_plan.splitlines())


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options", "sign"),
    [
        ("plain", {"budget": 1e-5}, '"highest"'),
        ("plain", {"formats": "tf32"}, '"high"'),
        ("plain", {"formats": "fp16"}, "to(torch.float16)"),
        ("plain", {"formats": "bf16", "budget": 4e-2}, "to(torch.bfloat16)"),
        ("own cast", {"formats": "fp16"}, "torch.autocast"),
        ("overflows", {"formats": "tf32,fp16"}, "fplint.apply"),
        ("cancels", {"budget": 1e-6}, "model.double()"),
    ],
)
def test_inference(relative, stored, kind, options, sign):
    model, x = network(kind).to(stored), torch.randn(16, 128).to(stored)
    if kind == "own cast":  # a cast model cannot run
        model[0].register_forward_pre_hook(
            lambda layer, args: (args[0].to(torch.promote_types(args[0].dtype, torch.float32)),)
        )
    exact = copy.deepcopy(model).double()(x.double())
    report = fplint.profile(model, x, **options)
    code = pasted(report)
    assert sign in code
    before, _, region = code.partition("with torch")
    scope = {"torch": torch, "model": model}
    with fplint.emulate("highest"):
        exec(before, scope)
        scope["inputs"] = [x.to(model[0].weight.dtype) if "inputs likewise" in code else x]
        exec(f"with torch{region}" if region else "output = model(*inputs)", scope)
    shown = report.plan.error if report.plan.meets_budget else report.to_dict()["fp64"]["error"]
    assert relative(scope["output"], exact) == pytest.approx(shown, rel=0.1, abs=3e-7 if "highest" in sign else 1e-11)


@pytest.mark.parametrize("options", [{"formats": "tf32"}, {"formats": "tf32,fp16"}])
def test_a_saved_plan_widens_a_16_bit_model_itself(relative, tmp_path, options):
    model, x = network("overflows").bfloat16(), torch.randn(16, 128).bfloat16()
    exact = copy.deepcopy(model).double()(x.double())
    plan = fplint.profile(model, x, **options).plan
    plan.save(tmp_path / "plan.json")
    with fplint.emulate("highest"):
        assert relative(fplint.apply(model, tmp_path / "plan.json")(x), exact) == pytest.approx(plan.error, rel=0.1)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "formats", "sign"),
    [
        ("plain", "tf32", '"high"'),
        ("plain", "bf16", "torch.bfloat16"),
        ("plain", "fp16", "GradScaler"),
        ("overflows", "fp16", "fplint.apply"),
    ],
)
def test_training(relative, stored, kind, formats, sign):
    def gradient(model):
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    def loss_fn(output, targets):
        return nn.functional.cross_entropy(output, targets)

    model, x, targets = network(kind).to(stored), torch.randn(16, 128).to(stored), torch.arange(16)
    wide = copy.deepcopy(model).double()
    loss_fn(wide(x.double()), targets).backward()
    report = fplint.profile(model, x, train=True, loss=lambda output: loss_fn(output, targets), formats=formats)
    code = pasted(report).replace('GradScaler("cuda"', 'GradScaler("cpu"')
    assert sign in code
    assert not ("fplint.apply" in code and "torch.autocast" in code)
    scope = {"torch": torch, "model": model, "loss_fn": loss_fn, "targets": targets}
    scope |= {"inputs": [x.float()], "optimizer": torch.optim.SGD(model.parameters(), lr=0)}
    with fplint.emulate("highest"):
        exec(code if "backward" in code else f"{code}\nloss_fn(model(*inputs), targets).backward()", scope)
    assert relative(gradient(model), gradient(wide)) == pytest.approx(report.plan.error, rel=0.1)
