"""Each warning has a twin that must be quiet. Figures are checked against the run's own tensors."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fplint


def found(watch, mark):
    return [(each.code, mark(each)) for each in watch.hazards]


class Growing(nn.Linear):
    def forward(self, x, gain):
        h = super().forward(x).tanh() * gain  # grows
        h = h.masked_fill(x < -2, torch.finfo(h.dtype).min)
        return (h / gain).softmax(-1)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("gain", "overflow"), [(lambda step: 200 * 1.03**step, 196), (lambda step: 1 + 400 * step, 164)]
)
def test_shrinking_headroom_names_the_step_at_which_it_runs_out(train, mark, gain, overflow, compiled):
    torch.compiler.reset()
    model, x = Growing(16, 16), 30 * torch.randn(8, 16)
    model = torch.compile(model, backend="aot_eager") if compiled else model

    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            return model(x, torch.tensor(gain(step)))[:, 0].float().mean()

    watch = train(model, loss_of, steps=140, scaler=torch.amp.GradScaler("cpu"))
    torch.compiler.reset()
    (hazard,) = (each for each in watch.hazards if each.code == "FP902")
    assert (mark(hazard), hazard.runs_out) == ("grows", pytest.approx(overflow, abs=5))
    assert hazard.value == pytest.approx(65504 / gain(hazard.step), rel=0.01)


@pytest.mark.parametrize("scaled", [False, True])
def test_gradients_that_underflow(train, mlp, mark, scaled):
    def loss_of(_):
        with torch.autocast("cpu", torch.float16):
            output = mlp(torch.randn(8, 16))  # model
        return output.float().pow(2).mean() * 1e-6

    watch = train(mlp, loss_of, scaler=torch.amp.GradScaler("cpu", enabled=scaled))
    assert found(watch, mark) == ([] if scaled else [("FP903", "model")])


def test_a_loss_scale_that_collapses(train, mlp, mark):
    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            output = mlp(torch.randn(8, 16))
        return output.float().sum() * 2**step  # overflows

    watch = train(mlp, loss_of, steps=30, scaler=torch.amp.GradScaler("cpu", init_scale=64))
    assert ([each.code for each in watch.hazards], watch.failure) == (["FP915"], None)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize(
    ("dtype", "rate", "loses"),
    [(torch.bfloat16, 1e-5, True), (torch.bfloat16, 1e-2, False), (torch.float32, 1e-9, False)],
)
def test_updates_that_rounding_loses(train, mark, dtype, rate, loses, options):
    model, x = nn.Linear(16, 16, bias=False).to(dtype), torch.randn(8, 16).to(dtype)
    weights, numbers = [model.weight.detach().clone()], []
    watch = train(
        model,
        lambda _: model(x).float().sum(),
        optimizer=torch.optim.AdamW(model.parameters(), rate, **options),
        after=lambda _: weights.append(model.weight.detach().clone()),
        callback=numbers.append,
    )
    assert found(watch, mark) == ([("FP911", "step")] if loses else [])
    for each in numbers if dtype == torch.bfloat16 else ():
        unmoved = (weights[each["step"]] == weights[each["step"] + 1]).float().mean()
        assert each["lost_updates"] == pytest.approx(float(unmoved), abs=0.01)


class Kahan(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            rest = self.state[weight].setdefault("rest", torch.zeros_like(weight)).add_(weight.grad, alpha=-1e-5)
            before = weight.clone()
            weight.add_(rest)
            rest.add_(before.sub_(weight))


def test_a_warm_up_and_a_compensated_optimizer_are_quiet(train):
    model, x = nn.Linear(16, 16).bfloat16(), torch.randn(8, 16).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1e-4 * 1.5**step, 1))
    assert not train(model, lambda _: model(x).sum(), 40, optimizer, after=lambda _: schedule.step()).hazards
    assert not train(model, lambda _: model(x).sum(), 20, Kahan(model.parameters())).hazards


def in_place(average, weight):
    average.mul_(0.999).add_(weight, alpha=0.001)  # average
    return average


def by_lerp(average, weight):
    torch._foreach_lerp_([average], [weight.to(average.dtype)], 0.001)  # average
    return average


def anew(average, weight):
    return 0.999 * average + 0.001 * weight.to(average.dtype)  # average


def copied(average, weight):
    return average.copy_(0.999 * average.float() + 0.001 * weight)  # average


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("update", [in_place, by_lerp, anew, copied])
def test_an_average_that_rounding_loses(train, mlp, mark, update, dtype):
    held = [(mlp[0].weight.detach() * 1.2).to(dtype)]

    def after(_):
        held[0] = update(held[0], mlp[0].weight.detach())

    watch = train(mlp, lambda _: mlp(torch.randn(8, 16)).mean(), steps=30, after=after)
    assert found(watch, mark) == ([("FP911", "average")] if dtype == torch.bfloat16 else [])


@pytest.mark.parametrize(
    ("start", "dtype", "stops"), [(240, torch.bfloat16, 256), (2**24, torch.float32, 2**24), (240, torch.float32, None)]
)
def test_a_total_that_has_stopped_growing(train, mlp, mark, start, dtype, stops):
    total = torch.tensor(start, dtype=dtype)

    def after(_):
        nonlocal total
        total += 1  # total
        assert total + 1e-30 == total

    watch = train(mlp, lambda _: mlp(torch.randn(8, 16)).mean(), steps=140, after=after)
    assert [(each.code, mark(each), each.value) for each in watch.hazards] == (
        [("FP912", "total", stops)] if stops else []
    )


@pytest.mark.parametrize("offset", [300, 0])
def test_an_output_whose_spacing_floors_the_loss(train, mark, offset):
    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(x) + offset  # output

    model, x = Head(16, 1), torch.randn(64, 16)

    def loss_of(_):
        with torch.autocast("cpu", torch.bfloat16):
            return F.mse_loss(model(x).float(), offset + x[:, :1])

    assert found(train(model, loss_of), mark) == ([("FP914", "output")] if offset else [])


def merge_in_place(layer, delta):
    layer.weight.data += delta.to(layer.weight.dtype)  # merge


def merge_anew(layer, delta):
    layer.weight.data = (layer.weight.data.float() + delta).to(layer.weight.dtype)  # merge


@pytest.mark.parametrize("merge", [merge_in_place, merge_anew])
@pytest.mark.parametrize(("size", "loses"), [(2e-5, True), (1e-2, False)])
def test_a_merge_after_training(mark, merge, size, loses):
    layer = nn.Linear(64, 64).bfloat16()
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    with fplint.watch(layer, optimizer) as watch:
        for _ in range(3):
            layer(torch.randn(8, 64).bfloat16()).mean().backward()
            optimizer.step()
        merge(layer, size * torch.randn(64, 64))
        layer.state_dict()
    assert [each for each in found(watch, mark) if each[0] == "FP913"] == ([("FP913", "merge")] if loses else [])


@pytest.mark.parametrize("undo", ["subtract", "copy"])
def test_a_merge_that_is_undone_before_the_next_step_is_quiet(undo):
    layer, delta, x = nn.Linear(64, 64).bfloat16(), 2e-5 * torch.randn(64, 64), torch.randn(8, 64).bfloat16()
    with fplint.watch(layer) as watch, torch.no_grad():
        kept = layer.weight.clone()
        merge_in_place(layer, delta)
        layer(x)
        layer.weight.sub_(delta.bfloat16()) if undo == "subtract" else layer.weight.copy_(kept)
    assert not watch.hazards


@pytest.mark.parametrize(
    ("mean", "spread", "loses"), [(7, 0.05, True), (0, 0.05, False), (1, 0.005, False), (7, 0, False)]
)
def test_a_load_that_merges_values_near_one_number(mark, mean, spread, loses):
    model = nn.Sequential(nn.Linear(4, 64)).bfloat16()
    with fplint.watch(model) as watch:
        model.load_state_dict({"0.bias": mean + spread * torch.randn(64)}, strict=False)  # load
    assert [(each.code, mark(each), each.layer) for each in watch.hazards] == (
        [("FP913", "load", "0")] if loses else []
    )


@pytest.mark.parametrize("puts_back", [False, True])
def test_a_resumed_optimizer_whose_state_is_cast(mark, puts_back):
    model = nn.Linear(8, 8, bias=False).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.state[model.weight]["master"] = model.weight.detach().float() + 1e-5
    saved = copy.deepcopy(optimizer.state_dict())
    with fplint.watch(model, optimizer) as watch:
        optimizer.load_state_dict(saved)  # resume
        if puts_back:
            optimizer.state[model.weight]["master"] = saved["state"][0]["master"]
        optimizer.step()
    assert found(watch, mark) == ([] if puts_back else [("FP913", "resume")])
