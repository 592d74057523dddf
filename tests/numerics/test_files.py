import argparse
import os

import numpy as np
import pytest
import safetensors.torch
import torch

from fplint.domain.errors import FplintError
from fplint.ops.files import load_tensors


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_each_kind_of_file(tmp_path):
    x = torch.arange(6.0).reshape(2, 3)
    torch.save({"x": x}, tmp_path / "a.PT")
    np.savez_compressed(tmp_path / "a.npz", x=np.asfortranarray(x.numpy()))
    safetensors.torch.save_file({"x": x}, tmp_path / "a.safetensors")
    for name in ("a.PT", "a.npz", "a.safetensors"):
        assert torch.equal(load_tensors(tmp_path / name)["x"], x)
    np.save(tmp_path / "a.npy", x.numpy().astype(">f4"))
    assert torch.equal(load_tensors(tmp_path / "a.npy"), x)


def test_training_checkpoint(tmp_path):
    saved = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.5), "rng": np.random.RandomState(0).get_state()}
    torch.save(saved, tmp_path / "last.ckpt")
    loaded = load_tensors(tmp_path / "last.ckpt")
    assert (loaded["args"].lr, loaded["best"].item()) == (0.1, 0.5)
    assert loaded["rng"][1].tolist() == saved["rng"][1].tolist()


def test_pickled_code_is_refused_and_not_run(tmp_path):
    payload = MakesFolder(tmp_path / "ran")
    torch.save({"x": payload}, tmp_path / "a.pt")
    torch.save(np.array([payload]), tmp_path / "b.pt")
    np.save(tmp_path / "a.npy", np.array([payload]))
    np.savez(tmp_path / "a.npz", x=np.array([payload]))
    for name in ("a.pt", "b.pt", "a.npy", "a.npz"):
        with pytest.raises(FplintError, match="could run code"):
            load_tensors(tmp_path / name)
    assert not payload.path.exists()


@pytest.mark.parametrize("content", [b"", b"version 1\nnot tensors at all\n", b"PK\x03\x04cut short"])
@pytest.mark.parametrize("suffix", [".pt", ".npy", ".npz", ".safetensors"])
def test_damaged_file(tmp_path, suffix, content):
    (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises(FplintError, match="damaged"):
        load_tensors(tmp_path / f"a{suffix}")


def test_missing_file_and_unknown_suffix(tmp_path):
    with pytest.raises(FplintError, match="No such file"):
        load_tensors(tmp_path / "a.safetensors")
    with pytest.raises(FplintError, match="ends in one of"):
        load_tensors(tmp_path / "a.csv")
