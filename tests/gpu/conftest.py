"""What every hardware check is given: a GPU or the CPU in its place, and a record of its figures."""

import math
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch

from fplint.ops.flags import saved_flags
from fplint.profiler.options import local_card, local_gpu
from fplint.runtime.emulate import emulate
from fplint.targets.process.cuda import cuda_on_cpu

FLOOR = 3e-6  # under this, FP32's order of summation decides an error, and that is not emulated


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="run the GPU checks on the CPU, under emulation")


@pytest.fixture
def stand_in(request):
    return request.config.getoption("stand_in", False)


@pytest.fixture
def gpu(stand_in):
    """The device's entry in the table of GPUs."""
    if not stand_in and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    torch.manual_seed(0)
    with cpu_as_h100() if stand_in else nullcontext(), saved_flags():
        yield local_card(local_gpu())


@pytest.fixture
def needs(gpu):
    """Skips the check unless the GPU multiplies in these schemes."""

    def needs(*schemes):
        if lacking := [scheme.name for scheme in schemes if not scheme.runs_on(gpu)]:
            pytest.skip(f"the {gpu.label} has no {lacking[0]}")

    return needs


@contextmanager
def cpu_as_h100():
    """Send CUDA code to the CPU and emulate its rounding. fplint is not told, and so takes its own CUDA branches."""

    def is_available():
        caller = sys._getframe(1).f_globals["__name__"]
        return caller.startswith("fplint.")

    def mm(a, b, out_dtype=None):  # only CUDA takes `out_dtype`
        return a.to(out_dtype or a.dtype) @ b.to(out_dtype or b.dtype)

    def scaled_mm(a, b, scale_a, scale_b, out_dtype, **_):  # an older torch has no scales for rows on the CPU
        return (a.double() @ b.double() * scale_a * scale_b).to(out_dtype)

    with cuda_on_cpu(), emulate("highest", "h100"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", is_available)
        patch.setattr(torch.cuda, "get_device_name", lambda: "CPU as an H100")
        patch.setattr("fplint.targets.process.cuda._really_available", lambda: True)
        patch.setattr(torch, "mm", mm)
        patch.setattr(torch, "_scaled_mm", scaled_mm)
        patch.setattr(torch, "compile", lambda model, **_: model)  # emulation runs nothing compiled
        patch.setattr("fplint.profiler.measure.native._LONG_ENOUGH", 0.005)
        yield


class Figures:
    """Holds a check's figures. One outside its limits fails the check once it has ended, so that none is lost."""

    def __init__(self, stand_in):
        self.values, self.misses, self._stand_in = {}, [], stand_in

    def note(self, name, value):
        self.values[name] = _plain(value)

    def expect(self, name, value, low, high, *, hardware_only=False):
        """Record a figure that must be within these limits. A time or a kernel's bits mean nothing on the stand-in."""
        within = None if hardware_only and self._stand_in else bool(low <= value <= high)
        self.note(name, {"value": value, "low": low, "high": high, "within": within})
        if within is False:
            self.misses.append(f"{name} is {value:.4g}, outside {low:.4g} to {high:.4g}")

    def errors(self, emulated, measured, exact):
        """Return both relative errors, and the distance between the results, which is small if they round alike."""
        emulated, measured, exact = (each.detach().cpu().double() for each in (emulated, measured, exact))
        differences = {"emulated": emulated - exact, "device": measured - exact, "distance": emulated - measured}
        return {name: float(each.norm() / exact.norm()) for name, each in differences.items()}

    def expect_same_error(self, name, emulated, measured, exact):
        errors = self.errors(emulated, measured, exact)
        self.note(f"{name} errors", errors)
        ratio = max(errors["emulated"], FLOOR) / max(errors["device"], FLOOR)
        label = f"{name} error, emulated over device"
        self.expect(label, ratio, 2 / 3, 3 / 2)
        if not self.values[label]["within"]:
            self.misses[-1] += f" ({errors['emulated']:.2e} over {errors['device']:.2e}, each at least {FLOOR})"


def _plain(value):
    """Return the value as strict JSON can hold it."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, float | torch.Tensor):
        return float(f"{value:.5g}") if math.isfinite(value) else str(float(value))
    return value


@pytest.fixture
def figures(gpu, stand_in, record_property):
    made = Figures(stand_in)
    record_property("emulated as", gpu.name)
    record_property("figures", made.values)
    return made


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    result = yield
    if isinstance(figures := pyfuncitem.funcargs.get("figures"), Figures) and figures.misses:
        pytest.fail("\n".join(figures.misses), pytrace=False)
    return result
