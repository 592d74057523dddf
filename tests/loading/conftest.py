import os
import sys
import textwrap
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from fplint.domain.errors import FplintError
from fplint.ops.sites import code_owner
from fplint.targets.loading import load
from fplint.targets.request import Request

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a Python file, with torch's usual imports, into a fresh working directory."""
    monkeypatch.chdir(tmp_path)

    def write(*parts, name="model.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(IMPORTS + "".join(map(textwrap.dedent, parts)))
        return name

    return write


def is_users(module):
    attributes = getattr(module, "__dict__", {})
    try:
        place = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), "")
    except (KeyError, TypeError):  # A namespace package whose parent is gone, or a lazy module's stand-in.
        return False
    return isinstance(place, str) and Path(place).is_absolute() and code_owner(place) == "user"


@pytest.fixture
def loaded():
    """`load`, followed by the clean-up that the command gets by throwing its worker process away."""

    @contextmanager
    def loaded(target, **options):
        known = set(sys.modules)
        with mock.patch.multiple(sys, path=list(sys.path), argv=list(sys.argv)), mock.patch.dict(os.environ):
            try:
                with load(Request(target, **options)) as found:
                    yield found
            finally:
                torch.set_default_device(None)
                del torch._GLOBAL_DEVICE_CONTEXT.device_context  # or torch 2.9's `get_default_device` raises
                for name in [name for name in set(sys.modules) - known if is_users(sys.modules[name])]:
                    del sys.modules[name]  # so that another `model.py` can be imported

    return loaded


@pytest.fixture
def subjects(write, loaded):
    """Loads a target and stays inside `load` until the test ends or loads another."""
    with ExitStack() as stack:

        def subjects(target, **options):
            stack.close()
            return stack.enter_context(loaded(target, **options))

        yield subjects


@pytest.fixture
def subject(subjects):
    def subject(target, **options):
        (only,) = subjects(target, **options)
        return only

    return subject


@pytest.fixture
def refusal(subjects):
    def refusal(target, **options):
        with pytest.raises(FplintError) as caught:
            subjects(target, **options)
        return str(caught.value)

    return refusal
