"""torch has one set of precision flags for the whole process, and threads must not get each other's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fplint
from fplint.domain.formats import FP32, TF32
from fplint.ops.flags import Pin, allows_tf32, flags_for


def matmul_error():
    x = torch.randn(64, 64)
    exact = x.double() @ x.double()
    return ((x @ x - exact).norm() / exact.norm()).item()


def test_emulations_of_one_recipe_overlap_and_leave_the_flags_as_they_were():
    entered, left = threading.Barrier(2, timeout=30), threading.Event()

    def outlasting():
        with fplint.emulate("high"):
            entered.wait()
            left.wait(30)
            return matmul_error()

    with ThreadPoolExecutor(1) as pool:
        with fplint.emulate("high"):
            error = pool.submit(outlasting)
            entered.wait()
        left.set()
        assert error.result() == pytest.approx(2.9e-4, rel=0.1)
    assert torch.get_float32_matmul_precision() == "highest"


def test_an_emulation_that_needs_other_flags_is_refused():
    with fplint.emulate("highest"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(fplint.FplintError, match="another thread"):
            pool.submit(fplint.emulate("high")(matmul_error)).result()
        assert matmul_error() < 1e-6
    assert torch.get_float32_matmul_precision() == "highest"


class Spy(nn.Linear):
    def forward(self, x):
        for _ in range(5):
            x = super().forward(x)
            self.seen.add(allows_tf32("matmul"))
        return x


def test_applied_plans_take_turns():
    def serve(recipe):
        model = nn.Sequential(Spy(64, 64), nn.Linear(64, 64))
        model[0].seen = set()
        fplint.apply(model, {"recipe": recipe, "overrides": {"1": "fp32" if recipe == "high" else "tf32"}})
        for _ in range(100):
            model(torch.ones(64, 64)).sum().backward()
        return model[0].seen

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, ["high", "highest"] * 2)) == [{True}, {False}] * 2
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("highest", True)


def test_a_thread_whose_turn_does_not_come_is_refused():
    with Pin(flags_for(TF32)), ThreadPoolExecutor(1) as pool:
        with pytest.raises(fplint.FplintError, match="another thread"):
            pool.submit(Pin(flags_for(FP32), patience=0.01).__enter__).result()
        assert allows_tf32("matmul")
