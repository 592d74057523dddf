"""Ports of Transformers' models, and bugs to plant in them.

Each port's file has `original()`, `inputs()`, `call(original, *inputs)` and `Port(original)`.
"""

import importlib.util
import tomllib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Bug:
    port: str
    name: str
    old: str
    new: str

    def plant(self, folder):
        """Write the port with this bug in it. Return the module, and the number of the line that changed."""
        text = (FOLDER / f"{self.port}.py").read_text()
        assert text.count(self.old) == 1, self
        path = Path(folder, f"{self.port}_{''.join(filter(str.isalpha, self.name))}.py")
        path.write_text(text.replace(self.old, self.new))
        return _imported(path), text[: text.index(self.old)].count("\n") + 1


def bugs(file="bugs.toml"):
    listed = tomllib.loads((FOLDER / file).read_text())
    return [Bug(port, name, *edit) for port, edits in listed.items() for name, edit in edits.items()]


def module(port):
    return _imported(FOLDER / f"{port}.py")


def _imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    found = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(found)
    return found


def original(port, seed=0, **options):
    """Return the Transformers model and its inputs. Its biases and gains are random too, as trained ones are."""
    torch.manual_seed(seed)
    model = port.original(**options).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.5, 2)
            elif tensor.is_floating_point():
                tensor.add_(torch.randn_like(tensor), alpha=0.1 if tensor.dim() == 1 else 0.05)
    return model, port.inputs()


def sides(port, dtypes=(torch.float32, torch.float32), seed=0, **options):
    """Return the original as a function, the port, and their inputs."""
    model, inputs = original(port, seed, **options)
    ported = port.Port(model).to(dtypes[1]).eval()
    return partial(port.call, model.to(dtypes[0])), ported, inputs
