import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fplint import FplintError
from fplint.domain.formats import TF32
from fplint.numerics.rounding import round_to
from fplint.testing import assert_accurate

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


def cancelling(n):
    x = torch.randn(n) * 100
    return torch.cat([x, -x, torch.ones(1)])[torch.randperm(2 * n + 1)]


def rope(x):
    angles = torch.arange(len(x))[:, None] * 10_000 ** -(torch.arange(x.shape[1]).float() / x.shape[1])
    return x * angles.cos().to(x.dtype)


def gradient(x, w):
    w.requires_grad_()
    return torch.autograd.grad((x @ w).tanh().square().sum(), w)


def running_sum(x):
    total = torch.zeros((), dtype=x.dtype)
    for value in x:
        total += value
    return total


R = torch.randn
HONEST = {
    "matmul": lambda: (torch.matmul, R(16, 4096), R(4096, 16)),
    "positive matmul": lambda: (torch.matmul, torch.rand(16, 4096), torch.rand(4096, 16)),
    "dot": lambda: (torch.dot, R(1000), R(1000)),
    "long sum": lambda: (torch.sum, torch.rand(50_000)),
    "ill-conditioned sum": lambda: (torch.sum, cancelling(500)),
    "difference of near neighbours": lambda: (lambda x: x[1:] - x[:-1], torch.linspace(1, 2, 100)),
    "cumsum": lambda: (lambda x: x.cumsum(0), R(2000)),
    "norm": lambda: (torch.linalg.vector_norm, R(20_000)),
    "variance": lambda: (lambda x: (x - x.mean()).square().mean(), R(1000) + 100),
    "softmax": lambda: (lambda x: x.softmax(-1), R(8, 1000) * 10),
    "log-softmax": lambda: (lambda x: x.log_softmax(-1), R(8, 100) * 10),
    "cross-entropy": lambda: (lambda x: F.cross_entropy(x, torch.arange(8)), R(8, 100)),
    "log1p": lambda: (torch.log1p, torch.logspace(-7, 0, 100)),
    "gelu": lambda: (F.gelu, R(1000) * 4),
    "underflowing result": lambda: (torch.exp, torch.linspace(-120, -10, 100)),
    "attention": lambda: (lambda q: F.scaled_dot_product_attention(q, q, q, is_causal=True), R(1, 2, 16, 32)),
    "masked": lambda: (lambda x: x.masked_fill(x > 1, -torch.inf), R(100)),
    "rope": lambda: (rope, R(2048, 8)),
    "upcast": lambda: (lambda x: (x.float() * x.float().square().mean(-1, True).rsqrt()).to(x.dtype), R(8, 64)),
    "in place": lambda: (lambda x: x.mul_(3).add_(1), R(100)),
    "random": lambda: (lambda x: F.dropout(x) + torch.randn_like(x), R(100)),
    "gradient": lambda: (gradient, R(16, 32), R(32, 8) / 6),
    "several results": lambda: (lambda x: {"top": x.max(0), "mean": x.mean().item(), "none": None}, R(8, 8)),
    "cnn": lambda: (nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)), R(4, 3, 8, 8)),
    "transformer": lambda: (nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), R(2, 8, 32)),
    "lstm": lambda: (nn.LSTM(8, 16), R(10, 2, 8)),
}
UNSTABLE = {
    "one-pass variance": lambda: (lambda x: (x * x).mean(1) - x.mean(1) ** 2, R(8, 1000) + 1000),
    "log of one plus": lambda: (lambda x: torch.log(1 + x), torch.rand(100) * 1e-5),
    "log of one plus, among large values": lambda: (lambda x: torch.log(1 + x), torch.logspace(-8, 0, 100)),
    "exp minus one": lambda: (lambda x: x.exp() - 1, R(100) * 1e-4),
    "one minus cos": lambda: (lambda x: (1 - x.cos()) / x**2, torch.linspace(1e-3, 1e-2, 50)),
    "quadratic formula": lambda: (lambda b: (-b + (b * b - 4).sqrt()) / 2, torch.linspace(500, 1000, 50)),
    "behind a float call": lambda: (lambda x: (x.float() + 1e4) - 1e4, R(100)),
    "distance by expansion": lambda: (lambda x: x[0] @ x[0] + x[1] @ x[1] - 2 * x[0] @ x[1], R(2, 64) / 100 + 30),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", HONEST)
def test_honest_computations_pass(name, dtype):
    fn, *args = HONEST[name]()
    assert assert_accurate(fn.to(dtype) if isinstance(fn, nn.Module) else fn, *(x.to(dtype) for x in args)) is None


@pytest.mark.parametrize("name", UNSTABLE)
def test_unstable_formulas_fail_at_their_line(name):
    with pytest.raises(AssertionError, match=r"(?s)formula is unstable.*test_assert_accurate\.py:\d+"):
        assert_accurate(*UNSTABLE[name]())


@pytest.mark.parametrize(("outer", "inner"), [("float32", "float16"), ("float32", "bfloat16"), ("float64", "float32")])
def test_a_hidden_narrowing_fails_unless_declared(outer, inner):
    outer, inner = getattr(torch, outer), getattr(torch, inner)
    a, b = R(2, 32, 32, dtype=outer)

    def product(a, b):
        return (a.to(inner) @ b.to(inner)).to(outer)

    with pytest.raises(AssertionError, match="narrowed to"):
        assert_accurate(product, a, b)
    assert_accurate(product, a, b, precision=inner)


@pytest.mark.parametrize(
    "case",
    [
        lambda: (torch.matrix_exp, R(32, 32) / 4),
        lambda: (torch.mm, torch.full((8, 4096), 0.1), torch.full((4096, 8), 0.3)),
        lambda: (F.cross_entropy, torch.eye(8) * 12, torch.arange(8)),
        lambda: (F.binary_cross_entropy, torch.rand(100), (R(100) > 0).float()),
    ],
)
def test_what_torchs_own_kernels_lose_is_not_blamed_on_the_user(case):
    assert assert_accurate(*case()) is None


def test_tf32_fails_unless_declared():
    a, b = R(2, 64, 64)

    def product(a, b):  # as a GPU does it: no dtype shows
        return a @ b if a.dtype == torch.float64 else round_to(a, TF32) @ round_to(b, TF32)

    with pytest.raises(AssertionError, match="precision='tf32'"):
        assert_accurate(product, a, b)
    assert_accurate(product, a, b, precision="tf32")


def test_autocast_around_a_captured_module_is_a_narrowing():
    layer = nn.Linear(32, 32)

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x).float()

    with pytest.raises(AssertionError, match="narrowed to bf16"):
        assert_accurate(forward, R(8, 32))


def test_a_running_sum_is_fine_in_fp32_and_stalls_in_bf16():
    x = torch.rand(500) + 2
    assert_accurate(running_sum, x)
    with pytest.raises(AssertionError, match="not accurate to bf16"):
        assert_accurate(running_sum, x.bfloat16())


def test_overflow_names_the_op():
    with pytest.raises(AssertionError, match="`exp` in fp16 first gives"):
        assert_accurate(lambda x: x.exp() / x.exp().sum(), torch.tensor([12.0, 1.0]).half())


def test_the_callers_state_is_untouched():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.Dropout()), R(8, 4)
    before = [value.clone() for value in (x, torch.get_rng_state(), *model.state_dict().values())]
    assert_accurate(model, x)
    assert_accurate(torch.relu_, x)
    torch.testing.assert_close([x, torch.get_rng_state(), *model.state_dict().values()], before, rtol=0, atol=0)
    assert torch.get_default_dtype() == torch.float32


def test_keywords_reach_the_function():
    assert assert_accurate(torch.softmax, R(4, 8), dim=1) is None


def test_a_result_without_floats_is_refused():
    with pytest.raises(FplintError, match="floating-point result"):
        assert_accurate(torch.argmax, R(4))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_default_epsilon_and_a_draw_that_computes_are_accurate(dtype):
    x = 0.02 * torch.randn(8, 64, dtype=dtype)
    assert_accurate(torch.nn.RMSNorm(64, dtype=dtype), x)
    assert_accurate(lambda x: torch.rms_norm(x, [64]), x / 100)
    assert_accurate(lambda x: torch.normal(x, 1.0), x)
    assert_accurate(lambda x: x[torch.randperm(8)] + torch.rand(64) + torch.randint(5, (64,)), x.float())
    with pytest.raises(AssertionError, match="narrowed to e5m2"):
        assert_accurate(lambda x: torch.normal(x.to(torch.float8_e5m2).to(dtype), 1e-6), x)
