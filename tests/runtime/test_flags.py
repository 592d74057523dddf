import subprocess
import sys

import pytest
import torch

from fplint.domain.formats import FP32, TF32
from fplint.ops.flags import Pin, exact_host, flags_for, saved_flags

matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
CHANGES = {
    "none": lambda: None,
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(matmul, "allow_tf32", True),
    "old cudnn": lambda: setattr(cudnn, "allow_tf32", False),
    "new matmul": lambda: setattr(matmul, "fp32_precision", "tf32"),
    "new conv": lambda: setattr(cudnn.conv, "fp32_precision", "ieee"),
    "everything": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


def readings():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "raises"

    old = (torch.get_float32_matmul_precision, lambda: matmul.allow_tf32, lambda: cudnn.allow_tf32)
    new = (matmul, cudnn.conv, cudnn.rnn, torch.backends.mkldnn.matmul)
    return [*map(read, old), *(setting.fp32_precision for setting in new)]


@pytest.mark.parametrize("inside", CHANGES)
@pytest.mark.parametrize("before", CHANGES)
def test_flags_come_back_whichever_api_set_them(before, inside):
    with saved_flags():
        CHANGES[before]()
        expected = readings()
        with exact_host():
            assert "tf32" not in readings()
            CHANGES[inside]()
        assert readings() == expected
        for fmt in (FP32, TF32):
            with Pin(flags_for(fmt)):
                assert (matmul.fp32_precision == "tf32") == (cudnn.conv.fp32_precision == "tf32") == (fmt is TF32)
            assert readings() == expected


def test_threads_may_release_pins_in_any_order():
    expected = readings()
    first, second = Pin(flags_for(TF32)), Pin(flags_for(TF32))
    first.__enter__()
    second.__enter__()
    first.__exit__()
    assert matmul.allow_tf32
    second.__exit__()
    assert readings() == expected


LATER_SWITCHES = """
import torch
from torch import backends, nn

def after_each_switch():
    ops, found = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul), []
    for switch in (backends, backends.cudnn):
        for value in ("ieee", "tf32", "none"):
            switch.fp32_precision = value
            found.append([op.fp32_precision for op in ops])
    return found, backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()

untouched = after_each_switch()

import fplint

model, x = nn.Conv1d(4, 4, 3), torch.randn(2, 4, 8)
for start in ("none", "ieee", "tf32"):
    backends.fp32_precision = start
    with fplint.emulate("high"):
        fplint.apply(model, {"recipe": "highest", "overrides": {"": "fp32"}})(x).sum().backward()
    fplint.undo(model)
    fplint.profile(model, x, formats="tf32")
    assert after_each_switch() == untouched, start
"""


def test_a_later_process_wide_switch_still_reaches_every_op():
    # In a new process, since nothing can bring back cuDNN's initial state once a test has written over it.
    subprocess.run([sys.executable, "-c", LATER_SWITCHES], check=True)


def test_tf32_can_be_switched_off_inside_a_pin():
    with saved_flags():
        cudnn.allow_tf32 = False
        with Pin(flags_for(TF32)):
            cudnn.allow_tf32 = False
            assert cudnn.conv.fp32_precision != "tf32"
