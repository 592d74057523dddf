import pytest

HEAD = "import torch\nx = torch.rand(3)\n"


@pytest.mark.parametrize(
    ("code", "silent"),
    [
        ("y = torch.log(1 + x)  # noqa", True),
        ("y = torch.log(1 + x)  # noqa: FP503", True),
        ("y = torch.log(1 + x)  #NOQA:fp503", True),
        ("y = torch.log(1 + x)  # noqa: E501,FP503 because x is large", True),
        ("y = torch.log(1 + x)  # type: ignore  # noqa: E501 FP503", True),
        ("y = torch.log(1 + x)  # noqa: E501  # noqa: FP503", True),
        ("y = torch.log(  # noqa: FP503\n    1 + x\n)", True),
        ("y = torch.log(\n    1 + x\n)  # noqa: FP503", True),
        ("y = torch.log(1 + x) + \\\n    1  # noqa: FP503", True),
        ('y = f(torch.log(1 + x), """\n""")  # noqa: FP503', True),
        ("# fplint: noqa\ny = torch.log(1 + x)", True),
        ("y = torch.log(1 + x)\n# fplint: noqa: FP503", True),
        ("# fplint: noqa: FP201\ny = torch.log(1 + x)", False),
        ("# ruff: noqa\n# flake8: noqa\ny = torch.log(1 + x)", False),
        ("# noqa: FP503\ny = torch.log(1 + x)", False),
        ("y = torch.log(1 + x)  # noqa: E501", False),
        ("y = torch.log(1 + x)  # noqa: FP5031", False),
        ("y = torch.log(1 + x)  # noqa: line-too-long", False),
        ("y = torch.log(1 + x), '# noqa'", False),
        ("y = [\n    torch.log(1 + x),\n    2,  # noqa: FP503\n]", False),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_what_a_comment_silences(project, code, silent, newline):
    project.write("a.py", (HEAD + code).replace("\n", newline))
    assert [item["code"] for item in project.json()] == ([] if silent else ["FP503"])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = 1  # noqa: FP503\n", "y = 1\n"),
        ("y = 1  # noqa: FP888\n", "y = 1\n"),
        ("y = 1  # noqa: E501, FP503, W1\n", "y = 1  # noqa: E501, W1\n"),
        ("y = 1  # type: ignore # noqa: FP503\n", "y = 1  # type: ignore\n"),
        ("y = 1  # noqa: FP503 - x is large\n", "y = 1  # x is large\n"),
        ("# fplint: noqa: FP503\ny = 1\n", "y = 1\n"),
        ("y = torch.log(1 + x)  # noqa: FP201, FP503\n", "y = torch.log(1 + x)  # noqa: FP503\n"),
    ],
)
def test_unused_suppressions_are_found_and_removed(project, before, after):
    path = project.write("a.py", HEAD + before)
    assert project.found() == []
    assert project.found("--select", "FP005") == ["a.py:3 FP005"]
    assert project.found("--select", "FP005", "--fix") == []
    assert path.read_text() == HEAD + after


@pytest.mark.parametrize(
    "code",
    [
        "y = 1  # noqa",
        "y = 1  # noqa: E501, F401, FBT003, TOR101",
        "y = 1  # noqa: FP901",
        "y = 1  # noqa: FP503, FP005",
        "y = '# noqa: FP503'",
        "y = torch.log(1 + x)  # noqa: FP503",
    ],
)
def test_suppressions_that_are_used_or_not_ours_are_left_alone(project, code):
    project.write("a.py", HEAD + code)
    assert project.found("--select", "FP005") == []
