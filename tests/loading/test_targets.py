import copy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.targets.loading import load_callable
from fplint.targets.process.cuda import has_cuda
from fplint.targets.sizing import fit
from fplint.targets.subjects import subject_of

NET = """
    class Net(nn.Module):
        def __init__(self, width=8):
            super().__init__()
            self.fc = nn.Linear(4, width)

        def forward(self, x, scale=1.0):
            return self.fc(x) * scale
"""


def run(subject):
    return subject.call(subject.model, subject.batches[0])


@pytest.mark.parametrize(
    ("extra", "target", "width"),
    [
        ("def get_model(): return Net(3)", "model.py", 3),
        ("class Model(Net): pass\ndef get_init_inputs(): return [5]", "model.py", 5),
        ("net = Net(6)", "model.py:net", 6),
        ("", "model.py:Net", 8),
        ("def build(): return Net(7)", "model.py:build", 7),
        ("", "model.py:Net(width=2 * 5)", 10),
        pytest.param("", f"model.py:Net({' ' * 300}4)", 4, id="longer than a file name"),
        ("", "model:Net(2)", 2),
        ("def product(x): return x @ x.T", "model.py:product", 2),
        ("def get_model(): return nn.DataParallel(torch.compile(Net(9)))", "model.py", 9),
    ],
)
def test_every_way_to_name_a_model(write, subject, extra, target, width):
    write(NET, extra)
    found = subject(target, input_specs=("2x4",))
    assert run(found).shape == (2, width)
    assert not any("module" in name or "_orig_mod" in name for name in found.model.state_dict())


@pytest.mark.parametrize(
    ("body", "spelled"),
    [
        ("return torch.ones(2, 4)", ["2x4"]),
        ("return [torch.ones(2, 4), 3.0]", ["2x4, 3.0"]),
        ("return {'x': torch.ones(2, 4)}", ["x=2x4"]),
        ("yield from (torch.ones(n, 4) for n in (1, 2))", ["1x4", "2x4"]),
        ("yield from iter(lambda: (torch.ones(1, 4),), None)", ["1x4"] * 8),
    ],
)
def test_get_inputs(write, subject, body, spelled):
    assert list(map(str, subject(write(NET, f"def get_inputs(): {body}")).batches)) == spelled


def test_input_specs(write, subject):
    batch = subject(write(NET), input_specs=("50x2:int64:3", "9:int32:5..6", "none", "mask=2:bool")).batches[0]
    assert batch.args[0].unique().tolist() == [0, 1, 2]
    assert batch.args[1].tolist() == [5] * 9
    assert batch.args[2] is None
    assert batch.kwargs["mask"].all()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("2,4", "write \\[NAME=\\]SHAPE"),
        ("2x4:int64", "needs a limit"),
        ("2x4:uint8:300", "needs a limit"),
        ("2x4:save", "unknown dtype"),
        ("2x4:float32:9", "only an integer"),
        ("0x4", "0 elements"),
        ("99999x99999x99999", "elements"),
    ],
)
def test_bad_input_specs(write, subjects, spec, message):
    with pytest.raises(FplintError, match=message):
        subjects(write(NET), input_specs=(spec,))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.pt", lambda x, path: torch.save(x, path)),
        ("x.pt", lambda x, path: torch.save({"x": x}, path)),
        ("x.npz", lambda x, path: np.savez(path, x.numpy())),
        ("x.safetensors", lambda x, path: safetensors.torch.save_file({"images": x}, path)),
    ],
)
def test_input_files(write, subject, name, save):
    x = torch.arange(8.0).view(2, 4)
    save(x, Path(write(NET)).with_name(name))
    found = subject("model.py", inputs_file=Path(name))
    torch.testing.assert_close(run(found), found.model(x))
    assert not any("inputs" in warning for warning in found.warnings)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("", "absent.py", "cannot read absent.py"),
        ("def broken(:", "model.py", "model.py:4:12: syntax error"),
        ("x = 1", "model.py", "defines no model"),
        (NET, "model.py:Nett", "Did you mean Net?"),
        (NET, "model.py:Net(...)", "replace each ..."),
        (NET, "model.py:Net(", "write a name, or a call"),
        ("def get_model(): pass", "model.py", "get_model() gives None"),
        ("import absent_package", "model.py", "Install absent_package"),
        ("def get_model(): return torch.jit.trace(nn.Linear(4, 4), torch.ones(4))", "model.py", "TorchScript"),
        ("def product(a, b): return a @ b", "model.py:product", "model.py:product --input SHAPE --input SHAPE"),
        ("", "google/flan-t5-base", "write hf:google/flan-t5-base"),
        ("", "best.pt", "--weights best.pt"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_bad_targets(write, refusal, source, target, message):
    write(source)
    assert message in refusal(target)


@pytest.mark.parametrize("option", [{"texts": ("a",)}, {"model": "G"}, {"script_args": ("-x",)}])
def test_an_option_that_does_not_apply_is_refused(write, subjects, option):
    with pytest.raises(FplintError, match="--"):
        subjects(write(NET), **option)


def test_a_failure_shows_only_the_users_frames(write, refusal):
    message = refusal(write("def get_model():\n    return nn.Linear(4, -1)\n"))
    assert 'model.py", line 5' in message
    assert message.count('File "') == 1


def test_a_shape_failure_names_the_inputs(write, subject):
    with pytest.raises(FplintError, match=r"(?s)self.fc\(x\).*It was given 2x5. Give other inputs with --input"):
        fit(subject(write(NET), input_specs=("2x5",)), train=False)


def test_a_printed_command_works_once_filled_in(write, refusal, subject):
    message = refusal(write(NET.replace("width=8", "width, kind='a'")))
    assert "Net(width, kind='a')" in message
    _, _, target = shlex.split(message.splitlines()[1].replace("...", "3"))
    assert run(subject(target)).shape[-1] == 3


def test_random_weights_and_inputs_are_flagged_and_loaded_ones_are_not(write, subject):
    assert len(subject(write(NET, "def get_inputs(): return torch.randn(2, 4) * 2")).warnings) == 2
    loaded = """
        def get_model():
            net = Net()
            net.load_state_dict({"fc.weight": torch.ones(8, 4), "fc.bias": torch.ones(8)})
            return net
        def get_inputs(): return torch.ones(2, 4)
    """
    assert subject(write(NET, loaded)).warnings == ()


def test_loading_repeats_and_leaves_nothing_behind(write, loaded):
    write(NET, "torch.set_float32_matmul_precision('high')\ntorch.set_grad_enabled(False)\nimport helper")
    write(name="helper.py")
    before = (list(sys.path), torch.cuda.is_available, torch.get_rng_state().tolist())
    outputs = []
    for _ in range(2):
        with loaded("model.py") as (found,):
            outputs.append(run(found))
    assert torch.equal(*outputs)
    assert before == (sys.path, torch.cuda.is_available, torch.get_rng_state().tolist())
    assert (torch.get_float32_matmul_precision(), torch.is_grad_enabled()) == ("highest", True)
    assert not {"model", "helper"} & set(sys.modules)


def test_a_file_in_a_package_imports_its_neighbours(write, subject):
    write(NET, name="my project/pkg/layers.py")
    write("from .model import get_model", name="my project/pkg/__init__.py")
    name = write("from .layers import Net\ndef get_model(): return Net(3)", name="my project/pkg/model.py")
    assert run(subject(name)).shape[-1] == 3


def test_a_file_with_a_byte_order_mark_and_crlf(write, subject):
    path = Path(write(NET))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert run(subject("model.py")).shape[-1] == 8


def test_naming_a_class_of_a_script_does_not_train_it(write, subject):
    loop = "net = Net()\nwhile True:\n    net(torch.ones(4)).sum().backward()\n"
    assert run(subject(write(NET, loop) + ":Net")).shape[-1] == 8


@pytest.mark.skipif(has_cuda(), reason="nothing is redirected where there is a GPU")
def test_cuda_requests_land_on_the_cpu_while_the_model_runs(write, subject):
    source = """
        assert torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
        half = torch.autocast("cuda", torch.bfloat16)
        def model(x):
            with half, torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
                assert torch.is_autocast_enabled("cuda")
                noise = torch.rand(4, 4, generator=torch.Generator("cuda"), pin_memory=True)
            return x.pin_memory().cuda() @ noise.to(0) @ torch.eye(4, device="cuda:1").type(torch.cuda.FloatTensor)
    """
    assert run(subject(write(source) + ":model", input_specs=("2x4",))).device.type == "cpu"
    assert not has_cuda()


def test_loss_optimizer_and_metric(write, subject):
    source = """
        def get_inputs(): return {"x": torch.ones(2, 4)}
        def get_loss(output, *inputs): return output.sum() + inputs[0].sum()
        def get_optimizer(model): return torch.optim.SGD(model.parameters(), lr=0.5)
        def metric(a, b): return 7
    """
    found = subject(write(NET, source), train=True)
    assert found.training.loss(torch.ones(3), found.batches[0]) == 11
    assert found.training.optimizer(found.model).defaults["lr"] == 0.5
    assert load_callable("model.py:metric")(0, 0) == 7


def test_the_callers_wrappers_are_opened_and_not_changed():
    inner = nn.Linear(2, 2)
    wrapped = torch.compile(nn.DataParallel(inner), backend="eager")
    assert subject_of(wrapped).model is inner
    assert wrapped.module is inner
    assert run(subject_of(torch.compile(torch.mm, backend="eager"), [torch.eye(2)] * 2)).trace() == 2


def test_an_optimizer_that_is_already_built_is_copied(write, subject):
    source = """
        net = Net()
        optimizer = torch.optim.SGD([net.fc.weight], lr=0.5, momentum=0.9)
        def get_model(): return net
        def get_optimizer(model): return optimizer
    """
    found = subject(write(NET, source), train=True)
    twin = copy.deepcopy(found.model)
    (group,) = found.training.optimizer(twin).param_groups
    assert (group["params"][0] is twin.fc.weight, group["lr"], group["momentum"]) == (True, 0.5, 0.9)


def test_defaults_that_describe_a_huge_model_are_refused_before_it_is_built(write, refusal):
    message = refusal(
        write(NET.replace("nn.Linear(4, width)", "nn.Sequential(*(nn.Linear(18000, 18000) for _ in range(9999)))"))
    )
    assert "3239.9 billion weights" in message
    assert "fplint profile 'model.py:Net(width=...)'" in message


def test_weights_that_the_file_trains_or_sets_are_not_called_random(write, subject):
    for change in ("net(torch.ones(4)).sum().backward()", "nn.init.constant_(net.fc.weight, 2)"):
        source = f"def get_model():\n    net = Net()\n    {change}\n    return net\n"
        assert not any("weights" in warning for warning in subject(write(NET, source)).warnings)


@pytest.mark.parametrize("layer", ["nn.Linear(4, 2)", "nn.LazyLinear(2)", "nn.Linear(4, 2).bfloat16()"])
def test_numpys_float64_is_rounded_for_a_model_that_fails_on_it(write, subject, layer):
    x = np.random.default_rng(0).normal(size=(3, 4))
    np.savez(Path(write(f"def get_model(): return {layer}")).with_name("x.npz"), x)
    found = subject("model.py", inputs_file=Path("x.npz"))
    assert torch.equal(run(found), found.model(torch.tensor(x, dtype=found.model.weight.dtype)))
    assert sum("float64 inputs were rounded" in note for note in found.assumptions) == 1


def test_initialising_a_lazy_layer_leaves_a_frozen_one_frozen(write, subject):
    write("def get_model(): return nn.Sequential(nn.LazyLinear(2), nn.BatchNorm1d(2).eval())")
    found = subject("model.py", input_specs=("3x4",), train=True)
    assert [part.training for part in found.model.modules()] == [True, True, False]


def test_float64_stays_for_a_model_that_needs_its_digits(write, subject):
    write("""
        class Clock(nn.Linear):
            def forward(self, seconds):
                return super().forward((seconds - 1.7e9).float())

        def get_model(): return Clock(2, 2)
    """)
    np.save("x.npy", np.array([[1.7e9 + 1, 1.7e9 + 2]]))
    found = subject("model.py", inputs_file=Path("x.npy"))
    assert torch.equal(run(found), torch.nn.Linear.forward(found.model, torch.tensor([[1.0, 2.0]])))
