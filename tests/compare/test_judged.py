"""Code that cannot run in FP64 really runs, and is judged."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fplint


@torch.library.custom_op("fplint_tests::silu", mutates_args=())
def custom_op(x: torch.Tensor, factor: float) -> torch.Tensor:
    assert x.dtype != torch.float64
    return F.silu(x) * factor


@torch.library.custom_op("fplint_tests::tanh_into", mutates_args=("residual", "outs"))
def tanh_into(x: torch.Tensor, residual: torch.Tensor | None, outs: list[torch.Tensor]) -> None:
    outs[0].copy_(x.tanh())


def through_numpy(x, factor):
    return torch.from_numpy(F.silu(x.float()).numpy() * factor).to(x.dtype)


def checking_its_dtype(x, factor):
    assert x.dtype != torch.float64
    return F.silu(x) * factor


def by_dtype(x, factor):
    return F.silu(x) if x.dtype == torch.float64 else x * x.sigmoid() * factor


class Calls(nn.Module):
    def __init__(self, function, *args):
        super().__init__()
        self.function, self.args = function, args

    def forward(self, x):
        return self.function(x, *self.args)


class SteepTanh(nn.Module):
    def forward(self, x):
        return x.tanh() * 1.0001


def replacing(net, place, layer):
    port = copy.deepcopy(net)
    port[place] = layer
    return port


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "kernel", [lambda x, factor: custom_op(x, factor), through_numpy, checking_its_dtype, by_dtype]
)
def test_a_kernel_is_judged_and_what_follows_it_is_still_proven(net, x, kernel, dtype):
    port = replacing(net, 1, Calls(kernel, 1.0)).to(dtype)
    found = fplint.compare(net, port, x).to_dict()
    assert found["verdict"] != "different"
    assert [(part["side"], part["layer"]) for part in found["judged"]] == [("b", "1")]
    for place, layer in ((1, Calls(kernel, 1.03)), (3, SteepTanh())):
        found = fplint.compare(net, replacing(port, place, layer), x).to_dict()
        assert (found["verdict"], found["first"]["layer"]) == ("different", str(place))


@pytest.mark.parametrize(("factor", "is_wrong"), [(1, False), (1.03, True)])
def test_the_backward_pass_of_such_a_layer_really_runs(net, x, factor, is_wrong):
    def kernel(x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient * factor)
        return checking_its_dtype(x, 1)

    found = fplint.compare(
        net, replacing(net, 1, Calls(lambda x: kernel(x.clone()))).bfloat16(), x, train=True
    ).to_dict()
    assert (found["verdict"] == "different") == is_wrong
    assert [part["layer"] for part in found["judged"]] == ["1"]


def test_a_kernel_may_write_into_a_list_and_be_given_none(x):
    def port(x, factor):
        tanh_into(x, None, [out := torch.empty_like(x)])
        return out * factor

    found = fplint.compare(lambda x: x.tanh() * 2, lambda x: port(x, 2), x).to_dict()
    assert found["verdict"] != "different"
    assert [part["why"] for part in found["judged"]] == ["it calls fplint_tests::tanh_into"]
    assert fplint.compare(lambda x: x.tanh() * 2, lambda x: port(x, 2.001), x).verdict == "different"


def test_a_layer_that_cannot_be_watched_leaves_the_rest_proven(net, x):
    def shy(x):
        assert not torch._C._len_torch_dispatch_stack()
        return F.silu(x)

    port = replacing(net, 1, Calls(shy))
    assert [part["layer"] for part in fplint.compare(net, port, x).to_dict()["judged"]] == ["1"]
    assert fplint.compare(net, lambda x: port(x) * (1 + 1e-6), x).verdict == "different"


def test_a_side_that_is_opaque_as_a_whole_proves_nothing(net, x):
    report = fplint.compare(net, lambda x: net.double()(x.double()).float().numpy(), x)
    assert (report.verdict, report.to_dict()["fp64_gap"]) == ("rounding", None)
    assert "proven     nothing" in str(report)


class Int8(nn.Module):
    def __init__(self, linear, mistake=lambda scales: scales):
        super().__init__()
        scales = linear.weight.data.abs().amax(1, keepdim=True) / 127
        self.register_buffer("codes", (linear.weight.data / scales).round().to(torch.int8))
        self.scales, self.bias = mistake(scales), linear.bias

    def forward(self, x):
        return F.linear(x, self.codes * self.scales) + self.bias


def test_a_quantised_layer_may_err_but_not_by_its_scales(net, x):
    net[2].weight.data *= torch.linspace(1, 1.2, 32)[:, None]
    net[2].bias.data.zero_()
    found = fplint.compare(net, replacing(net, 2, Int8(net[2])), x).to_dict()
    assert (found["verdict"], found["judged"]) == ("rounding", [{"side": "b", "layer": "2", "why": "it is quantised"}])
    for mistake in (lambda scales: scales * 1.1, lambda scales: scales.flip(0)):
        found = fplint.compare(net, replacing(net, 2, Int8(net[2], mistake)), x).to_dict()
        assert (found["verdict"], found["first"]["layer"]) == ("different", "2")


def test_compiled_code_really_runs_and_the_layer_that_it_breaks_is_named(net, x):
    def breaks_tanh(graph, _):
        for node in graph.graph.nodes:
            node.target = torch.sin if node.target is torch.tanh else node.target
        graph.recompile()
        return graph

    port = replacing(net, 3, Calls(torch.tanh))
    found = fplint.compare(net, torch.compile(port, backend="eager"), x).to_dict()
    assert (found["verdict"], found["judged"]) == ("identical", [{"side": "b", "layer": "", "why": "it is compiled"}])
    found = fplint.compare(net, torch.compile(port, backend=breaks_tanh), x).to_dict()
    torch.compiler.reset()
    assert (found["verdict"], found["first"]["layer"]) == ("different", "3")
    assert "B is right as written, but not once compiled" in found["reason"]
