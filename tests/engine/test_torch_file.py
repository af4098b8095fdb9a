"""Whole objects in one file, as `torch.save` writes them."""

import errno
import os
import zipfile

import pytest
import torch

from megatron_plugin import FastCkptConfig
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.torchfiles.torch_file import TorchFile
from tests.support import faults
from tests.support.checkpoints import examine
from tests.support.tensors import assert_same_bits, awkward_tensors


def save(value, path):
    TorchFile(value, str(path), IoResources(FastCkptConfig(block_size="64KiB"))).write()


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_loads_it_and_shared_storage_stays_shared(tmp_path, mmap):
    state = awkward_tensors()
    save({"state": state, "step": 3}, tmp_path / "a.ckpt")
    loaded = torch.load(tmp_path / "a.ckpt", weights_only=True, mmap=mmap)
    assert loaded["step"] == 3
    assert_same_bits(loaded["state"], state)
    assert (
        len({loaded["state"][key].untyped_storage().data_ptr() for key in ("whole", "transposed", "offset")})
        == 1
    )
    assert zipfile.ZipFile(tmp_path / "a.ckpt").testzip() is None


def test_more_members_than_a_plain_zip_holds(tmp_path):
    save([torch.tensor(index) for index in range(66_000)], tmp_path / "a.ckpt")
    assert len(zipfile.ZipFile(tmp_path / "a.ckpt").namelist()) == 66_003
    assert torch._C.PyTorchFileReader(str(tmp_path / "a.ckpt")).get_record("data/65999") == (65_999).to_bytes(
        8, "little"
    )


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_a_failure_keeps_the_old_file_and_leaves_nothing_else(tmp_path, call):
    save("old", tmp_path / "a.ckpt")
    with faults.failing(call, errno.ENOSPC, where=lambda path: "a.ckpt" in path), pytest.raises(OSError):
        save("new", tmp_path / "a.ckpt")
    assert os.listdir(tmp_path) == ["a.ckpt"] and torch.load(tmp_path / "a.ckpt") == "old"


def test_a_flipped_bit_is_found(tmp_path):
    save(torch.ones(100_000), tmp_path / "a.ckpt")
    assert not examine(tmp_path / "a.ckpt", contents=True).problems
    faults.flip_bit(tmp_path / "a.ckpt", 200_000)
    assert "CRC-32" in str(examine(tmp_path / "a.ckpt", contents=True).problems[0])
