import textwrap
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from fplint.domain.errors import FplintError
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


@pytest.fixture
def loaded(cleaned_up):
    @contextmanager
    def loaded(target, **options):
        with cleaned_up(), load(Request(target, **options)) as found:
            yield found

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
