import argparse
import os
import zipfile
from pathlib import Path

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


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_each_pickle_protocol(tmp_path, protocol, is_zip):
    x, array = torch.randn(3, 2).bfloat16(), np.arange(20_000.0).reshape(2, -1)  # over one frame of 64 KiB
    plain = {"args": argparse.Namespace(lr=0.1), "seen": {1, "é"}, "id": b"\xff", "dir": Path("a"), "n": [2**70] * 300}
    saved = {"x": x, "same": x, "array": array.T, "state": torch.nn.Linear(2, 2).state_dict(), "plain": plain}
    torch.save(saved, tmp_path / "a.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    loaded = load_tensors(tmp_path / "a.pt")
    assert loaded.pop("plain") == saved.pop("plain")
    torch.testing.assert_close(loaded, saved | {"array": torch.from_numpy(array).T}, rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [4, 5])
def test_code_is_refused_in_newer_protocols_too(tmp_path, protocol):
    payload = MakesFolder(tmp_path / "ran")
    for value in (payload, np.array([payload]), torch.nn.Linear(2, 2)):
        torch.save(value, tmp_path / "a.pt", pickle_protocol=protocol)
        with pytest.raises(FplintError, match="could run code"):
            load_tensors(tmp_path / "a.pt")
    assert not payload.path.exists()


@pytest.mark.parametrize("kind", [b"pathlib._local\nPosixPath", b"pathlib\nPosixPath", b"pathlib\nWindowsPath"])
def test_a_path_from_any_python(tmp_path, kind):
    # The first is what Python 3.13.0 makes of pickle.dumps(Path("/runs/a"), 2).
    pickled = b"\x80\x02c" + kind + b"\nq\x00X\x07\x00\x00\x00/runs/aq\x01\x85q\x02Rq\x03."
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickled)
        archive.writestr("a/version", "3")
    assert load_tensors(tmp_path / "a.pt").as_posix() == "/runs/a"
