import json

import pytest
import torch
from click.testing import CliRunner

from fplint.cli import main
from fplint.domain.formats import BF16, FP16
from fplint.domain.updates import ErrorCorrection
from fplint.numerics.rounding import dtype_of
from fplint.numerics.updates import schemes

STEPS = (1e-4, 2e-5, 1e-5)


def updates(*options, status=0):
    result = CliRunner().invoke(main, ["updates", *map(str, options)])
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "json" in options else " ".join(result.output.split())


def equal_steps(scheme):
    """Progress from 1.25 in 2,000 steps of each size, and the share of corrections clamped."""
    generator, update = torch.Generator().manual_seed(0), torch.tensor(STEPS)[:, None]
    state, clamped = scheme.start(torch.full((3, 256), 1.25)), 0
    for _ in range(2000):
        state = scheme.step(state, update, generator)
        clamped += state.clamped / 2000
    return ((scheme.value(state) - 1.25) / (2000 * update)).mean(1).tolist(), clamped


@pytest.mark.parametrize(
    ("correction", "expected", "clamps"),
    [
        (ErrorCorrection(0.5, "stochastic", "nearest"), [0.02, 0.10, 0.18], True),
        (ErrorCorrection(1, "stochastic", "nearest"), [1.23, 0, 0], False),
        (ErrorCorrection(0.5, "nearest", "nearest"), [0.92, 1.54, 0], False),
        (ErrorCorrection(), [1, 1, 1], False),
    ],
)
def test_error_correction(correction, expected, clamps):
    progress, clamped = equal_steps(schemes(BF16, correction)["ecc"])
    assert progress == pytest.approx(expected, abs=0.03)
    assert 0.32 < clamped < 0.49 if clamps else clamped == 0


@pytest.mark.parametrize(
    ("name", "expected"), [("nearest", [0, 0, 0]), ("master", [1, 1, 1]), ("kahan", [1.03, 0.88, 0.2])]
)
def test_the_other_schemes(name, expected):
    assert equal_steps(schemes(BF16)[name])[0] == pytest.approx(expected, abs=0.03)


def test_fp16_loses_steps_below_a_2048th_to_a_4096th_of_the_weight():
    scheme = schemes(FP16)["nearest"]
    state = scheme.start(torch.arange(1024, 2048) / 1024)
    lost = [scheme.step(state, state.weight / share, None).weight == state.weight for share in (2047, 3000, 4096)]
    assert [int(mask.sum()) for mask in lost] == [0, pytest.approx(1500 - 1024, abs=1), 1024]


@pytest.mark.parametrize("fmt", [BF16, FP16], ids=["bf16", "fp16"])
def test_nearest_and_master_are_what_torch_does(fmt):
    generator = torch.Generator().manual_seed(0)
    narrow = torch.randn(8, 100, generator=generator).to(dtype_of(fmt))
    wide, nearest, master = narrow.float(), schemes(fmt)["nearest"], schemes(fmt)["master"]
    first, second = nearest.start(narrow), master.start(narrow)
    for update in torch.randn(20, 8, 100, generator=generator) * 1e-3:
        narrow += update
        wide += update
        first, second = nearest.step(first, update, generator), master.step(second, update, generator)
    assert first.weight.equal(narrow.float())
    assert master.value(second).equal(wide)


def test_json():
    found = updates("--step", -2e-5, "--weight", -1.25, "--output-format", "json")
    assert (found["schema"], found["spacing"]) == (1, 2**-7)
    assert [scheme["bytes"] for scheme in found["schemes"].values()] == [2, 6, 4, 2, 3]
    progress = {name: scheme["progress"] for name, scheme in found["schemes"].items()}
    assert progress == pytest.approx({"nearest": 0, "master": 1, "kahan": 0.88, "stochastic": 1, "ecc": 1}, abs=0.03)
    assert found["schemes"]["kahan"]["noisy"]["progress"] == pytest.approx(1, abs=0.03)
    # Each of 2,000 steps moves one spacing with probability 2e-5 / spacing.
    assert found["schemes"]["stochastic"]["noise"] == pytest.approx((2000 * 2e-5 * 2**-7) ** 0.5, rel=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "a step of 0.0001 is lost: it must exceed 0.00391"),
        (("--weight", 1, "--step", -1e-4), "it must exceed 0.00195"),
        (("--format", "fp16", "--step", 2**-10), "No other scheme is needed"),
        (("--ecc-outer", "stochastic", "--step", 1e-3), "The correction was clamped"),
        (("--ecc-inner", "nearest", "--step", 1e-5), "Use --ecc-inner stochastic"),
    ],
)
def test_text(options, words):
    text = updates("--steps", 50, *options)
    assert words in text
    assert "(* held, . intended)" in text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--step", 0), "step is zero"),
        (("--weight", "nan"), "must be finite"),
        (("--format", "fp16", "--weight", 7e4), "overflow fp16"),
        (("--format", "tf32"), "bf16 or fp16"),
        (("--ecc-range", 2), "0.5 or 1"),
        (("--steps", 10**9), "not in the range"),
    ],
)
def test_bad_options(options, words):
    assert words in updates(*options, status=2)
