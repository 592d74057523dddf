"""What the default report says to a newcomer, and what it leaves out."""

import re

import pytest
import torch
from torch import nn

import fplint
from fplint.domain.wording import listed, some
from fplint.report.table import table

SCRIPT = """
model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256)){cast}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for _ in range(9):
    (model(torch.randn(16, 256){cast}) * {factor}).square().mean().backward()
    optimizer.step()
"""
GAN = """
generator, critic = nn.Sequential(nn.Linear(16, 32)), nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.Adam(generator.parameters())
for _ in range(9):
    critic(generator(torch.randn(8, 16))).mean().backward()
    optimizer.step()
"""


def flat(text):
    return " ".join(str(text).split())


def test_the_answers_come_in_order_and_explain_tf32(profile_file):
    text = flat(profile_file(SCRIPT.format(cast="", factor=1), "--budget", "5e-4", "--formats", "tf32").stdout)
    parts = (
        "What you run today, FP32, is accurate",
        "Use TF32 (FP32 with",
        'precision("high")',
        "the budget allows 0.05%",
    )
    assert [text.index(part) for part in parts] == sorted(map(text.index, parts))


def test_formats_that_are_neither_run_nor_advised_need_asking_for(profile_file):
    script = SCRIPT.format(cast="", factor=1)
    text = flat(profile_file(script, "--train").stdout)
    assert "Use autocast-bf16" in text
    assert not re.search("fp16|TF32|pure|stall", text)
    assert "Does it need a loss scale? No" in text
    assert "Does it keep its updates? Yes" in text
    assert "pure fp16" in profile_file(script, "--train", "--verbose").stdout


def test_a_plan_in_fp16_says_that_it_needs_a_loss_scale(profile_file):
    text = flat(profile_file(SCRIPT.format(cast="", factor=1e-2), "--train", "--gpu", "t4", "--steps", "4").stdout)
    assert "Does it train? Yes: after 4 real steps" in text
    assert re.search(r"loss scale\? Yes: .* Without it, \S+% of the gradient rounds to zero", text)


def test_16_bit_weights_that_are_trained_today_get_their_reasons(profile_file):
    text = flat(profile_file(SCRIPT.format(cast=".bfloat16()", factor=1), "--train").stdout)
    assert "What you run today, bf16 weights, loses updates" in text
    assert "the optimizer never forgets old gradients" in text


def test_a_format_that_was_asked_for_and_is_not_used_gets_its_reason():
    torch.manual_seed(0)
    formats = "tf32,bf16,fp16,int4-weights,nvfp4"
    text = flat(fplint.profile(nn.Linear(500, 500), torch.randn(64, 500), formats=formats, budget=1e-3))
    assert "Use pure fp16" in text
    for reason in (
        "): it would be no faster",
        "Not bf16: it is off by 0.",
        "weights: no layer",
        "nvfp4: the A100 lacks",
    ):
        assert reason in text


def test_the_largest_value_has_a_hazard_though_an_earlier_one_came_close_first():
    def model(x):
        high = x * 20_000
        return high + high

    report = fplint.profile(model, torch.ones(8), formats="fp16")
    assert sorted(hazard.value for hazard in report.hazards) == [20_000, 40_000]


def test_a_critic_in_the_loss_is_not_the_models_root(profile_file):
    text = profile_file(GAN, "--train", "--model", "generator", "--verbose", "--budget", "2e-3").stdout
    assert "  (the loss) " in text
    assert "(root)" not in text
    assert '"(the loss)"' not in text


@pytest.mark.parametrize("prefixes", [("swin.encoder.layers.0", "swin.encoder.layers.1"), ("encoder.0", "decoder.0")])
def test_shortened_names_stay_apart(prefixes):
    first, second = table([[f"{prefix}.downsample.reduction", "x" * 60] for prefix in prefixes], "<<", 80)
    assert first != second


def test_a_long_list_of_names_counts_the_rest():
    assert [some(names) for names in ("", "abc", "abcde")] == ["", "a, b, c", "a, b, c and 2 more"]
    assert [listed(names, most=3) for names in ("", "aa", "abc", "abcd")] == ["", "a", "a, b and c", "a, b and 2 more"]


IN_FP16 = """
model = nn.Sequential(nn.Linear({width}, {width}), nn.GELU(), nn.LayerNorm({width}), nn.Linear({width}, 8))
scaler = torch.amp.GradScaler(enabled={scaled})
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(9):
    with torch.autocast("cuda", torch.float16):
        loss = nn.functional.cross_entropy(model(torch.randn(64, {width})), torch.arange(64) % 8) * 1e-4
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
"""


def test_the_answers_are_about_today_where_that_is_the_advice(profile_file):
    script = IN_FP16.format(scaled=True, width=32)
    text = flat(profile_file(script, "--train", "--gpu", "t4", "--steps", "3", "--verbose").stdout)
    assert "Keep what you run today" in text
    assert "loss scale? Yes" in text
    assert "take out your own autocast" not in text


def test_a_missing_scaler_is_named(profile_file):
    script = IN_FP16.format(scaled=False, width=1024)
    assert "autocast-fp16, and add a GradScaler" in flat(profile_file(script, "--train", "--gpu", "t4").stdout)


def test_a_run_that_diverges_in_fp64_too_does_not_train(profile_file):
    script = SCRIPT.format(cast="", factor=1)
    assert "Does it train? No" in profile_file(script, "--train", "--lr", "3", "--steps", "3").stdout


def test_convolutions_are_said_to_use_tf32_by_default():
    text = flat(fplint.profile(nn.Conv2d(16, 16, 3), torch.randn(2, 16, 8, 8), budget=1e-5))
    assert "switch off TF32 (FP32 with faster, less exact matmuls) in 1 layer" in text


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_random_input_takes_the_dtype_that_the_model_needs(profile_file, dtype):
    result = profile_file(f"def get_model(): return nn.Linear(8, 8).to(torch.{dtype})", "--input", "4x8")
    assert (result.exit_code, "fails to run" in result.stdout) == (0, False)
