"""What findings say and offer, where that depends on the program."""

import pytest

SCRIPT = """\
import gpytorch, helpers, torch
from torch import linalg
model = torch.nn.Linear(4, 4).cuda()
features = model(torch.randn(4, 4))
kernel = features @ features.T
{}.sum().backward()
"""


@pytest.mark.parametrize(
    ("loss", "is_fixed"),
    [
        ("kernel", True),
        ("linalg.norm(kernel)", True),
        ("helpers.solve(kernel)", True),
        ("linalg.cholesky(kernel)", False),
        ("kernel.inverse()", False),
        ("gpytorch.inv_quad(kernel, features)", False),
    ],
)
def test_tf32_is_not_switched_on_for_a_solver(lint, loss, is_fixed):
    [finding] = lint(SCRIPT.format(loss))
    assert finding.code == "FP101"
    assert (finding.fix is not None) == is_fixed
    assert ("factorises" in finding.help) != is_fixed
