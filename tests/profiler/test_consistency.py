"""A report's headline, table, hazards, exit status and JSON never disagree, whatever the model and the options."""

import json
import math
import re

from click import unstyle
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fplint.cli import profile as command
from fplint.report.profile import data
from fplint.report.profile.text import text

MIDDLES = [
    "h.relu()",
    "h * 1e5 * 1e-5",
    "(h * 6e3).clamp(-5e4, 5e4) / 6e3",
    "h * (1 + (h * 30).pow(3).tanh())",
    "(h + 500) - 500",
    "(h.float() * 1e-3).to(torch.float8_e4m3fn).to(h.dtype) * 1e3",
    "h + torch.arange(3000, dtype=h.dtype)[-24:, None].float().sin().to(h.dtype)",
    "h * (h * h + 1e-12).sqrt()",
    "h * h.softmax(-1).topk(2).indices.sum(-1, keepdim=True)",
]
ENDS = [
    "y",
    "y + 400",
    "(y[:, 0] * 9 + 6).sigmoid()",
    "(y, y.argmax(-1))",
    "(y, (y * 900).long())",
    "y.log_softmax(-1)",
]
SCRIPT = """
torch.manual_seed(0)
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)
    def forward(self, x):
        h = self.first(x)
        y = self.last(({middle}).to(x.dtype))
        return {end}
model = Model().to(torch.{stored})
optimizer = torch.optim.AdamW(model.parameters(), lr={lr})
for _ in range(3):
    with torch.autocast("cpu", torch.{autocast}, enabled={is_mixed}):
        output = model(torch.randn(24, 64).to(torch.{stored}))
    output = output[0] if isinstance(output, tuple) else output
    output.float().square().mean().backward()
    optimizer.step()
"""
PROGRAMS = st.fixed_dictionaries(
    {
        "middle": st.sampled_from(MIDDLES),
        "end": st.sampled_from(ENDS),
        "stored": st.sampled_from(["float32", "float32", "bfloat16"]),
        "autocast": st.sampled_from(["bfloat16", "float16"]),
        "is_mixed": st.booleans(),
        "lr": st.sampled_from([1e-5, 3e-2]),
    }
)
OPTIONS = st.tuples(
    st.sampled_from(["", "--budget 1e-6", "--budget 1e-3", "--budget 4e-2"]),
    st.sampled_from(["", "--formats fp16", "--formats tf32,bf16", "--gpu t4"]),
    st.sampled_from(["", "", "", "--train", "--train --steps 6"]),
)


LABELS = {"highest": "FP32", "high": "TF32", "bf16": "pure bf16", "fp16": "pure fp16"}


def check(report, text, verbose, status):
    rows = {**report["recipes"], **({"today": report["current"]} if report["current"] else {})}
    plan, budget = report["plan"], report["budget"]
    advised = "the plan" if plan["overrides"] else plan["recipe"]
    assert rows.setdefault(advised, plan)["verdict"] == plan["verdict"]
    headline = " ".join(text.split("\n\n")[1].split())
    assert status == (not plan["meets_budget"]) == (plan["verdict"] != "within budget")
    advice = f"(Use|Stay with) {LABELS.get(plan['recipe'], plan['recipe'])}|Keep what you run today"
    assert bool(re.search(advice, headline)) == plan["meets_budget"]
    assert len(text.splitlines()) <= 30 or "Setting" in text or "Step" in text
    good = {name for name, row in rows.items() if row["verdict"] == "within budget"}
    assert bool(re.match(r"What you run today, .*, is accurate enough\.", headline)) == ("today" in good)
    assert "Keep what" not in headline or "today" in good
    assert ("needs FP64" in headline) == ((report["fp64"] or {}).get("verdict") == "within budget")
    for name, row in rows.items():
        table = verbose.partition("  Setting ")[2].partition("\n\n")[0]
        (line,) = re.findall(rf"^  (?:pure |\w+32 \()?{name}\)?  +\S+  .*$", table, re.MULTILINE)
        assert line.endswith("within budget") == (name in good)
        error = math.inf if row["error"] is None else row["error"]
        assert error <= budget or name not in good
        assert error > budget or row["verdict"] != "over budget"
        assert bool(row["reason"]) or row["verdict"] != "unsafe"
        assert (row["headroom"] or 4) >= 4 or name not in good
    assert not good & {name for hazard in report["hazards"] for name in hazard["recipes"]}
    if training := report.get("training"):
        assert not good & {fmt for fmt, verdict in training["verdicts"].items() if verdict != "keeps"}
        assert not good & {
            fmt for each in training["cautions"] for fmt in each["formats"] if "fp32" not in each["formats"]
        }
        curves = training["curves"]
        assert not curves or advised in curves
        assert (
            not curves or curves["fp64"]["failure"] or not good & {name for name in curves if curves[name]["failure"]}
        )
        scaling = training["loss_scaling"]
        assert not scaling or scaling["verdict"] != "fits" or scaling["lowest"] <= 1 <= scaling["highest"]


@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(PROGRAMS, OPTIONS)
def test_every_part_of_a_report_agrees(profile_file, monkeypatch, program, options):
    seen, render = [], command._rendered
    program["is_mixed"] &= program["stored"] == "float32"
    with monkeypatch.context() as patch:
        patch.setattr(command, "_rendered", lambda profiles, *rest: seen.extend(profiles) or render(profiles, *rest))
        result = profile_file(SCRIPT.format(**program), *" ".join(options).split())
    if result.exit_code == 2:
        assert re.search("already NaN|all zeros|is not finite", result.stderr), result.stderr
    else:
        verbose = unstyle(text(seen[0], verbose=True))
        check(json.loads(json.dumps(data.as_dict(seen[0]))), result.stdout, verbose, result.exit_code)
