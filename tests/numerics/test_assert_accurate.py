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
    with pytest.raises(AssertionError, match=r"`exp` overflows fp16: it reaches\s+162,755"):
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


def failure(*args, **kwargs):
    with pytest.raises(AssertionError) as raised:
        assert_accurate(*args, **kwargs)
    return " ".join(str(raised.value).split())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm(self.linear(x)).tanh()


def scaling_backend(factor):
    return lambda graph, _: lambda *inputs: [factor * output for output in graph(*inputs)]


def compiled_in_place(backend):
    model = Block()
    model.compile(backend=backend)
    return model


COMPILED = {
    "function": lambda backend: torch.compile(lambda x: x.sin() * 2, backend=backend),
    "module": lambda backend: torch.compile(Block(), backend=backend),
    "in place": compiled_in_place,
    "submodule": lambda backend: nn.Sequential(torch.compile(Block(), backend=backend), nn.Tanh()),
}


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_code_is_judged_by_what_it_returns(name):
    x = R(16, 8)
    assert_accurate(COMPILED[name](scaling_backend(1.0)), x)
    wrong = COMPILED[name](scaling_backend(1.01))
    for _ in range(2):  # the check must leave it compiled
        assert "torch.compile" in failure(wrong, x)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_backward_pass_is_judged_too():
    def backend(graph, _):
        return lambda *inputs: [y + (y - y.detach()) / 100 for y in graph(*inputs)]

    sine = torch.compile(lambda x: x.sin(), backend=backend)
    x = R(100, requires_grad=True)
    assert_accurate(sine, x)
    assert "relative error is 1.0e-02" in failure(lambda x: torch.autograd.grad(sine(x).sum(), x), x)


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_code_that_draws_other_numbers_is_refused():
    def backend(graph, _):
        return lambda *inputs: (R(1), graph(*inputs))[1]

    assert_accurate(torch.compile(lambda x: F.dropout(x), backend=scaling_backend(1.0)), R(100))
    with pytest.raises(FplintError, match="other random numbers"):
        assert_accurate(torch.compile(lambda x: F.dropout(x), backend=backend), R(100))


def test_the_function_gets_the_callers_strides():
    def assumes_contiguous(x):  # as a hand-written kernel might
        return x * 2 if x.dtype == torch.float64 else x.as_strided(x.shape, (1,)) * 2

    assert_accurate(assumes_contiguous, R(100))
    assert "not accurate" in failure(assumes_contiguous, R(100)[::2])


def test_a_generator_or_a_gradient_that_the_function_holds_is_no_error():
    generator, layer = torch.Generator().manual_seed(0), nn.Linear(8, 8)

    def weight_gradient(x):
        layer(x).tanh().sum().backward()
        return layer.weight.grad

    assert assert_accurate(lambda x: x + R(8, generator=generator) * R(8, generator=generator), R(4, 8)) is None
    assert assert_accurate(weight_gradient, R(4, 8)) is None


def test_a_division_by_a_cancelled_variance_fails():
    reward = torch.tensor([0.3, 0.35, 0.4, 0.45, 0.6, 0.7, 0.15, 0.9])[:, None].repeat(1, 8)
    reward[:, 0] = 1.0

    def advantage(reward, stable):
        peers = 1 - torch.eye(8)
        mean = reward @ peers / 7
        if stable:
            std = (((reward[:, None] - mean[..., None]) * peers).square().sum(-1) / 7).sqrt()
        else:
            std = (reward**2 @ peers / 7 - mean**2).sqrt().nan_to_num(0)
        return torch.where(std > (1e-3 if stable else 0), (reward - mean) / (std + 1e-6), reward - mean)

    assert_accurate(advantage, reward, stable=True)
    assert "Subtracting nearly equal numbers at test_assert_accurate.py" in failure(advantage, reward, stable=False)


def test_a_state_kept_in_bf16_fails():
    def moving_average(x, dtype):
        state = torch.zeros(x.shape[1], dtype=dtype)
        for row in x.float():
            state = (state.float() * 0.98 + 0.02 * row).to(dtype)
        return state

    x = (1 + 0.01 * R(160, 16)).bfloat16()
    assert_accurate(moving_average, x, torch.float32)
    assert "where the cast rounds to bf16, 160 times over" in failure(moving_average, x, x.dtype)


def test_positions_made_in_bf16_fail():
    def shifted(image, shift, dtype):
        across = (torch.arange(640, dtype=dtype) + shift) * (2 / 639) - 1
        grid = torch.stack([across, torch.zeros_like(across)], -1)
        return F.grid_sample(image.float(), grid.float(), align_corners=True).to(image.dtype)

    image, shift = torch.rand(1, 3, 1, 640).bfloat16(), 0.3 * R(1, 1, 640).bfloat16()
    assert_accurate(shifted, image, shift, torch.float32)
    distinct = len(torch.arange(640, dtype=torch.bfloat16).unique())
    message = failure(shifted, image, shift, torch.bfloat16)
    assert f"640 whole numbers become {distinct} distinct values" in message


def test_sensitivity_excuses_no_useless_result_unless_it_is_zero_by_nature():
    hilbert = 1 / (torch.arange(9.0)[:, None] + torch.arange(9.0) + 1)
    assert "never excuses more than 20%" in failure(torch.linalg.solve, hilbert, hilbert.sum(1))
    assert "never excuses more than 20%" in failure(lambda x: (301 * x).sin(), R(100).bfloat16())
    a, x = R(32, 32), R(32)
    assert_accurate(lambda a, x, b: a @ x - b, a, x, a @ x)


def test_an_error_that_hides_the_spread_fails_if_the_results_dtype_could_hold_it():
    logits = (6 + R(100)).bfloat16()
    assert "of the spread" in failure(lambda x: x.sigmoid().float(), logits)
    assert_accurate(lambda x: x.float().sigmoid(), logits)
    assert_accurate(torch.sigmoid, logits)
    assert_accurate(lambda x: x.softmax(-1).float().sum(-1), R(64, 64).bfloat16())


def test_padded_positions_of_torchs_encoder_are_no_error():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    padding = torch.arange(6) >= torch.tensor([[6], [3]])
    with torch.no_grad():
        assert_accurate(encoder, torch.randn(2, 6, 16), src_key_padding_mask=padding)
        with pytest.raises(AssertionError, match="narrowed to bf16"):
            assert_accurate(
                lambda x: encoder(x.bfloat16().float(), src_key_padding_mask=padding), torch.randn(2, 6, 16)
            )
