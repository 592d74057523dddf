"""`make gpu` without a GPU: the real checks on the stand-in, and the runner on checks that misbehave."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
LACKING = ("libcst", "cattrs", "pygls", "platformdirs", "fplint_rules", "transformers", "torchao")
# Cases that take seconds, and run no line of a check that a quicker case does not.
SLOW = (
    "a_recipe_errs and not (linear or -high])",
    "-transformer-",
    "2048",
    "speed_ups and transformer",
    "holds_there and not convolution",
    "natively[cpu]",
    "split_sum and not fp16",
    "costs_little and bf16",
)


@pytest.fixture
def make_gpu(tmp_path):
    def make_gpu(args, **modules):
        """Return the finished command and its file. Each of `modules` is the text of one that it can import."""
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(dedent(text))
        output, env = tmp_path / "checks.json", {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
        command = ["make", "-s", "gpu", f"PYTHON={sys.executable}", f"ARGS=--output {output} {args}"]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, check=False)
        return done, json.loads(output.read_text()) if output.exists() else None

    return make_gpu


def functions(checks, outcome):
    return {re.search(r"::(\w+)", name)[1] for name, each in checks.items() if each["outcome"] == outcome}


def test_every_check_runs_on_the_stand_in_or_names_what_it_lacks(make_gpu):
    hidden = f"import sys; sys.modules.update(dict.fromkeys({LACKING}))"
    done, found = make_gpu(f"--stand-in -k 'not ({' or '.join(SLOW)})'", sitecustomize=hidden)
    assert done.returncode == 0, done.stdout + done.stderr
    assert found["is_gpu"] is False
    assert "No figure is from a GPU" in done.stdout
    assert "30 skipped, and so unconfirmed: transformers is not installed" in done.stdout
    assert "4 skipped, and so unconfirmed: torchao is not installed" in done.stdout

    files = set(HERE.glob("test_*.py")) - {Path(__file__)}
    written = {name for file in files for name in re.findall(r"^def (test_\w+)", file.read_text(), re.MULTILINE)}
    needy = {"test_an_architecture_errs_as_much_as_on_the_device", "test_a_scheme_errs_as_much_as_in_torchao"}
    assert functions(found["checks"], "passed") == written - needy
    timed = found["checks"]["test_watching.py::test_watching_costs_little[fp16]"]["figures"]
    assert timed["long step, watched over bare"]["within"] is None


def test_a_planted_mismatch_is_named_and_can_be_traced(make_gpu):
    plant = """
        import pytest
        from fplint.domain.schemes import IN_FP32
        from fplint.runtime.emulate import arithmetic

        @pytest.fixture(autouse=True)
        def weight_gradients_in_fp32(gpu, monkeypatch):
            device, usual = arithmetic.state.mode, arithmetic.multiply

            def multiply(op, args, kwargs, scheme, gpu, **options):
                is_planted = arithmetic.state.mode is device and "convolution_backward" in op.name() and args[10][1]
                return usual(op, args, kwargs, IN_FP32 if is_planted else scheme, gpu, **options)

            monkeypatch.setattr(arithmetic, "multiply", multiply)
    """
    # The others are the checks that need a package which the test above hides.
    cases = "[convolution-high] or DistilBertModel-bf16 or in_torchao[int8]"
    done, found = make_gpu(f"--stand-in -p plant -k '{cases}'", plant=plant)
    assert done.returncode != 0
    assert found["counts"] == {"failed": 1, "passed": 2}, done.stdout
    name, check = next(iter(found["checks"].items()))
    assert name == "test_emulation.py::test_a_recipe_errs_as_much_as_on_the_device[convolution-high]"
    assert re.fullmatch(r"backward error, emulated over device is [\d.]+, outside 0.6667 to 1.5 .*", check["reason"])
    assert done.stdout.index(check["reason"]) < done.stdout.index("passed")

    figures = check["figures"]
    assert figures["forward error, emulated over device"]["within"] is True
    assert figures["backward error, emulated over device"]["value"] > 10
    assert figures["errors by tensor"]["weight"]["device"] < 1e-5 < figures["errors by tensor"]["weight"]["emulated"]
    by_part = {label.split()[-1]: errors[0] for label, errors in figures["errors of the device's matmuls"].items()}
    assert by_part["weight"] < 1e-5 < by_part["result"]


MISBEHAVING = """
    import json, os, pathlib, platform, time
    import pytest, torch

    pytestmark = pytest.mark.gpu
    HERE = pathlib.Path(__file__).parent

    def test_raises():
        raise OSError(f"no {HERE}/x or '{pathlib.Path.home()}/y' on {platform.node()}")

    def test_poisons_the_device():
        def synchronize():
            raise RuntimeError("device-side assert triggered")
        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize

    def test_crashes():
        os._exit(11 + torch.cuda.is_initialized())

    @pytest.mark.parametrize("seconds", [600, 0])
    def test_hangs(seconds):
        time.sleep(seconds)

    def test_reads_the_file_so_far():
        checks = json.loads((HERE / "checks.json").read_text())["checks"]
        assert [each["outcome"] for each in checks.values()][-3:-1] == ["timed out", "not run"]
"""
NO_STAND_IN = "def pytest_addoption(parser): parser.addoption('--stand-in', action='store_true')"


def test_a_check_that_crashes_or_hangs_loses_no_other(make_gpu, tmp_path):
    modules = {"conftest": NO_STAND_IN, "test_toys": MISBEHAVING, "test_rotten": "import fplint.gone"}
    done, found = make_gpu(f"--stand-in --folder {tmp_path} --check-seconds 5", **modules)
    assert done.returncode != 0
    checks = {name.rpartition("test_")[2]: each for name, each in found["checks"].items()}
    assert {name: each["outcome"] for name, each in checks.items()} == {
        "rotten.py": "failed",
        "raises": "failed",
        "poisons_the_device": "passed",
        "crashes": "crashed",
        "hangs[600]": "timed out",
        "hangs[0]": "passed",
        "reads_the_file_so_far": "passed",
    }
    assert "No module named 'fplint.gone'" in checks["rotten.py"]["reason"]
    assert checks["raises"]["reason"].startswith("OSError: no <path> or '<path>' on <host>")
    assert checks["crashes"]["reason"].endswith("status 11")  # it had a new process
    for private in (str(tmp_path.parent), str(ROOT), sys.prefix, f"on {platform.node()}"):
        assert private not in json.dumps(found)


def test_the_run_stops_at_its_limit(make_gpu, tmp_path):
    # The runner's clock jumps past the limit once a check is running.
    clock = f"""
        import pathlib, time
        usual, file = time.monotonic, pathlib.Path({str(tmp_path / "checks.json")!r})
        time.monotonic = lambda: usual() + 470 * (file.exists() and '"not run": 2' not in file.read_text())
    """
    toys = "import pytest, time\npytestmark = pytest.mark.gpu\ndef test_a(): time.sleep(600)\ndef test_b(): pass"
    args = f"--stand-in --folder {tmp_path} --check-seconds 600"
    done, found = make_gpu(args, sitecustomize=clock, conftest=NO_STAND_IN, test_toys=toys)
    assert done.returncode != 0
    assert [each["outcome"] for each in found["checks"].values()] == ["timed out", "not run"]


@pytest.mark.parametrize(("hidden", "reason"), [("libcst", "sees no GPU"), ("torch", "this Python lacks torch")])
def test_it_refuses_where_no_check_can_run(make_gpu, hidden, reason):
    done, found = make_gpu("", sitecustomize=f"import sys; sys.modules[{hidden!r}] = None")
    assert (done.returncode, found) == (2, None)
    assert reason in done.stderr
