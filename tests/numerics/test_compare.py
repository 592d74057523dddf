import json
import math
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner

from fplint.cli import main
from fplint.compare import distance
from fplint.compare.results import compare
from fplint.domain.formats import BF16, E4M3, FP32, TF32
from fplint.numerics import fp32_dot, tensor_core_dot
from fplint.numerics.rounding import round_scaled, round_to


def operands(sample=torch.randn, terms=512):
    generator = torch.Generator().manual_seed(0)
    return sample(48, terms, generator=generator), sample(40, terms, generator=generator)


def changed(x, index, value):
    x = x.clone()
    x[index] = value
    return x


@pytest.fixture
def y():
    a, b = operands()
    return a @ b.T


@pytest.fixture
def run(tmp_path):
    def run(a, b, *options, status):
        for name, value in (("a.pt", a), ("b.pt", b)):
            torch.save(value, tmp_path / name)
        result = CliRunner().invoke(main, ["compare", str(tmp_path / "a.pt"), str(tmp_path / "b.pt"), *options])
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "json" in options else " ".join(result.output.split())

    return run


HONEST = {
    "fma": ("fp32", lambda a, b: fp32_dot(a[:, None], b)),
    "fp64": ("fp32", lambda a, b: a.double() @ b.double().T),
    "tf32": ("tf32", lambda a, b: tensor_core_dot(a[:, None], b, gpu="a100", fmt="tf32")),
    "truncated": ("tf32", lambda a, b: round_to(a, TF32, "truncate") @ round_to(b, TF32, "truncate").T),
    "bf16 operands": ("bf16", lambda a, b: round_to(a, BF16) @ round_to(b, BF16).T),
    "bf16 saved as fp32": ("bf16", lambda a, b: (a.bfloat16() @ b.bfloat16().T).float()),
    "fp16": ("fp16", lambda a, b: a.half() @ b.half().T),
}
BUGS = {
    "dropped term": ("term", lambda a, b: a[:, 1:] @ b[:, 1:].T),
    "wrong element": ("1 element is far worse", lambda a, b: changed(a @ b.T, (3, 4), a[3] @ b[4] + 0.5)),
    "transposed tile": ("12 elements", lambda a, b: changed(a @ b.T, (slice(4), slice(4)), b[:4] @ a[:4].T)),
    "scale": ("times 1.001", lambda a, b: (a * 1.001) @ b.T),
    "shift": ("plus a constant", lambda a, b: a @ b.T + 0.05),
    "other data": ("too large", lambda a, b: a.flip(0) @ b.T),
}


@pytest.mark.parametrize("sample", [torch.randn, torch.rand])
@pytest.mark.parametrize("name", HONEST)
def test_honest_differences_name_their_format_and_a_tolerance_that_passes(name, sample):
    (a, b), (fmt, other) = operands(sample), HONEST[name]
    result = compare(a @ b.T, other(a, b))
    assert (result.verdict, result.explained_by.name) == ("rounding", fmt)
    assert result.only_if == (fmt if fmt in ("tf32", "bf16") else None)
    if result.only_if:
        assert result.tolerance is None
        assert compare(a @ b.T, other(a, b), formats=[FP32]).verdict == "different"
        result = compare(a @ b.T, other(a, b), formats=[result.explained_by])
    x, y, tolerance = (a @ b.T).double(), other(a, b).double(), result.tolerance
    assert all(torch.allclose(*pair, tolerance.rtol, tolerance.atol) for pair in [(x, y), (y, x)])
    assert not torch.allclose(x, y, tolerance.rtol / 100, tolerance.atol / 100)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("sample", [torch.randn, torch.rand])
@pytest.mark.parametrize("name", BUGS)
def test_bugs_are_named(name, sample, scale):
    (a, b), (words, other) = operands(sample), BUGS[name]
    result = compare(other(a, b) * scale, fp32_dot(a[:, None], b) * scale)
    assert (result.verdict, result.tolerance) == ("different", None)
    assert words in result.entries[0].reason


def test_fp8_is_blamed_only_when_named_or_stored(y):
    a, b = (round_scaled(x, E4M3) for x in operands())
    assert compare(y, a @ b.T).verdict == "different"
    assert compare(y, a @ b.T, formats=[E4M3]).explained_by == E4M3
    assert compare(y, y.to(torch.float8_e4m3fn)).explained_by == E4M3
    assert compare(y, y.to(torch.float8_e4m3fn).float()).verdict == "different"


def test_formats_can_rule_lower_precision_out(y):
    assert compare(y, round_to(y, TF32), formats=[FP32]).verdict == "different"


def test_a_declared_format_may_have_run_through_a_deep_model(y):
    noisy = y + 0.05 * y.std() * torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    assert "add --formats bf16" in compare(y, noisy).entries[0].reason
    assert compare(y, noisy, formats=[BF16]).explained_by == BF16
    assert compare(y, y * 1.001, formats=[BF16]).verdict == "different"


def test_a_gradient_that_is_exactly_zero_is_only_noise(y):
    def gradients(dtype):
        x, bias = y.to(dtype, copy=True).requires_grad_(), torch.zeros(48, 1, dtype=dtype, requires_grad=True)
        ((x / 20 + bias).softmax(1) * x.detach().flip(0)).sum().backward()
        return {"x": x.grad.chunk(3), "bias": bias.grad}

    a, b = gradients(torch.float32), gradients(torch.float64)
    assert compare(a["bias"], b["bias"]).verdict == "different"
    assert compare(a, b).verdict == "rounding"
    assert compare(a | {"bias": y[:, :1] * 1e-5}, b).verdict == "different"


def test_more_terms_allow_more_fp32_error(y):
    noisy = y + 6e-5 * y.std() * torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    assert [compare(y, noisy, terms=terms, formats=[]).verdict for terms in (64, 10**6)] == ["different", "rounding"]


def test_mask_values_hide_nothing(y):
    masked = changed(y, (slice(None), slice(30, None)), -1e9)
    assert compare(masked, masked.bfloat16()).verdict == "rounding"
    assert compare(masked, changed(masked, (0, 0), 7.0)).verdict == "different"


def test_small_whole_numbers_are_not_taken_for_bf16():
    x = torch.arange(100.0)
    assert compare(x, x * 1.001).verdict == "different"


def test_a_large_tensor_is_judged_in_slices(y, monkeypatch):
    wrong = changed(y * (1 + 2**-23), (40, 7), 1e3)
    whole = compare(y, wrong).entries[0]
    monkeypatch.setattr(distance, "_PIECE_ELEMENTS", 500)
    sliced = compare(y, wrong).entries[0]
    assert [element.index for element in sliced.distance.worst] == [(40, 7)]
    assert sliced.distance.relative == pytest.approx(whole.distance.relative)


def test_distances_match_numpy(run):
    a = np.linspace(1, 1.9, 100, dtype=np.float32)
    b = changed(torch.from_numpy(a), 17, float(a[17] + 3 * np.spacing(a[17])))
    found = run(a, b, "--output-format", "json", status=0)
    assert (found["schema"], found["verdict"], found["explained_by"]) == (1, "rounding", "fp32")
    measured = found["entries"][0]["distance"]
    assert (measured["unequal"], measured["largest_ulps"], measured["worst"][0]["index"]) == (1, 3, [17])
    assert measured["relative"] == pytest.approx(np.linalg.norm(a - b.numpy()) / np.linalg.norm(b.numpy()))


def test_text_shows_bias_assumptions_and_a_tolerance(run):
    a, b = operands()
    pair = HONEST["truncated"][1](a, b), a @ b.T
    assert "not FP8" in run(*pair, status=0)
    text = run(*pair, "--formats", "tf32", status=0)
    for words in ("rounding (tf32): ", "A is smaller than B", "ULPs", "rtol=", "assumed"):
        assert words in text


def test_rounding_that_needs_an_unstated_format_says_so_and_offers_no_tolerance(run):
    a, b = operands()
    pair = a @ b.T, HONEST["tf32"][1](a, b)
    text = run(*pair, status=0)
    assert text.startswith("rounding (tf32) only if tf32 was used, and otherwise a bug")
    assert "rtol" not in text
    found = run(*pair, "--output-format", "json", status=0)
    for part in (found, found["entries"][0]):
        assert (part["verdict"], part["only_if"], part["rtol"], part["atol"]) == ("rounding", "tf32", None, None)
    assert run(*pair, "--formats", "tf32", "--output-format", "json", status=0)["only_if"] is None


@pytest.mark.parametrize("noise", [1e-6, 2e-5, 4e-5, 1e-4, 3e-3])
def test_the_condition_is_given_exactly_when_fp32_alone_is_refused(y, noise):
    noisy = y + noise * y.std() * torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    result = compare(y, noisy)
    assert result.verdict == "rounding"
    assert (result.only_if is not None) == (compare(y, noisy, formats=[FP32]).verdict == "different")


def test_one_conditional_entry_makes_the_whole_conditional_unless_another_differs(y):
    a, b = {"stored": y, "hidden": y}, {"stored": y.bfloat16(), "hidden": HONEST["tf32"][1](*operands())}
    result = compare(a, b)
    assert (result.only_if, result.entries[0].name, result.tolerance) == ("tf32", "hidden", None)
    assert compare(a | {"step": 1}, b | {"step": 2}).only_if is None


def test_fp64_files_need_fp32_to_have_been_used_but_python_floats_do_not(y):
    exact = y.double() / 3
    assert compare(exact, (y / 3).double()).only_if == "fp32"
    assert compare({"y": y, "loss": exact[0, 0].item()}, {"y": y, "loss": (y / 3)[0, 0].item()}).only_if is None
    losses = exact[0].tolist(), exact[0].bfloat16().tolist()
    assert compare({"y": y, "loss": losses[0]}, {"y": y.bfloat16(), "loss": losses[1]}).only_if is None


def test_a_difference_called_too_large_is_shown_above_its_limit():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(64, 64, generator=generator)
    x[:4] *= 100
    noisy = x + 0.1 * torch.randn(64, 64, generator=generator)
    entry = compare(x, noisy).entries[0]
    level, limit = map(float, re.findall(r"\d\.\de-\d\d", entry.reason))
    assert (x - noisy).norm() / noisy.norm() < limit < level
    assert "largest values dominate" in entry.reason


def test_a_change_of_dtype_is_reported(run, y):
    saved = {"master": y, "count": torch.ones(3), "lr": 0.1}
    resumed = {"master": y.bfloat16(), "count": torch.ones(3).bfloat16(), "lr": 0.1}
    text = run(saved, resumed, status=0)
    assert "changes from float32 in A to bfloat16 in B: master, count" in text
    assert "B is exactly A cast to bfloat16" in text
    entries = run(saved, resumed, "--output-format", "json", status=0)["entries"]
    assert [entry["dtypes"] for entry in entries] == [{"a": "float32", "b": "bfloat16"}] * 2 + [None]


def test_an_adapter_that_was_never_merged_is_not_rounding():
    generator = torch.Generator().manual_seed(0)
    base = (torch.randn(128, 128, generator=generator) / 20).bfloat16()
    merged = base + 1e-5 * torch.randn(128, 8, generator=generator) @ torch.randn(8, 128, generator=generator)
    result = compare(base, merged)
    assert result.verdict == "different"
    assert "low rank" in result.entries[0].reason
    assert "merged adapter" in compare(merged.bfloat16(), merged).entries[0].reason
    for honest in (merged[:2].repeat(64, 1), torch.cat([base[:120].float(), merged[120:]])):
        assert compare(honest.bfloat16(), honest).verdict == "rounding"


def test_reference_says_which_side_is_closer(run, tmp_path, y):
    a, b = operands()
    np.save(tmp_path / "exact.npy", (a.double() @ b.double().T).numpy())
    reference = ("--reference", str(tmp_path / "exact.npy"))
    assert "B is closer" in run(y.half(), y, *reference, status=0)
    assert run(y, y.half(), *reference, "--output-format", "json", status=0)["closer"] == "a"
    assert "has shape (48, 40)" in run(y[1:], y[1:], *reference, status=2)


def test_nested_results_report_the_worst_entry(run, y):
    a = {"model": {"layers": [y, y]}, "step": 3, "name": "run", "loss": 0.25}
    b = a | {"model": {"layers": [y.half(), y * 1.01]}}
    assert "1 different, 1 rounding, 3 identical" in run(a, b, status=1)
    assert run(a, b, "--output-format", "json", status=1)["entries"][0]["name"] == "model.layers[1]"


def test_files_of_different_kinds(tmp_path, y):
    np.save(tmp_path / "a.npy", y.numpy())
    safetensors.torch.save_file({"logits": y}, tmp_path / "b.safetensors")
    result = CliRunner().invoke(main, ["compare", str(tmp_path / "a.npy"), str(tmp_path / "b.safetensors")])
    assert (result.exit_code, result.output) == (0, "identical: every element is equal.\n")


T = torch.tensor


@pytest.mark.parametrize(
    ("a", "b", "status", "words"),
    [
        (T([math.nan, math.inf, 0.0]), T([math.nan, math.inf, -0.0]), 0, "both are NaN in the same 1 of 3"),
        (T([math.nan, -math.inf, 1.0]), T([math.nan, -math.inf, 1 + 2**-23]), 0, "rounding (fp32)"),
        (T([math.nan, 1.0]), T([2.0, 1.0]), 1, "A has NaN or infinity"),
        (T([math.inf]), T([-math.inf]), 1, "inf against -inf"),
        (T([7e4]), T([7e4]).half(), 1, "That is overflow"),
        (torch.zeros(0, 3), torch.zeros(0, 3), 0, "both are empty"),
        (torch.zeros(2, 3), torch.zeros(3, 2), 1, "shapes differ"),
        (torch.zeros(50), torch.ones(50), 1, "too large"),
        (T(1.0), T(1.0000001), 0, "rounding (fp32)"),
        (T(1.0), T(1.1), 1, "different"),
        (T([2**60]), T([2**60 + 1]), 1, "integers"),
        (T([True, False]), T([True, True]), 1, "integers"),
        (T([1, 2]), T([1.0, 2.0]), 0, "identical"),
        (T([1 + 2j]), T([1 + 2.0000002j]), 0, "rounding"),
        (torch.eye(3).to_sparse(), torch.eye(3), 0, "identical"),
        (T([1e300, 1e-300], dtype=torch.float64), T([1e300 * (1 + 2**-52), 0], dtype=torch.float64), 0, "fp64"),
        ({"x": T(1), "y": T(1)}, {"x": T(1), "z": T(1)}, 1, "only in B"),
        ({"x": T(1), "y": "adam"}, {"x": T(1), "y": "sgd"}, 1, "'adam' in A and 'sgd' in B"),
        ({"x": T(1), "y": T(1)}, {"module.x": T(1), "module.y": T(1)}, 2, "no key in common"),
        ({"a.b": T(1), "a": {"b": T(2)}}, T(1), 2, "two entries"),
        ("text", T(1), 2, "A holds no tensor"),
    ],
)
def test_odd_inputs(run, a, b, status, words):
    assert words in run(a, b, status=status)
    if status != 2:
        assert "NaN," not in json.dumps(run(a, b, "--output-format", "json", status=status))
