"""The process in which `run.py` runs pytest. It sends each result at once, and names no user, host or folder."""

import os
import platform
import re
import sys
import traceback
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
_OURS = (f"{ROOT}/fplint/", f"{ROOT}/tests/gpu/test_")
_LONGEST = 4000  # characters of a reason


def work(pipe, folder, stand_in, pytest_args):
    sys.path.insert(0, str(ROOT))  # fplint need not be installed
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    if stand_in:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    if not stand_in and not torch.cuda.is_available():
        pipe.send(("refusal", f"torch {torch.__version__} sees no GPU. To use another Python: make gpu PYTHON=..."))
        return
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # pytest's own report
    args = [str(folder), "-m", "gpu", "--tb=no", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    pytest.main([*args, *(["--stand-in"] if stand_in else []), *pytest_args], [Sender(pipe, torch, stand_in)])


class Sender:
    def __init__(self, pipe, torch, stand_in):
        self.pipe, self.torch, self.stand_in = pipe, torch, stand_in
        self.results, self.unloaded = {}, {}

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if not report.passed:
            reason = report.longrepr[2] if report.skipped else report.longreprtext
            self.unloaded[name_of(collector)] = {"outcome": report.outcome, "seconds": 0, "reason": public(reason)}
        return report

    def pytest_runtestloop(self, session):
        items = {name_of(item): item for item in session.items}
        if not items and not self.unloaded:
            return True
        self.pipe.send(("collected", machine(self.torch, self.stand_in), [*self.unloaded, *items]))
        for name in self.pipe.recv():
            self.pipe.send(("started", name))
            self.results[name] = result = self.unloaded.get(name, {"outcome": "passed", "seconds": 0})
            if name in items:
                session.ihook.pytest_runtest_protocol(item=items[name], nextitem=None)
            can_go_on = self.device_works()  # it may hang too
            self.pipe.send(("finished", name, result))
            if not can_go_on:
                break
        return True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        result = self.results[name_of(item)]
        result.update(report.user_properties, seconds=round(result["seconds"] + report.duration, 2))
        if not report.passed and result["outcome"] != "failed":
            result.update(outcome=report.outcome, reason=public(reason_of(call.excinfo.value)))
        return report

    def pytest_internalerror(self, excrepr):
        print(excrepr, file=sys.stderr)

    def device_works(self):
        """After some errors every CUDA call fails, until the process ends."""
        try:
            if self.torch.cuda.is_initialized():
                self.torch.cuda.synchronize()
                self.torch.cuda.empty_cache()
        except RuntimeError:
            return False
        return True


def name_of(node):
    return node.nodeid.removeprefix("tests/gpu/")


def reason_of(error):
    if isinstance(error, pytest.skip.Exception | pytest.fail.Exception):
        return error.msg
    *callers, last = traceback.extract_tb(error.__traceback__) or [None]
    ours = [each for each in callers if each.filename.startswith(_OURS)]
    places = [f"at {each.filename}:{each.lineno} in {each.name}" for each in (*ours, last) if each]
    cause = f"\nfrom {reason_of(error.__cause__)}" if error.__cause__ else ""
    return "\n".join([f"{type(error).__name__}: {str(error)[: _LONGEST // 2]}", *places[-8:]]) + cause


def public(text):
    """Make paths relative to the checkout or to site-packages, and drop all others, and the host's name."""
    text = text.replace(str(ROOT), ".")
    if len(home := str(Path.home())) > 1:
        text = text.replace(home, "/home")  # it may hold spaces
    text = re.sub(r"[^\s'\"(=]*/(site|dist)-packages/", "", text)
    text = re.sub(r"(?<![\w.)\]])(\.\.)?/[^\s'\"):,]+", "<path>", text)
    text = re.sub(rf"(?<![\w/]){re.escape(platform.node() or 'localhost')}(?![\w/])", "<host>", text)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]} ... {text[-_LONGEST // 2 :]}"


def machine(torch, stand_in):
    import fplint

    versions = {"fplint": fplint.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in ("triton", "torchao", "transformers"):
        versions[name] = next((each.version for each in metadata.distributions(name=name)), None)
    if stand_in:
        return {"is_gpu": False, "device": "a CPU that stands in for a GPU", "versions": versions}
    versions |= {"cuda": torch.version.cuda, "hip": torch.version.hip, "cudnn": torch.backends.cudnn.version()}
    switches = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG")
    return {
        "is_gpu": True,
        "device": torch.cuda.get_device_name(),
        "capability": torch.cuda.get_device_capability(),
        "versions": versions,
        "environment": {name: os.environ[name] for name in switches if name in os.environ},
    }
