"""The cause of each failure is plain from its formula, and its step and line are planted."""

import contextlib
import copy
import itertools
import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fplint


def batch(step, *, poisoned=None):
    x = torch.randn(8, 16)
    x[2, 3] = torch.nan if step == poisoned else 0
    return x


def summary(watch, mark):
    return watch.failure.step, watch.failure.cause, mark(watch.failure)


class Attention(nn.Linear):
    def forward(self, x, gain):
        q = super().forward(x) * gain
        scores = q @ q.T  # scores
        return (scores / 4).softmax(-1) @ x  # softmax


def test_an_overflow_is_precision_and_its_repair_was_tried(train, mark):
    model, x = nn.ModuleDict({"block": Attention(16, 16)}), torch.randn(8, 16)

    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            return model.block(x, 300 if step == 9 else 1).float().pow(2).mean()

    watch = train(model, loss_of)
    assert (*summary(watch, mark), watch.failure.layer) == (9, "precision", "scores", "block")
    assert "overflows fp16" in watch.failure.reason
    assert [mark(each) for each in watch.failure.repair.lines] == ["scores", "softmax"]


def test_a_pole_in_the_loss_is_repaired_from_the_line_that_rounded(train, mlp, mark):
    def loss_of(step):
        logits = (mlp(batch(step)) + (8 if step == 5 else 0)).bfloat16()
        p = logits.sigmoid()  # rounds
        return -(1 - p).log().mean()  # pole

    watch = train(mlp, loss_of)
    assert summary(watch, mark) == (5, "precision", "pole")
    assert [mark(each) for each in watch.failure.repair.lines] == ["rounds", "pole"]


def test_a_gradient_that_is_not_finite_in_fp64_either_is_maths(train, mlp, mark):
    def loss_of(step):
        squares = (mlp(batch(step)) * (step != 7)).pow(2).sum()
        return squares.sqrt()  # root

    watch = train(mlp, loss_of)
    assert (*summary(watch, mark), watch.failure.repair) == (7, "maths", "root", None)
    assert watch.failure.reason.endswith("in the backward pass of `sqrt`")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_input_in_one_of_the_accumulated_batches_is_data(train, mlp, value):
    def loss_of(step):
        x = torch.randn(8, 16)
        x[2, 3] = value if step == 4.25 else 0
        return mlp(x).pow(2).mean()

    failure = train(mlp, loss_of, passes=4).failure
    assert (failure.step, failure.cause, failure.layer) == (4, "data", "0")
    assert "first at [2, 3]" in failure.reason


def test_the_replay_draws_the_same_random_numbers(train, mark):
    class Lottery(nn.Linear):
        def forward(self, x):
            draw = torch.randint(20, ()) + random.randrange(2)
            return super().forward(x) / draw  # division

    random.seed(0)
    model = Lottery(16, 4)
    assert summary(train(model, lambda step: model(batch(step)).mean(), steps=200), mark)[1:] == ("maths", "division")


@pytest.mark.parametrize("then", ["break", "continue", "raise"])
def test_a_script_that_sees_the_nan_itself_and_never_goes_backward(mlp, then):
    optimizer = torch.optim.SGD(mlp.parameters(), 0.1)
    with contextlib.suppress(ArithmeticError), fplint.watch(mlp, optimizer) as watch:
        for step in range(9):
            loss = mlp(batch(step, poisoned=5)).mean()
            if not loss.isfinite():
                if then == "raise":
                    raise ArithmeticError
                if then == "break":
                    break
                continue
            loss.backward()
            optimizer.step()
    assert (watch.failure.step, watch.failure.cause) == (5, "data")


def test_a_custom_function_in_the_loss_is_replayed_with_its_own_backward(train, mlp, mark):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, divisor):
            ctx.divisor = divisor
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad / ctx.divisor, None  # backward

    watch = train(mlp, lambda step: Scaled.apply(mlp(batch(step)), 6 - step).mean())
    assert summary(watch, mark) == (6, "maths", "backward")


def test_an_update_that_makes_a_weight_nan_is_blamed(train, mark):
    model = nn.Embedding(8, 4).half()
    watch = train(model, lambda _: model(torch.arange(8)).float().sum() * 1e-6)
    assert summary(watch, mark) == (0, "precision", "step")
    assert "eps of 1e-08 is 0 in fp16" in watch.failure.reason


def test_a_scalers_skipped_steps_are_no_failure(train, mlp):
    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            return F.mse_loss(mlp(batch(step)), torch.ones(8, 4))

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**28, growth_interval=3)
    report = train(mlp, loss_of, steps=40, scaler=scaler).to_dict()
    assert (report["failure"], list(report["hazards"]), report["steps"]) == (None, [], 40)
    assert report["skipped"] > 10


def test_steps_that_a_scaler_skips_at_any_scale_are_a_failure(train, mlp, mark):
    def loss_of(step):
        return (mlp(batch(step)) * (step < 5)).pow(2).sum().sqrt()  # root

    assert summary(train(mlp, loss_of, scaler=torch.amp.GradScaler("cpu")), mark)[1:] == ("maths", "root")


def test_a_loop_without_a_module_or_an_optimizer(mark, monkeypatch):
    monkeypatch.setattr("fplint.ops.private.compile_is_used", lambda: False)  # whatever ran earlier in this process
    weight = torch.ones(4, requires_grad=True)
    with fplint.watch() as watch:
        for step in range(6):
            loss = (weight * (3.5 - step)).log().sum()  # log
            loss.backward()
            weight.grad = None
    assert summary(watch, mark) == (4, "maths", "log")


def test_two_optimizers_that_take_turns_make_one_step(mlp):
    critic = nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (mlp, critic)]
    with fplint.watch([mlp, critic], optimizers) as watch:
        for step in range(8):
            for optimizer in optimizers:
                critic(mlp(batch(step, poisoned=6))).mean().backward()
                optimizer.step()
    assert (watch.to_dict()["steps"], watch.failure.step) == (8, 6)


def test_a_step_inside_a_closure(mlp):
    optimizer = torch.optim.Adam(mlp.parameters())
    with fplint.watch(mlp, optimizer) as watch:
        for step in range(6):
            optimizer.step(lambda step=step: mlp(batch(step, poisoned=3)).mean().backward())
    assert (watch.to_dict()["steps"], watch.failure.step, watch.failure.cause) == (6, 3, "data")


def test_a_failure_that_does_not_come_again_has_no_cause(train):
    calls = itertools.count()

    class Once(nn.Linear):
        def forward(self, x):
            return super().forward(x) / (next(calls) != 3)

    model = Once(16, 4)
    failure = train(model, lambda step: model(batch(step)).mean()).failure
    assert (failure.step, failure.cause, failure.reason) == (3, None, "it is finite when it is replayed")


@pytest.mark.parametrize("part", ["model", "step"])
def test_compiled_code_fails_at_the_right_step(mlp, part):
    torch.compiler.reset()
    optimizer = torch.optim.SGD(mlp.parameters(), 0.01)
    model = torch.compile(mlp, backend="aot_eager", fullgraph=True) if part == "model" else mlp

    def update(x):
        model(x).mean().backward()
        optimizer.step()

    update = torch.compile(update, backend="aot_eager") if part == "step" else update
    with fplint.watch(model, optimizer) as watch:
        for step in range(6):
            update(batch(step, poisoned=4))
    torch.compiler.reset()
    assert (watch.failure.step, watch.failure.cause) == (4, "data" if part == "model" else None)


def test_the_replay_starts_from_the_state_that_the_model_had(train, mark):
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(16, 4)
            self.calls, self.generator = 0, torch.Generator().manual_seed(0)
            self.register_buffer("level", torch.ones(()).half())

        def forward(self, x):
            self.calls += 1
            self.level.mul_(1e5 if self.calls == 7 else 1 + torch.rand((), generator=self.generator))  # grows
            return super().forward(x) * self.level

    model = Counting()
    assert summary(train(model, lambda step: model(batch(step)).mean()), mark) == (6, "precision", "grows")


def test_a_script_that_goes_back_to_a_checkpoint_at_a_nan(mlp):
    optimizer, saved = torch.optim.SGD(mlp.parameters(), 0.1), copy.deepcopy(mlp.state_dict())
    with fplint.watch(mlp, optimizer) as watch:
        for step in range(6):
            loss = mlp(batch(step, poisoned=3)).mean()
            if loss.isnan():
                mlp.load_state_dict(saved)
            else:
                loss.backward()
                optimizer.step()
    assert (watch.failure.step, watch.failure.cause) == (3, "data")


def test_a_model_that_raises_on_a_nan(mark):
    class Policy(nn.Linear):
        def forward(self, x, floor):
            scale = (super().forward(x).sigmoid() + floor).sqrt()  # root
            return torch.distributions.Normal(0.0, scale, validate_args=True)

    model = Policy(16, 2)
    with pytest.raises(ValueError, match="scale"), fplint.watch(model) as watch:
        for step in range(5):
            model(batch(step), -(step == 3)).entropy().mean().backward()
    assert summary(watch, mark) == (3, "maths", "root")


def test_a_loss_that_is_passed_over_after_a_frozen_teacher_ran(mlp):
    teacher, optimizer = nn.Linear(16, 4).eval(), torch.optim.SGD(mlp.parameters(), 0.1)
    with fplint.watch(mlp, optimizer) as watch:
        for step in range(6):
            with torch.no_grad():
                target = teacher(batch(step, poisoned=2))
            loss = F.mse_loss(mlp(batch(step)), target)
            if not math.isnan(float(loss.detach())):
                loss.backward()
                optimizer.step()
    assert (watch.failure.step, watch.failure.cause) == (2, "data")


@pytest.mark.parametrize("poisoned", [None, range(30, 40)])
def test_a_scaled_gradient_penalty_may_overflow_until_the_scale_fits(train, mlp, poisoned):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22)

    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(mlp(batch(step, poisoned=step if step in (poisoned or ()) else None)), torch.ones(8, 4))
        gradients = torch.autograd.grad(scaler.scale(loss), mlp.parameters(), create_graph=True)
        return loss + sum((each / scaler.get_scale()).pow(2).sum() for each in gradients)

    failure = train(mlp, loss_of, steps=40, scaler=scaler).failure
    assert (failure and failure.cause) == (poisoned and "data")


def test_a_line_search_is_one_step(mlp):
    optimizer, x = torch.optim.LBFGS(mlp.eval().parameters(), 0.1, max_iter=3), batch(0)

    def closure():
        optimizer.zero_grad()
        loss = mlp(x).pow(2).mean()
        loss.backward()
        return loss

    with fplint.watch(mlp, optimizer) as watch:
        for _ in range(4):
            optimizer.step(closure)
    assert watch.to_dict()["steps"] == 4
