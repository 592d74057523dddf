import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fplint.domain.errors import FplintError
from fplint.numerics import tensor_core_dot
from fplint.ops.private import TorchDispatchMode
from fplint.ops.table import matmul_of
from fplint.runtime.apply import apply
from fplint.runtime.emulate import emulate
from fplint.runtime.emulate.arithmetic import matmul_scheme

MATMUL = {
    "highest": "fp32",
    "high": "11 bits",
    "medium": "11 bits",
    "autocast-bf16": "bf16",
    "autocast-fp16": "11 bits",
    "bf16": "bf16",
    "fp16": "11 bits",
}


@pytest.fixture
def seen(format_seen):
    """The format of a matmul made now."""
    a, b = torch.randn(2, 64, 64)
    exact = a.double() @ b.double()
    return lambda function=torch.matmul: format_seen(function(a, b), exact)


@pytest.mark.parametrize("recipe", MATMUL)
@pytest.mark.parametrize("layer", [lambda: nn.Linear(64, 64), lambda: nn.Conv1d(16, 16, 3)], ids=["linear", "conv"])
def test_each_recipe_rounds_forward_and_backward(recipe, layer, format_seen):
    def run(model, dtype):
        source = x.to(dtype, copy=True).requires_grad_()
        output = model.to(dtype)(source)
        output.backward(grad[..., : output.shape[-1]].to(output.dtype))
        return output, source.grad, model.weight.grad

    model, (x, grad) = layer(), torch.randn(2, 4, 16, 64)
    exact = run(copy.deepcopy(model), torch.float64)
    with emulate(recipe):
        actual = run(model, {"bf16": torch.bfloat16, "fp16": torch.float16}.get(recipe, torch.float32))
    expected = "11 bits" if isinstance(model, nn.Conv1d) and recipe == "highest" else MATMUL[recipe]
    assert list(map(format_seen, actual, exact)) == [expected] * 3


def test_what_never_uses_tf32(error):
    a, image, weight = torch.randn(64, 64), torch.randn(2, 8, 9, 9), torch.randn(8, 1, 3, 3)
    qkv = torch.randn(3, 2, 2, 16, 8)
    learned_mask = torch.zeros(16, 16, requires_grad=True)
    calls = [
        lambda: a @ a[0],
        lambda: F.conv2d(image, weight, groups=8),
        lambda: F.scaled_dot_product_attention(*qkv),
        lambda: F.scaled_dot_product_attention(*qkv, learned_mask),
    ]
    for call in calls:
        with emulate("high"):
            actual = call()
        assert error(actual, call()) < 1e-6
    with emulate("highest", gpu="v100"):
        actual = F.conv2d(image, image)
    assert error(actual, F.conv2d(image, image)) < 1e-6


def test_16_bit_attention_keeps_fp32_scores(error):
    q, k, v = torch.randn(3, 1, 2, 16, 64).half()
    q, k = q * 200, k * 200
    with emulate("fp16"):
        assert (q @ k.mT).isinf().any()
        actual = F.scaled_dot_product_attention(q, k, v)
    assert error(actual, F.scaled_dot_product_attention(q.double(), k.double(), v.double())) < 1e-3


@torch.library.custom_op("fplint_tests::product", mutates_args=())
def custom_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return F.linear(a, b.T)


def test_nothing_escapes_undecomposed(seen):
    with emulate("high"):
        assert seen(custom_product) == "11 bits"
        assert seen(lambda a, b: torch.mm(a, b, out=torch.empty(64, 64))) == "11 bits"
        assert seen(torch.compile(lambda a, b: a @ b, backend="aot_eager")) == "11 bits"
        with torch.inference_mode():
            assert seen() == seen(lambda a, b: F.linear(a, b.T)) == "11 bits"
    with emulate("autocast-bf16"):
        assert seen(custom_product) == "bf16"
        with torch.inference_mode():
            assert F.conv1d(torch.ones(1, 1, 4), torch.ones(1, 1, 3), padding="same").dtype == torch.bfloat16


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_rnns_follow_cudnn(kind, mode, format_seen):
    model, x = kind(32, 32), torch.randn(4, 8, 32)
    exact = copy.deepcopy(model).double()(x.double())[0]
    with mode(), emulate("highest"):
        assert format_seen(model(x)[0], exact) == "11 bits"
        torch.backends.cudnn.allow_tf32 = False
        assert format_seen(model(x)[0], exact) == "fp32"
    with mode(), emulate("autocast-fp16"):
        assert model(x)[0].dtype == torch.float16


@torch.no_grad()
def test_the_encoders_fast_path_is_rounded(error):
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), torch.randn(2, 8, 32)
    for recipe, low, high in [("highest", 0, 1e-6), ("high", 3e-5, 1e-3), ("autocast-bf16", 3e-4, 1e-2)]:
        with emulate(recipe):
            actual = model(x)
        assert low <= error(actual, model(x)) < high


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_the_users_own_regions_hold(device, seen):
    with emulate("autocast-bf16"):
        with torch.autocast(device, enabled=False):
            assert seen() == "fp32"
        assert seen() == "bf16"
    with emulate("highest"):
        with torch.autocast(device, torch.bfloat16):
            assert seen() == "bf16"
            assert torch.ones(2).bfloat16().softmax(0).dtype == torch.float32
        assert seen() == "fp32"


def test_the_users_own_flags_hold(seen):
    with emulate("medium"):
        assert torch.get_float32_matmul_precision() == "medium"
        torch.set_float32_matmul_precision("highest")
        assert seen() == "fp32"
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        assert seen() == "11 bits"


def test_custom_fwd_casts_cpu_tensors():
    class Wide(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with emulate("autocast-fp16"):
        assert Wide.apply(torch.ones(2, 2).half()).dtype == torch.float32


def test_backward_runs_outside_the_recipes_autocast(format_seen):
    a, b, grad = torch.randn(3, 64, 64)
    with emulate("autocast-bf16"):
        with torch.autocast("cuda", enabled=False):
            matmul = a.requires_grad_() @ b
        matmul.backward(grad)
    assert format_seen(a.grad, grad.double() @ b.double().T) == "fp32"


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_nothing(reentrant):
    model, (x, y) = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)), torch.randn(4, 8).repeat(2, 1, 1)
    with emulate("autocast-bf16"):
        model(x.requires_grad_()).square().sum().backward()
        checkpoint(model, y.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(x.grad, y.grad)


@pytest.mark.filterwarnings("error")
def test_a_training_loop_learns_with_a_grad_scaler():
    model, x = nn.Linear(8, 1), torch.randn(32, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    with emulate("autocast-fp16"):
        scaler = torch.amp.GradScaler("cuda", init_scale=256)
        for _ in range(30):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x[:, :1])
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 256
    assert loss < 1e-2


def test_nesting_and_failure(seen):
    with emulate("high"):
        with pytest.raises(KeyError), emulate("autocast-bf16"):
            assert seen() == "bf16"
            raise KeyError
        with emulate("highest", gpu="t4"):
            assert seen() == "fp32"
        assert seen() == "11 bits"
    assert seen() == "fp32"
    with torch.autocast("cpu"):  # the CPU's own policy is back
        assert torch.ones(2).bfloat16().softmax(0).dtype == torch.bfloat16


def test_other_threads_keep_their_own_arithmetic(seen):
    with emulate("autocast-bf16"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(seen).result() == "fp32"


@pytest.mark.parametrize(
    ("recipe", "gpu", "message"),
    [("high", "v100", "no tf32"), ("bf16", "t4", "no bf16"), ("low", "a100", "recipe"), ("high", "tpu", "GPU")],
)
def test_what_is_refused(recipe, gpu, message):
    with pytest.raises(FplintError, match=message), emulate(recipe, gpu):
        pass


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randn(x.shape, dtype=x.dtype),
        torch.randn_like,
        torch.rand_like,
        lambda x: x.uniform_(-3, 3),
        lambda x: torch.normal(x, 2.0),
        lambda x: F.dropout(x, 0.1),
    ],
)
def test_draws_do_not_depend_on_the_dtype(draw):
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(1)
        with emulate("bf16"):
            results.append((draw(torch.ones(5000, dtype=dtype)), torch.rand(1)))
    torch.testing.assert_close(*results, check_dtype=False, rtol=2**-8, atol=0)


def test_16_bit_ops_behave_as_on_cuda():
    x = torch.ones(1, 1, 2, 2, 2, dtype=torch.bfloat16)
    weight = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    with emulate("bf16"):
        assert F.avg_pool3d(x, 2).item() == 1
        assert torch.rand(10_000, dtype=torch.bfloat16).max() < 1
        assert (x - 1.001).max().item() == pytest.approx(-0.001, rel=1e-2)
        F.embedding(torch.zeros(1024, dtype=torch.long), weight).sum().backward()
        assert weight.grad.item() == 1024
        for refused in (lambda: F.layer_norm(x, [2], torch.ones(2)), lambda: x @ x.float(), x.inverse, x.histc):
            with pytest.raises(RuntimeError):
                refused()
    with emulate("autocast-bf16"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(x, x)


def test_a_watching_mode_sees_each_layers_format():
    formats = []

    class ScriptTracer(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if matmul_of(op, args):
                formats.append(matmul_scheme(op, args).name)
            return op(*args, **(kwargs or {}))

    overrides = {"1": "fp32", "2": "tf32", "3": "bf16", "4": "e4m3"}
    model = apply(
        nn.Sequential(*(nn.Linear(4, 4) for _ in range(5))), {"recipe": "autocast-fp16", "overrides": overrides}
    )
    with emulate("autocast-fp16", "h100"), ScriptTracer():
        model(torch.randn(2, 4))
    assert formats == ["fp16", *overrides.values()]


@pytest.mark.parametrize("gpu", ["v100", "a100", "h100"])
def test_fp16_accumulation_errs_as_the_tensor_core_model_does(gpu, error):
    a, b, bias = torch.randn(32, 4096).half(), torch.randn(32, 4096).half(), torch.randn(32).half()
    exact = F.linear(a.double(), b.double(), bias.double())
    modelled = error(tensor_core_dot(a[:, None], b, gpu=gpu, fmt="fp16", accumulate="fp16") + bias, exact)
    with emulate("fp16", gpu):
        usual = F.linear(a, b, bias)
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        results = F.linear(a, b, bias), torch.baddbmm(2 * bias, a[None], 2 * b.T[None], beta=0.5, alpha=0.5)[0]
    assert [error(result, exact) for result in results] == pytest.approx([modelled] * 2, rel=0.1)
    assert modelled > 8 * error(usual, exact)


def test_fp16_accumulation_overflows_on_the_way_and_only_in_cublas():
    a = torch.tensor([[100.0] * 16 + [-100.0] * 16] * 2).half()  # the sum passes 160,000 and ends at 0
    b = a.abs()
    with emulate("fp16", "h100"):
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
        assert (a @ b.T).isinf().all()
        assert not (a.bfloat16() @ b.T.bfloat16()).any()
        assert not F.conv1d(a[:, None], b[:, None]).any()
        for other in ("gtx1080ti", "mi300x"):  # torch ignores the flag before Volta, and on ROCm
            with emulate("fp16", other):
                assert not (a @ b.T).any()


@pytest.mark.parametrize(
    "flag",
    ["allow_fp16_accumulation", "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"],
)
def test_the_flags_for_16_bit_sums_come_back(flag):
    matmul = torch.backends.cuda.matmul
    before = getattr(matmul, flag)
    with emulate("fp16"):
        setattr(matmul, flag, not before)
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    assert getattr(matmul, flag) == before
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


@pytest.mark.parametrize(("rows", "terms", "columns"), [(1, 64, 64), (64, 1, 64), (64, 64, 1)])
def test_a_matmul_with_a_dimension_of_one_does_not_use_tf32(rows, terms, columns, format_seen):
    # Seen on an H100.
    a, b = torch.randn(3, rows, terms), torch.randn(3, terms, columns)
    exact = a.double() @ b.double()
    with emulate("high", "h100"):
        assert format_seen(a @ b, exact) == format_seen(a[0] @ b[0], exact[0]) == "fp32"
