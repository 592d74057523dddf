"""What findings say and offer, where that depends on the program."""

import pytest
import torch

SCRIPT = """\
import gpytorch, helpers, torch
from torch import linalg
model = torch.nn.Linear(4, 4).cuda()
features = model(torch.randn(4, 4))
kernel = features @ features.T
{}.sum().backward()
"""


@pytest.mark.parametrize(
    ("loss", "is_fixed"),
    [
        ("kernel", True),
        ("linalg.norm(kernel)", True),
        ("helpers.solve(kernel)", True),
        ("linalg.cholesky(kernel)", False),
        ("kernel.inverse()", False),
        ("gpytorch.inv_quad(kernel, features)", False),
    ],
)
def test_tf32_is_not_switched_on_for_a_solver(lint, loss, is_fixed):
    [finding] = lint(SCRIPT.format(loss))
    assert finding.code == "FP101"
    assert (finding.fix is not None) == is_fixed
    assert ("factorises" in finding.help) != is_fixed


@pytest.mark.parametrize("fused", [False, True])
def test_what_adam_is_said_to_do_to_float16_weights_happens(lint, fused):
    text = "import torch\nweight = torch.nn.Parameter(torch.ones(1).half())\n"
    text += f"optimizer = torch.optim.Adam([weight], lr=1e-3, fused={fused})\n"
    text += "for _ in range(50):\n    weight.grad = torch.full_like(weight, 1e-3)\n    optimizer.step()\n"
    [finding], namespace = lint(text), {}
    exec(text, namespace)
    moved = 1 - namespace["weight"].item()  # 50 steps of 1e-3 should make it 0.05
    assert ("NaN" in finding.message) == (not torch.tensor(moved).isfinite()) == (not fused)
    assert ("too large" in finding.message) == (0.1 < moved < 1) == fused


@pytest.mark.parametrize(("optim", "effect"), [("", "too large"), ("optim='adamw_torch'", "NaN")])
def test_the_trainer_is_fused_by_default(lint, optim, effect):
    text = "from transformers import AutoModel, Trainer, TrainingArguments\n"
    text += f"Trainer(AutoModel.from_pretrained('base', dtype='float16'), TrainingArguments({optim})).train()\n"
    [finding] = lint(text)
    assert finding.code == "FP202"
    assert finding.message.endswith(effect)


def test_the_advice_for_an_inverse_softplus_is_right_at_both_ends(lint):
    [finding] = lint("import torch\ndef inverse(x):\n    return torch.log(torch.exp(x) - 1)\n")
    assert (finding.code, finding.fix) == ("FP503", None)
    x, formula = torch.tensor([1e-8, 1.0, 100.0]), finding.help.removeprefix("use ")
    torch.testing.assert_close(torch.nn.functional.softplus(eval(formula)), x, rtol=1e-5, atol=0)
    assert lint(f"import torch\ndef inverse(x):\n    return {formula}\n") == []
