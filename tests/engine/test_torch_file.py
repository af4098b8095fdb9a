"""Whole objects in one file, as `torch.save` writes them."""

import errno
import os
import zipfile

import pytest
import torch

from megatron_plugin.errors import SaveError
from tests.support import faults
from tests.support.checkpoints import examine, save_file
from tests.support.tensors import assert_same_bits, awkward_tensors


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_it_and_shared_storage_stays_shared(tmp_path, mmap):
    state = awkward_tensors()
    save_file({"state": state, "step": 3}, tmp_path / "a.ckpt")
    loaded = torch.load(tmp_path / "a.ckpt", weights_only=True, mmap=mmap)
    assert loaded["step"] == 3
    assert_same_bits(loaded["state"], state)
    assert (
        len({loaded["state"][key].untyped_storage().data_ptr() for key in ("whole", "transposed", "offset")})
        == 1
    )
    assert zipfile.ZipFile(tmp_path / "a.ckpt").testzip() is None


def test_more_members_than_a_plain_zip_holds(tmp_path):
    save_file([torch.tensor(index) for index in range(66_000)], tmp_path / "a.ckpt")
    assert len(zipfile.ZipFile(tmp_path / "a.ckpt").namelist()) == 66_003
    assert torch._C.PyTorchFileReader(str(tmp_path / "a.ckpt")).get_record("data/65999") == (65_999).to_bytes(
        8, "little"
    )


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_failure_keeps_the_old_file_and_leaves_nothing_else(tmp_path, call):
    save_file("old", tmp_path / "a.ckpt")
    full = faults.failing(call, errno.ENOSPC, where=lambda path: "a.ckpt" in path)
    with full, pytest.raises(SaveError, match=r"a\.ckpt failed .*ENOSPC"):
        save_file("new", tmp_path / "a.ckpt")
    assert os.listdir(tmp_path) == ["a.ckpt"] and torch.load(tmp_path / "a.ckpt") == "old"


def test_what_cannot_be_pickled_raises_what_it_does_under_torch(tmp_path):
    for save in (torch.save, save_file):
        with pytest.raises(TypeError, match="cannot pickle 'generator'"):
            save((number for number in ()), tmp_path / "a.ckpt")


def test_a_flipped_bit_is_found(tmp_path):
    save_file(torch.ones(100_000), tmp_path / "a.ckpt")
    assert not examine(tmp_path / "a.ckpt", contents=True).problems
    faults.flip_bit(tmp_path / "a.ckpt", 200_000)
    assert "CRC-32" in str(examine(tmp_path / "a.ckpt", contents=True).problems[0])
