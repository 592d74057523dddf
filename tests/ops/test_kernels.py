import pytest
import torch
from torch.nn import functional

from fplint.ops import kernels
from fplint.ops.kernels import differentiably, quickly

aten = torch.ops.aten


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x.repeat(1, 2)[:, ::2]])
def test_a_large_matmul_and_its_gradients_match_fp64(layout):
    torch.manual_seed(0)
    tensors = [torch.randn(300), layout(torch.randn(130, 260)), layout(torch.randn(260, 300))]
    ours, theirs = (
        [each.to(dtype).detach().requires_grad_() for each in tensors] for dtype in (torch.float, torch.double)
    )
    result, exact = differentiably(aten.addmm.default, *ours), torch.addmm(*theirs)
    weights = torch.randn(130, 300)
    found = [result, quickly(aten.addmm.default, *tensors), *torch.autograd.grad(result, ours, weights)]
    expected = [exact, exact, *torch.autograd.grad(exact, theirs, weights.double())]
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < 1e-6 * other.norm()


def test_a_matmul_keeps_its_infinities_and_tiny_values():
    left, right = torch.full((256, 256), 1e-22), torch.full((256, 256), 1e-20)
    left[0, 0] = torch.inf
    torch.testing.assert_close(quickly(aten.mm.default, left, right), left @ right, rtol=1e-2, atol=0)


@pytest.mark.parametrize("wanted", [[True, False, False], [False, True, False], [True, True, True]])
def test_an_fp64_convolution_in_parts_is_the_whole_one(monkeypatch, wanted):
    monkeypatch.setattr(kernels, "_MOST_PATCHES", 3000)
    source, weight, bias = (torch.randn(shape).double().requires_grad_() for shape in ((5, 4, 9, 9), (6, 2, 3, 3), 6))
    options = [1, 1], [1, 1], [1, 1], False, [0, 0], 2
    exact = functional.conv2d(source, weight, bias, padding=1, groups=2)
    torch.testing.assert_close(quickly(aten.convolution.default, source, weight, bias, *options), exact)
    grad = torch.randn_like(exact)
    found = quickly(aten.convolution_backward.default, grad, source, weight, [6], *options, wanted)
    for ours, theirs, is_wanted in zip(
        found, torch.autograd.grad(exact, (source, weight, bias), grad), wanted, strict=True
    ):
        torch.testing.assert_close(ours, theirs if is_wanted else None)


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(("transposed", "groups", "extra"), [(False, 1, 0), (False, 4, 0), (True, 2, 1)])
def test_a_convolutions_gradient_has_torchs_own_derivatives(place, transposed, groups, extra):
    torch.manual_seed(0)
    source, weight = torch.randn(3, 4, 10, 9).double(), torch.randn(4, 4 // groups, 3, 2).double()
    options = [2, 3], [1, 0], [1, 2], transposed, [extra, 0], groups
    grad = torch.randn_like(aten.convolution(source, weight, None, *options))
    leaves = [each.requires_grad_() for each in (grad, source, weight)]
    args = *leaves, None, *options, [place == 0, place == 1, False]
    ours, theirs = differentiably(aten.convolution_backward.default, *args), aten.convolution_backward(*args)
    torch.testing.assert_close(ours[place], theirs[place])
    direction = torch.randn_like(theirs[place])
    found, expected = (
        torch.autograd.grad(each[place], leaves, direction, materialize_grads=True) for each in (ours, theirs)
    )
    torch.testing.assert_close(found, expected)
