import pytest
import torch


def _global_state():
    backends = torch.backends
    settings = (backends, backends.cuda.matmul, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn)
    return (
        [setting.fp32_precision for setting in (*settings, backends.mkldnn.matmul, backends.mkldnn.conv)],
        (torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32, backends.mkldnn.enabled),
        [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")],
        (torch.set_autocast_enabled, torch.cuda.is_bf16_supported, torch._C._len_torch_function_stack()),
    )


@pytest.fixture(autouse=True)
def _leaves_torch_as_it_was():
    torch.manual_seed(0)
    before = _global_state()
    yield
    assert _global_state() == before


@pytest.fixture
def error():
    return lambda actual, exact: float((actual.detach().double() - exact.detach()).norm() / exact.detach().norm())


@pytest.fixture
def format_seen(error):
    """The format that one matmul of normal data ran in, told from its error against FP64."""

    def classify(actual, exact):
        size = error(actual, exact)
        ranges = {"fp32": (0, 2e-6), "11 bits": (2e-4, 6e-4), "bf16": (1.6e-3, 5e-3), "e4m3": (2.5e-2, 5e-2)}
        return next((name for name, (low, high) in ranges.items() if low <= size < high), size)

    return classify
