"""Keeping out of the user's cache, and loading a target in the tests' own process, which is quicker than a worker."""

import os
import sys
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_measurements(tmp_path_factory):
    with mock.patch.dict(os.environ, FPLINT_MEASUREMENTS_DIR=str(tmp_path_factory.mktemp("measurements"))):
        yield


def is_users(module):
    from fplint.ops.sites import code_owner

    attributes = getattr(module, "__dict__", {})
    try:
        place = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), "")
    except (KeyError, TypeError):  # A namespace package whose parent is gone, or a lazy module's stand-in.
        return False
    return isinstance(place, str) and Path(place).is_absolute() and code_owner(place) == "user"


@pytest.fixture
def cleaned_up():
    """A context with the clean-up that the command gets by throwing its worker process away."""
    import torch

    @contextmanager
    def cleaned_up():
        known = set(sys.modules)
        with mock.patch.multiple(sys, path=list(sys.path), argv=list(sys.argv)), mock.patch.dict(os.environ):
            try:
                yield
            finally:
                torch.set_default_device(None)
                del torch._GLOBAL_DEVICE_CONTEXT.device_context  # or torch 2.9's `get_default_device` raises
                for name in [name for name in set(sys.modules) - known if is_users(sys.modules[name])]:
                    del sys.modules[name]  # so that another `model.py` can be imported

    return cleaned_up


@pytest.fixture
def without_worker(cleaned_up, monkeypatch):
    """`fplint profile` and `compare` run their jobs in this process. `tests/sandbox` runs them in a real worker."""

    def run(job, **_):
        with cleaned_up(), redirect_stdout(sys.stderr):
            return job(), []

    monkeypatch.setattr("fplint.cli.profile.run_sandboxed", run)
    monkeypatch.setattr("fplint.cli.compare.run_sandboxed", run)
