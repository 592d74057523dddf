import copy
import inspect
import io
import types
from dataclasses import dataclass

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fplint.domain.errors import FplintError
from fplint.domain.plans import Plan
from fplint.domain.recipes import RECIPES
from fplint.ops.flags import saved_flags
from fplint.runtime.apply import apply, fingerprint, model_name, undo
from fplint.runtime.emulate import emulate

SEEN = {"fp32": "fp32", "tf32": "11 bits", "fp16": "11 bits", "bf16": "bf16", "e4m3": "e4m3"}


class Parent(nn.Module):
    """A matmul of its own and one in a child, side by side."""

    def __init__(self, product=torch.matmul):
        super().__init__()
        self.weight, self.child, self.product = nn.Parameter(torch.randn(64, 64)), nn.Linear(64, 64), product

    def forward(self, x, scale=1):
        return self.product(x, self.weight), self.child(x * scale)


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16), nn.LayerNorm(16), nn.Linear(16, 16))


@pytest.fixture
def formats(format_seen):
    """The formats of the parent's and the child's matmuls, each checked to be the same in the backward pass."""

    def run(model, x, grad):
        outputs = model(x)
        torch.autograd.backward(outputs, [grad.to(output.dtype) for output in outputs])
        return *outputs, model.weight.grad, model.child.weight.grad

    def measure(model, around="highest"):
        x, grad = torch.randn(2, 64, 64)
        exact = run(undo(copy.deepcopy(model)).double(), x.double(), grad)
        with emulate(around, "h100"):
            found = list(map(format_seen, run(model, x, grad), exact))
        assert found[:2] == found[2:]
        return found[:2]

    return measure


@pytest.mark.parametrize("fmt", SEEN)
@pytest.mark.parametrize("recipe", ["highest", "high", "autocast-bf16"])
def test_an_override_governs_one_layer_and_the_recipe_the_rest(recipe, fmt, formats):
    usual = SEEN[RECIPES[recipe].format.name]
    assert formats(apply(Parent(), Plan(recipe, {"": fmt}))) == [SEEN[fmt], usual]
    assert formats(apply(Parent(), Plan(recipe, {"child": fmt})), around=recipe) == [usual, SEEN[fmt]]


MATMULS = {
    "operator": lambda a, b: a @ b,
    "method": lambda a, b: a.mm(b),
    "aten": lambda a, b: torch.ops.aten.mm.default(a, b),
    "keywords": lambda a, b: F.linear(input=a, weight=b),
    "einsum": lambda a, b: torch.einsum("ij,kj->ik", [a, b]),
    "tensordot": lambda a, b: torch.tensordot(a, b, 1),
    "multi_dot": lambda a, b: torch.linalg.multi_dot([a, b]),
    "in place": lambda a, b: torch.zeros_like(a).addmm_(a, b),
    "convolution": lambda a, b: F.conv1d(a, b[..., None], padding="same"),
}


@pytest.mark.parametrize("product", MATMULS)
def test_every_spelling_of_a_product_is_governed(product, formats):
    for fmt in ("fp32", "bf16"):
        assert formats(apply(Parent(MATMULS[product]), Plan("high", {"": fmt}))) == [fmt, "11 bits"]


def test_highest_holds_against_the_users_flag(formats):
    assert formats(apply(Parent(), Plan("highest")), around="high") == ["fp32", "fp32"]


@pytest.mark.parametrize("fmt", ["bf16", "fp16", "e4m3"])
def test_narrow_formats_are_real_without_emulation(fmt, format_seen):
    model, x = nn.Linear(64, 64), torch.randn(64, 64)
    exact = F.linear(x.double(), model.weight.double(), model.bias.double())
    output = apply(model, Plan("highest", {"": fmt}))(x)
    assert (output.dtype, format_seen(output, exact)) == (torch.float32, SEEN[fmt])


@pytest.mark.parametrize("recipe", ["autocast-fp16", "fp16"])
def test_a_wider_override_returns_fp32(recipe):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    model[1].weight.data *= 1e7
    x = torch.randn(8, 4)
    expected = model(x)
    with emulate(recipe):
        assert apply(copy.deepcopy(model), Plan(recipe))(x).isnan().any()
        output = apply(model, Plan(recipe, {"1": "tf32"}))(x)
    torch.testing.assert_close(output, expected.half(), atol=2e-2, rtol=0)


@pytest.mark.parametrize("layer", ["self_attn", "linear1"])
@torch.no_grad()
def test_the_encoders_fast_path_does_not_skip_an_override(layer, error):
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 8, 32)
    expected = model(x)
    assert 1e-4 < error(apply(model, Plan("highest", {layer: "bf16"}))(x), expected) < 1e-2


def test_a_cast_keeps_keys_ties_and_the_old_storage():
    model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 8))
    model[3].weight = model[0].weight
    state, parameters = model.state_dict(), list(model.parameters())
    values = copy.deepcopy(state)
    apply(model, Plan("bf16", {"1": "fp32", "3": "fp32"}))
    assert list(model.state_dict()) == list(state)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model[3].weight is model[0].weight
    wide = [name for name, value in model.state_dict().items() if value.dtype == torch.float32]
    assert wide == ["1.weight", "1.bias", "3.bias"]
    torch.testing.assert_close(state, values, rtol=0, atol=0)
    assert model(torch.arange(8)).dtype == torch.float32
    for refused in (undo, lambda model: apply(model, Plan("high"))):
        with pytest.raises(FplintError, match=r"load .*again"):
            refused(model)


def test_the_model_still_looks_like_itself_and_undo_is_complete():
    model, x = Parent(), torch.randn(2, 64)
    expected, attributes, text, digest = model(x), set(vars(model)), repr(model), fingerprint(model)
    apply(apply(model, Plan("autocast-bf16", {"child": "e4m3"})), Plan("highest", {"": "bf16"}))
    assert (repr(model), fingerprint(model)) == (text, digest)
    assert list(inspect.signature(model.forward).parameters) == ["x", "scale"]
    assert list(map(torch.equal, model(x), expected)) == [False, True]
    assert undo(undo(model)) is model
    assert (type(model), type(model.child), set(vars(model))) == (Parent, nn.Linear, attributes)
    assert all(map(torch.equal, model(x), expected))


@pytest.mark.parametrize("build", [mlp, lambda: torch.fx.symbolic_trace(mlp())], ids=["module", "fx"])
def test_copies_and_saved_models_keep_the_plan(build):
    model, x = apply(build(), Plan("autocast-fp16", {"2": "bf16"})), torch.randn(4, 16)
    expected, buffer = model(x), io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    copies = [copy.deepcopy(model), torch.load(buffer, weights_only=False)]
    undo(model)
    assert all(torch.equal(each(x), expected) for each in copies)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_export_keeps_dtypes_and_torchscript_is_refused():
    model, x = apply(mlp(), Plan("autocast-bf16", {"0": "fp32"})), torch.randn(4, 16)
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))
    with pytest.raises(FplintError, match="TorchScript"):
        torch.jit.script(model)


def test_an_instances_own_forward_is_governed():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    model.forward = own = types.MethodType(lambda self, x: x @ self.weight, model)
    assert torch.equal(apply(model, Plan("autocast-bf16"))(x), x.bfloat16() @ model.weight.bfloat16())
    assert undo(model).forward is own


def test_a_static_forward_is_governed():
    class Gram(nn.Module):
        forward = staticmethod(lambda x: x @ x.T)

    assert apply(Gram(), Plan("autocast-bf16"))(torch.ones(2, 2)).dtype == torch.bfloat16


def test_a_model_entered_below_its_root(format_seen):
    model, x = Parent(), torch.randn(64, 64)
    exact = model.child(x).double()
    output = apply(model, Plan("autocast-bf16")).child(x)
    assert (output.dtype, format_seen(output, exact)) == (torch.float32, "bf16")


@dataclass
class Output:
    value: torch.Tensor


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.reentrant = mlp(), None

    def forward(self, x):
        return Output(
            self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        )


@pytest.mark.parametrize("recipe", ["high", "autocast-bf16", "bf16"])
def test_checkpointing_gives_the_same_gradients(recipe):
    model, x = apply(Checkpointed(), Plan(recipe, {"block.2": "fp32"})), torch.randn(4, 16, requires_grad=True)
    grads = []
    for model.reentrant in (None, True, False):
        x.grad = None
        with emulate("highest"):
            model(x).value.sum().backward()
        grads.append(x.grad)
    assert torch.equal(grads[0], grads[1])
    assert torch.equal(grads[0], grads[2])


def test_second_derivatives(error):
    def curvature(model):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)[0]

    model, x = mlp(), torch.randn(4, 16, requires_grad=True)
    expected = curvature(model)
    assert error(curvature(apply(model, Plan("high", {"0": "fp32", "2": "fp16"}))), expected) < 1e-2


def test_a_failure_in_either_pass_leaves_no_flag_changed():
    model, x = apply(mlp(), Plan("high", {"2": "fp32"})), torch.randn(4, 16)
    with pytest.raises(RuntimeError, match="shapes"):
        model(x[:, :3])
    loss = model(x).sum()
    with torch.no_grad():
        model[4].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    assert torch.get_float32_matmul_precision() == "highest"


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x @ self.first.weight)


@pytest.mark.parametrize(
    ("build", "plan"),
    [
        (mlp, Plan("highest", {"0": "bf16", "2": "e4m3", "4": "tf32"})),
        (mlp, Plan("autocast-bf16", {"2": "fp32"})),
        (mlp, Plan("bf16", {"2": "fp32"})),
        (Breaks, Plan("high", {"": "bf16", "second": "fp16"})),
        (Breaks, Plan("autocast-bf16", {"": "fp32"})),
    ],
)
def test_compiled_models_follow_the_plan(build, plan):
    torch.compiler.reset()
    model, x = build(), torch.randn(4, 16, requires_grad=True)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=build is mlp)
    before = compiled(x)
    apply(compiled, plan)
    results = [(output, torch.autograd.grad(output.square().sum(), x)) for output in (compiled(x), model(x))]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
    assert not torch.equal(results[0][0].float(), before)


def test_tf32_is_in_the_compiled_graphs_of_both_passes():
    def record(graph, _):
        found.append([node.args[0] for node in graph.graph.nodes if "mm." in str(node.target)])
        return make_boxed_func(graph)

    found = []
    torch.compiler.reset()
    model = apply(mlp(), Plan("high", {"4": "fp32"}))
    compiled = torch.compile(model, backend=aot_autograd(fw_compiler=record), fullgraph=True)
    compiled(torch.randn(4, 16)).sum().backward()
    assert found == [["tf32", "tf32", "fp32"], ["fp32", "fp32", "tf32", "tf32", "tf32"]]


@pytest.mark.parametrize(
    ("recipe", "process", "custom"),
    [("high", "high", 1), ("medium", "high", 1), ("highest", "highest", 1), ("highest", "high", 3)],
)
def test_only_overrides_are_custom_ops_where_the_process_follows_the_recipe(recipe, process, custom):
    def record(graph, _):
        found.extend(node.target.namespace for node in graph.graph.nodes if "mm." in str(node.target))
        return make_boxed_func(graph)

    found = []
    torch.compiler.reset()
    model = apply(mlp(), Plan(recipe, {"4": "tf32" if recipe == "highest" else "fp32"}))
    with saved_flags():
        torch.set_float32_matmul_precision(process)
        torch.compile(model, backend=aot_autograd(fw_compiler=record), fullgraph=True)(torch.randn(4, 16))
    assert (found.count("fplint"), len(found)) == (custom, 3)


def shared():
    return nn.Sequential(*[nn.Linear(2, 2)] * 2)


@pytest.mark.parametrize(
    ("build", "plan", "message"),
    [
        (mlp, Plan("bf16", {"0": "fp32", "head": "fp32"}, model="GPT"), "made for GPT.*Sequential has no layer 'head'"),
        (mlp, Plan("bf16", model="GPT"), "made for GPT, and this Sequential is another model"),
        (mlp, Plan("bf16", model="Sequential", fingerprint=fingerprint(shared())), "other layers or shapes"),
        (mlp, Plan("bf16", {"0": "int3"}), "cannot be set to 'int3'"),
        (shared, Plan("bf16", {"0": "fp32", "1": "tf32"}), "shared"),
        (lambda: nn.Sequential(nn.ModuleList([mlp()])), Plan("bf16", {"0": "fp32"}), "no Python forward"),
        (lambda: nn.LazyLinear(2), Plan("bf16"), "lazy"),
    ],
)
def test_a_refused_plan_changes_nothing(build, plan, message):
    model = build()
    classes = list(map(type, model.modules()))
    with pytest.raises(FplintError, match=message):
        apply(model, plan)
    assert list(map(type, model.modules())) == classes
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_a_saved_plan_fits_a_fresh_or_wrapped_model(tmp_path):
    model = mlp()
    Plan("autocast-bf16", model=model_name(model), fingerprint=fingerprint(model)).save(tmp_path / "plan.json")
    assert apply(nn.DataParallel(mlp()), tmp_path / "plan.json").module.cpu()(torch.ones(16)).dtype == torch.bfloat16
