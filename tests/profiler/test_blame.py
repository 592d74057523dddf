"""Shares are checked against sums worked out in FP64, and repairs against the same edit made by hand."""

import json
import linecache

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn import functional as F

import fplint
from fplint.cli import main


def explained(model, *inputs, recipe="bf16", **options):
    return fplint.profile(model, *inputs, explain=recipe, formats="bf16,fp16", **options).blame[recipe]


def mark(place):
    """Return the comment on a line of this file."""
    return linecache.getline(place.file, place.line).partition("# ")[2].strip()


def marks(places):
    return [mark(each) for each in places]


def rounded(tensor):
    return tensor.bfloat16().double()


def test_each_lines_share_is_its_own_rounding_along_the_error():
    def shifted(x):
        y = x * 3  # scale
        z = y + 8  # shift
        return z * 0.25

    x = torch.randn(4096).bfloat16().float()
    y = rounded(3 * x.double())
    errors = {"scale": y - 3 * x.double(), "shift": rounded(y + 8) - (y + 8)}
    total = sum(errors.values())
    shares = {name: float(each @ total / (total @ total)) for name, each in errors.items()}
    assert {mark(line): line.share for line in explained(shifted, x).lines} == pytest.approx(shares, abs=1e-3)


def running_sum(x, dtype=None):
    total = torch.zeros_like(x[0], dtype=dtype)
    for row in x:
        total = total + row  # sum
    return total


def test_a_repair_gives_what_the_edit_gives_by_hand(relative):
    x = torch.rand(300, 32)
    blame = explained(running_sum, x)
    assert (mark(blame.lines[0]), blame.lines[0].reason) == ("sum", "`add` rounds to bf16, 300 times over")
    assert blame.error == pytest.approx(relative(running_sum(x.bfloat16()), x.double().sum(0)), rel=1e-3)
    assert blame.repair.edit.startswith("Keep `total` in float32")
    by_hand = relative(running_sum(x.bfloat16(), torch.float32), x.double().sum(0))
    assert blame.repair.error == pytest.approx(by_hand, rel=0.02)


def test_a_repair_goes_on_to_the_line_that_uses_the_value(relative):
    def differences(x):
        position = x.cumsum(1) + 100  # first
        position = position * 2  # second
        step = position.diff(dim=1)  # third
        return step.tanh()

    x = torch.randn(8, 64)
    repair = explained(differences, x).repair
    assert marks(repair.lines) == ["first", "second", "third"]
    assert f"in float32 from line {repair.lines[0].line} to line {repair.lines[2].line}" in repair.edit
    by_hand = (2 * (x.bfloat16().float().cumsum(1) + 100)).diff(dim=1).bfloat16().tanh()
    assert repair.error == pytest.approx(relative(by_hand, differences(x.double())), rel=0.05)


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", torch.rand(16))

    def forward(self, positions):
        angles = positions.float()[:, None] * self.rates.float()  # angles
        return angles.sin().to(self.rates.dtype)


def test_the_rounding_of_a_buffer_is_blamed_where_it_is_used():
    blame = explained(Waves(), torch.arange(500))
    assert (mark(blame.lines[0]), blame.lines[0].reason) == ("angles", "`rates` is rounded to bf16")
    assert blame.repair.tensors == ("rates",)


def test_only_the_caller_that_loses_is_shown():
    def centred(x, offset):
        shifted = x + offset  # helper
        return shifted - offset

    def model(x):
        x = centred(x, 0.5)
        x = centred(x, 300)  # large
        return centred(x, 0.25)

    top = explained(model, torch.randn(64, 8)).lines[0]
    assert (mark(top), marks(top.callers)) == ("helper", ["large"])


def test_a_flipped_choice_is_traced_to_the_line_that_rounded_the_scores():
    def routed(x, table):
        scores = x.sigmoid()
        scores = scores + 12  # offset
        return table[scores.argmax(-1)] * x.mean()

    blame = explained(routed, torch.randn(256, 8) + 1, torch.randn(8, 16))
    assert (mark(blame.lines[0]), blame.total) == ("offset", pytest.approx(1, abs=0.02))
    assert "results of `argmax`" in blame.notes[0]


def test_gradients_are_explained_too():
    class Loss(nn.Linear):
        def forward(self, x):
            p = (super().forward(x) - 5).sigmoid()
            q = 1 - p  # complement
            return -(1 - q).log().mean()

    report = fplint.profile(Loss(8, 4), 0.3 * torch.randn(64, 8), train=True, explain="bf16", formats="bf16")
    assert mark(report.blame["bf16"].lines[0]) == "complement"
    assert report.blame["bf16"].repair.error < 0.1 * report.blame["bf16"].error


def normal_equations(t, y):
    a = torch.vander(t, 7)
    gram = a.T @ a  # culprit
    return torch.linalg.solve(gram.double(), a.double().T @ y.double())


def without_mean(x):
    shifted = x + 1e5  # culprit
    return torch.fft.rfft(shifted.double())[1:].abs()


def laplacian(matrix, x):
    shifted = x + 1e5  # culprit
    return torch.sparse.mm(matrix.double(), shifted.double())


def badly_factorised(matrix):
    return torch.linalg.inv(matrix)  # culprit


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (normal_equations, lambda: (torch.linspace(0, 1, 100), torch.linspace(0, 1, 100).sin())),
        (without_mean, lambda: (torch.randn(64),)),
        (laplacian, lambda: ((torch.eye(32) - torch.eye(32).roll(1, 0)).to_sparse(), torch.randn(32, 4))),
        (badly_factorised, lambda: (1 / (1 + torch.arange(6.0) + torch.arange(6.0)[:, None]),)),
    ],
)
def test_solvers_ffts_and_sparse_products_pass_blame_and_take_it_in_fp32(function, inputs):
    blame = explained(function, *inputs(), recipe="highest", budget=1e-4)
    assert (mark(blame.lines[0]), blame.lines[0].share) == ("culprit", pytest.approx(1, abs=0.1))
    assert "float64" in blame.repair.edit


def test_a_nan_is_traced_to_the_op_that_made_it_and_not_to_the_matmul():
    def angles(x, weight):
        unit = F.normalize(x, dim=-1)
        cosine = (unit * unit).sum(-1, keepdim=True) * 0.9999
        angle = cosine.acos()  # pole
        return (x + angle) @ weight

    (line,) = explained(angles, torch.randn(256, 3), torch.randn(3, 8)).lines
    assert mark(line) == "pole"
    assert "`acos` gives NaN: it is given 1.0078125, which would be 0.9999 without rounding" in line.reason


def test_an_overflow_that_the_output_hides_is_found_today():
    class Norm(nn.Linear):
        def forward(self, x):
            squares = x.pow(2)  # squares
            return super().forward(x * squares.mean(-1, keepdim=True).rsqrt())

    x = torch.full((4, 8), 300.0).half()
    (line,) = fplint.profile(Norm(8, 8).half(), x, formats="fp16").blame["today"].lines
    assert (mark(line), line.reason) == (
        "squares",
        "`pow` overflows fp16: it reaches 90,000, and the largest is 65,504",
    )


def test_shares_that_do_not_add_up_rank_nothing():
    def by_dtype(x):
        return (x * 1.1).exp() * (1.5 if x.dtype == torch.bfloat16 else 1)

    blame = explained(by_dtype, torch.randn(64))
    assert (blame.lines, blame.repair) == ((), None)
    assert "cannot be trusted" in blame.notes[0]


def test_where_no_small_region_is_enough_the_report_says_so():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(12)))
    report = fplint.profile(model, torch.randn(16, 32), budget=1e-3, formats="bf16")
    assert report.blame["bf16"].repair is None
    assert "a few lines in more precision is not enough" in " ".join(str(report).split())


def test_what_is_within_budget_is_explained_only_if_asked():
    model, x = nn.Linear(32, 32), torch.randn(16, 32)
    assert fplint.profile(model, x).blame == {}
    blame = explained(model, x)
    assert (blame.total, blame.repair) == (pytest.approx(1, abs=0.01), None)


def test_a_models_own_argument_called_explain_still_reaches_it():
    def model(x, explain=None):
        return x @ x.T * len(explain)

    assert fplint.profile(model, torch.randn(8, 8), explain="why").blame == {}


class Centre(nn.Module):
    def forward(self, x):
        x = x + 200
        return x - x.mean(-1, keepdim=True)


def test_the_planner_keeps_a_lossy_module_wide_and_the_plan_gives_its_error(relative):
    model, x = nn.Sequential(nn.Linear(512, 512), Centre(), nn.Linear(512, 512)), torch.randn(512, 512)
    exact = model.double()(x.double())
    report = fplint.profile(model.float(), x, formats="bf16")
    assert (report.plan.overrides, report.plan.meets_budget) == ({"1": "wide"}, True)
    assert relative(fplint.apply(model, report.plan)(x), exact) == pytest.approx(report.plan.error, rel=0.05)


SHIFTED = """
    class Model(nn.Module):
        def forward(self, x):
            größe = x + 300
            return größe - 300
"""


@pytest.mark.parametrize(
    "save",
    [
        lambda text: b"#\n" + text.encode(),
        lambda text: b"\xef\xbb\xbf#\r\n" + text.replace("\n", "\r\n").encode(),
        lambda text: b"# coding: latin-1\n" + text.encode("latin-1"),
    ],
    ids=["plain", "BOM and CRLF", "coding line"],
)
def test_the_terminal_shows_the_line_and_its_repair(profile_file, tmp_path, save):
    profile_file(SHIFTED, "--help")
    (tmp_path / "saved.py").write_bytes(save((tmp_path / "model.py").read_text()))
    result = CliRunner().invoke(main, ["profile", "saved.py", "--input", "64"])
    assert "100%  saved.py:7  größe = x + 300" in result.stdout
    assert "Repair: Keep `größe` in float32 on lines 7 and 8 of saved.py." in result.stdout


def test_json_holds_the_lines_and_the_repair(profile_file):
    blame = json.loads(profile_file(SHIFTED, "--input", "64", "--output-format", "json").stdout)["blame"]["bf16"]
    assert [each["line"] for each in (blame["lines"][0], *blame["repair"]["lines"])] == [6, 6, 7]


def test_a_custom_backward_is_blamed_on_its_own_line():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.tanh()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * ((x + 0.01).tanh() - (x - 0.01).tanh()) * 50  # backward

    class Loss(nn.Linear):
        def forward(self, x):
            return (Tanh.apply(super().forward(x)) - 1).pow(2).mean()

    blame = explained(Loss(8, 8), torch.randn(8, 8), train=True, budget=1e-2)
    assert (mark(blame.lines[0]), marks(blame.repair.lines)) == ("backward", ["backward"])


def test_a_repair_covers_every_overflow_and_not_only_the_first():
    def overlap(sides):
        inner = sides[:, 0] * sides[:, 1]  # inner
        scale = (sides[:, 0] + 1).sqrt()
        outer = (sides[:, 0] + 50) * (sides[:, 1] + 50)  # outer
        return inner / outer * scale  # ratio

    repair = explained(overlap, 300 + 100 * torch.rand(16, 2), recipe="fp16").repair
    assert marks(repair.lines) == ["inner", "outer", "ratio"]


def log_of_zero(x):
    level = (x * 0).clamp(min=1e-10).log()  # first
    return level @ x.T


def whole_row_masked(x):
    mask = torch.full(x.shape, -1e9).to(x.dtype)  # first
    return (x * 1e3 + mask).softmax(-1) + x


@pytest.mark.parametrize("function", [log_of_zero, whole_row_masked])
def test_minus_infinity_is_traced_to_where_it_was_made(function):
    assert marks(explained(function, torch.randn(8, 8), recipe="fp16").lines) == ["first"]


def test_values_that_leave_torch_are_named_as_the_reason_for_no_ranking():
    def stepped(levels, x):
        return x * (levels[1].item() - levels[0].item())

    (note,) = explained(stepped, torch.tensor([14.6, 14.53]), torch.randn(8).bfloat16().float()).notes
    assert "rounded values leave torch at test_blame.py" in note


def test_under_autocast_the_repair_says_to_switch_it_off():
    def centred(points, pose):
        world = points @ pose
        return world - world.mean(0)

    blame = explained(centred, torch.randn(64, 3) + 100, torch.eye(3), recipe="autocast-bf16")
    assert "autocast's cast rounds to bf16" in [line.reason for line in blame.lines]
    assert blame.repair.edit.endswith(", with autocast off.")


def test_a_gradient_that_the_models_own_cast_ruins_is_explained():
    class Loss(nn.Linear):
        def forward(self, x):
            return (super().forward(x).half() * 1000).float().pow(2).mean()  # own cast

    report = fplint.profile(Loss(8, 8), 1000 * torch.randn(8, 8), train=True, formats="fp16")
    assert (report.plan.meets_budget, marks(report.blame["highest"].lines)) == (False, ["own cast"])


def test_a_repair_leaves_a_buffer_that_the_model_writes_as_it_was():
    class State(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", 100 + torch.rand(64))

        def forward(self, x):
            self.total += x
            return self.total - 100

    model = State()
    before = model.total.clone()
    assert explained(model, torch.randn(64)).repair.tensors == ("total",)
    assert torch.equal(model.total, before)
