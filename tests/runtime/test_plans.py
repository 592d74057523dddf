import json

import pytest

from fplint.domain.errors import FplintError
from fplint.domain.plans import Plan


def test_a_saved_plan_is_strict_json_and_loads_again(tmp_path):
    path = tmp_path / "plan.json"
    plan = Plan("autocast-fp16", {"": "fp32", "köpf": "tf32"}, 1e-3, 2.0, True, 1e-2, "a100", "Net", "abc")
    plan.save(path)
    assert Plan.load(str(path)) == plan
    Plan("high", error=float("nan")).save(path)
    assert json.loads(path.read_text()) == {"schema": 1, "recipe": "high", "overrides": {}, "error": None}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_written_by_hand(tmp_path, encoding):
    path = tmp_path / "plan.json"
    path.write_text('{"schema": 1,\r\n"recipe": "high", "overrides": {"a": "bfloat16"}, "note": "mine"}', encoding)
    assert Plan.load(path) == Plan("high", {"a": "bf16"})


def test_a_report_holds_a_plan():
    plan = {"recipe": "high", "overrides": {}, "error": None, "speedup": 2}
    assert Plan.from_dict(plan) == Plan.from_dict({"schema": 1, "plan": plan}) == Plan("high", speedup=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "not valid JSON"),
        (b"\x80\x04pickle", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b"[]", "a plan is an object"),
        (b"{}", 'no "recipe"'),
        (b'{"schema": 2}', "upgrade fplint"),
        (b'{"schema": "1"}', '"schema" must be 1'),
        (b'{"recipe": "low"}', "unknown recipe 'low'"),
        (b'{"recipe": ["high"]}', '"recipe" must be a string'),
        (b'{"recipe": "high", "overides": {}}', 'did you mean "overrides"'),
        (b'{"recipe": "high", "overrides": ["a"]}', "must map layers to formats"),
        (b'{"recipe": "high", "overrides": {"a": "fp64"}}', "layer 'a' cannot be set to 'fp64'"),
        (b'{"recipe": "high", "overrides": {"a": "fp32", "a": "bf16"}}', "given twice"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (path := tmp_path / "plan.json").write_bytes(text)
    with pytest.raises(FplintError, match=f"plan.json.*{message}"):
        Plan.load(path)


def test_a_missing_file(tmp_path):
    with pytest.raises(FplintError, match="cannot read the plan"):
        Plan.load(tmp_path / "none.json")
