"""A watched run is compared with the same run, bare."""

import contextlib
import gc
import random
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import fplint
from fplint.watcher.observers.headroom import Headroom


class Restless(nn.Module):
    """Has each kind of state that a second call would disturb, and a layer that has a fast path."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)
        self.teacher = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).requires_grad_(False).eval()
        self.generator, self.calls = torch.Generator().manual_seed(1), 0

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            x = self.teacher(x[None])[0]
        noise = torch.randn(16, generator=self.generator) * random.random() * np.random.rand()
        return self.last(nn.functional.dropout(self.norm(self.first(x)), 0.2) + noise + 1 / self.calls).cumprod(-1)


def history(context, dtype, compiled=False, steps=20):
    torch.compiler.reset()
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = Restless()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 64.0, enabled=bool(dtype))
    model.last = torch.compile(model.last, backend="aot_eager") if compiled else model.last
    losses = []
    with context:
        for step in range(steps):
            with torch.autocast("cpu", dtype, enabled=bool(dtype)):
                loss = (model(torch.randn(8, 16)).float().pow(2).mean() * (step != 12)).sqrt()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if all(each.grad.isfinite().all() for each in model.first.parameters()):
                scaler.step(optimizer)
                scaler.update()
            losses.append(loss.item())
    torch.compiler.reset()
    return losses, [each.tolist() for each in model.state_dict().values()], model.calls, torch.rand(1).item()


@pytest.mark.parametrize(("dtype", "compiled"), [(None, False), (torch.float16, False), (torch.float16, True)])
def test_results_are_bit_identical_through_inspections_and_a_replay(dtype, compiled):
    assert history(fplint.watch(), dtype, compiled) == history(contextlib.nullcontext(), dtype, compiled)


def test_a_fault_in_the_watcher_is_one_message_and_training_goes_on(monkeypatch, capsys):
    bare = history(contextlib.nullcontext(), torch.float16)
    monkeypatch.setattr(Headroom, "after", lambda *_: 1 / 0)
    assert history(fplint.watch(), torch.float16) == bare
    assert capsys.readouterr().err.count("switched itself off") == 1


def test_torch_is_left_as_it_was_even_by_an_exception(mlp):
    def state():
        return (
            nn.Module.__call__,
            torch.Tensor.backward,
            vars(torch.autograd.Function)["apply"],
            torch.overrides.has_torch_function([mlp[0].weight]),
        )

    before = state()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), fplint.watch(mlp):
        mlp(torch.ones(2, 16)) @ torch.ones(3, 3)
    assert state() == before


def test_the_users_own_modes_still_nest(mlp):
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += func is torch.sin
            return func(*args, **kwargs or {})

    with fplint.watch(mlp):
        with Counting() as mode, torch.device("cpu"):
            output = torch.sin(mlp(torch.ones(2, 16)))
        torch.sin(output).sum().backward()
    assert mode.calls == 1


@pytest.mark.parametrize("phase", ["training", "evaluation", "evaluation with gradients"])
def test_memory_does_not_grow_with_the_steps(mlp, phase):
    optimizer = torch.optim.SGD(mlp.train(phase == "training").parameters(), 1e-3)

    def used_after(steps):
        for _ in range(steps):
            with torch.set_grad_enabled(phase != "evaluation"):
                loss = mlp(torch.randn(2, 16)).mean()
            if phase == "training":
                loss.backward()
                optimizer.step()
        gc.collect()
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, f"{fplint.__path__[0]}/watcher/*")])
        return sum(each.size for each in ours.traces), sum(type(each) is torch.Tensor for each in gc.get_objects())

    with fplint.watch(mlp, optimizer):
        tracemalloc.start()
        try:
            early, late = used_after(20), used_after(300)
        finally:
            tracemalloc.stop()
    assert late[0] - early[0] < 8_000
    assert late[1] <= early[1]


def test_the_check_for_nan_reads_the_device_once_a_step(mlp, monkeypatch):
    optimizer, reads = torch.optim.SGD(mlp.parameters(), 1e-3), []
    with fplint.watch(mlp, optimizer):
        for step in range(6):
            if step == 2:  # past the first inspection
                for name in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy"):
                    own = getattr(torch.Tensor, name)
                    monkeypatch.setattr(torch.Tensor, name, lambda *args, own=own: (reads.append(1), own(*args))[1])
            for _ in range(3):
                mlp(torch.randn(2, 16)).mean().backward()
            optimizer.step()
    assert len(reads) == 4


def test_clipping_and_function_transforms_do_not_switch_it_off(train):
    model = nn.Linear(4, 4)

    def loss_of(_):
        inner = torch.func.grad(lambda x: torch.func.functional_call(model, dict(model.named_parameters()), x).sum())
        return torch.func.vmap(inner)(torch.randn(3, 4)).pow(2).sum()

    def clip(_):
        loss_of(0).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True, foreach=True)

    assert train(model, loss_of, steps=6, after=clip).to_dict()["steps"] == 6
