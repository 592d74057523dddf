"""A sample of the planted bugs and honest pairs of `benchmarks/compare_ports.py`."""

import importlib
from pathlib import Path

import pytest
import torch
from torch import bfloat16, float32

import fplint


@pytest.fixture
def ports(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    importlib.import_module("ports.honest")
    return importlib.import_module("ports")


@pytest.mark.parametrize(
    ("port", "name", "dtype", "said"),
    [
        ("llama", "epsilon", bfloat16, "B is A plus 9e-06"),
        ("llama", "scale", bfloat16, f"B is A times {4 / 4.004:.6g}"),
        ("llama", "keys tiled", float32, "in another order"),
        ("llama", "rotation's sign", float32, "agree at index 0"),
        ("llama", "positions doubled", bfloat16, "the constants differ"),
        ("gpt2", "mask off by one", bfloat16, f"{2 * 4 * 9} of {2 * 4 * 10 * 10} positions"),
        ("bert", "epsilon", float32, "A uses 1e-12"),
        ("vit", "scale", bfloat16, f"B is A times {0.5**0.5:.6g}"),
        ("resnet", "leaky", bfloat16, "by up to 0.01"),
    ],
)
def test_a_planted_bug_is_found_at_its_line(ports, tmp_path, port, name, dtype, said):
    (bug,) = (each for each in ports.bugs() if (each.port, each.name) == (port, name))
    planted, line = bug.plant(tmp_path)
    a, b, inputs = ports.sides(planted, (float32, dtype))
    found = fplint.compare(a, b, *inputs).to_dict()
    first = found["first"]
    assert found["verdict"] == "different"
    assert {"file": planted.__file__, "line": line, "side": "b"} in first["lines"]
    assert max(len(first[side]["lines"]) for side in "ab") <= 5
    assert said in " ".join([first["pattern"], *first["clues"]])
    assert found["rtol"] is None


def test_a_table_that_is_off_by_little_more_than_its_rounding_is_different(ports, tmp_path):
    (bug,) = (each for each in ports.bugs() if (each.port, each.name) == ("llama", "rotary base"))
    a, b, inputs = ports.sides(bug.plant(tmp_path)[0], (float32, bfloat16))
    assert fplint.compare(a, b, *inputs).verdict == "different"


@pytest.mark.parametrize(
    "title",
    [
        "llama: the port, torch.bfloat16 and torch.bfloat16",
        "llama: the port's cache, torch.bfloat16",
        "llama: eager and SDPA, torch.bfloat16",
        "gpt2: the port's gradients, torch.bfloat16",
        "bert: the port, torch.float32 and torch.float16",
        "vit: batched and single, torch.bfloat16",
        "resnet: the port, torch.float32 and torch.bfloat16",
        "resnet: autocast",
    ],
)
def test_an_honest_pair_is_proven_equal(ports, title):
    a, b, inputs, keywords = ports.honest.pairs([title.partition(":")[0]])[title](0)
    found = fplint.compare(a, b, *inputs, **keywords).to_dict()
    assert (found["verdict"], found["judged"], found["warnings"]) == ("rounding", [], [])
    assert found["fp64_gap"] < 1e-12


def test_log_probabilities_are_set_beside_what_rounding_gives(ports, tmp_path):
    def gap(a, b, ids):
        with torch.no_grad():
            x, y = (side(ids).double().log_softmax(-1)[:, :-1].gather(-1, ids[:, 1:, None]) for side in (a, b))
        return float((x - y).abs().mean())

    (bug,) = (each for each in ports.bugs() if each.name == "keys tiled")
    honest, wrong = (ports.sides(port, (float32, bfloat16)) for port in (ports.module("llama"), bug.plant(tmp_path)[0]))
    found = fplint.compare(*wrong[:2], *wrong[2]).to_dict()["log_probabilities"]
    assert found["tokens"] == 2 * 11
    assert found["observed"]["mean"] == pytest.approx(gap(*wrong[:2], *wrong[2]))
    assert found["rounding"]["mean"] == pytest.approx(gap(*honest[:2], *honest[2]), rel=0.5)
    assert found["observed"]["mean"] > 3 * found["rounding"]["mean"]
