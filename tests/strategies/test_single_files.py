"""A `torch.save` file that has an earlier one's tensors shares its blocks."""

import contextlib
import errno
import os
import time
import zipfile

import pytest
import torch

from megatron_plugin import FastCkptConfig
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.timing.clock import Clock
from megatron_plugin.torchfiles import single_files
from megatron_plugin.torchfiles.single_files import SingleFiles
from megatron_plugin.torchfiles.torch_file import TorchFile
from tests.support import faults
from tests.support.checkpoints import examine
from tests.support.tensors import assert_same_bits, awkward_tensors


class Saves:
    def __init__(self, directory):
        self.directory = directory
        self.clock = Clock(FastCkptConfig(block_size="64KiB", log_file=os.devnull))
        self.files = SingleFiles(self.clock)

    def wrote(self, name, state):
        """Whether the save wrote tensors, by the file layer's count. Its record must say the same."""
        path = self.directory / name
        with (
            faults.intercept("pwrite", lambda real, *given: real(*given), where=lambda p: name in p) as hits,
            self.clock.timing(1, str(path)) as timed,
        ):
            self.files.save({"state": state, "name": name}, str(path))
        record = timed.record
        assert (record.bytes, record.is_linked) == ((path.stat().st_size, False) if hits else (0, True))
        assert min(record.plan_s, record.stage_s, record.write_s, record.commit_s) > 0
        return bool(hits)

    def assert_holds(self, name, state):
        path = self.directory / name
        for mmap in (False, True):
            loaded = torch.load(path, weights_only=True, mmap=mmap)
            assert loaded["name"] == name
            assert_same_bits(loaded["state"], state)
        assert zipfile.ZipFile(path).testzip() is None and not examine(path, contents=True).problems
        assert not list(self.directory.glob(".*"))


@pytest.fixture
def saves(reflinks):
    directory, are_real = reflinks
    with contextlib.nullcontext() if are_real else faults.imitate_reflinks():
        yield Saves(directory)


def weights(seed=0):
    return {"w": torch.randn(300, 300, generator=torch.Generator().manual_seed(seed))}


@pytest.mark.parametrize("fate", ["deleted", "replaced", "damaged"])
@pytest.mark.parametrize("names", [("top.ckpt", "last.ckpt"), ("last.ckpt", "top.ckpt")])
def test_tensors_are_written_once_and_each_file_outlives_the_other(saves, names, fate):
    state, (lost, kept) = awkward_tensors() | weights(), names
    assert [saves.wrote(name, state) for name in ("top.ckpt", "last.ckpt")] == [True, False]
    if fate == "deleted":
        os.unlink(saves.directory / lost)
    elif fate == "replaced":
        assert saves.wrote(lost, weights(1))
    else:
        faults.flip_bit(saves.directory / lost, 200_000)
    saves.assert_holds(kept, state)


def test_a_file_takes_no_more_space_than_its_size(saves):
    saves.wrote("top.ckpt", {"w": torch.ones(4 << 20)})
    status = (saves.directory / "top.ckpt").stat()
    assert status.st_blocks * 512 < status.st_size + (1 << 20)


def test_a_change_in_place_is_written(saves):
    saves.wrote("top.ckpt", state := weights())
    state["w"].data[-1, -1] += 1
    assert saves.wrote("last.ckpt", state)
    saves.assert_holds("top.ckpt", weights())
    saves.assert_holds("last.ckpt", state)


def test_each_of_two_states_with_one_structure_finds_its_own_twin(saves):
    states = {"top.ckpt": weights(), "ema.ckpt": weights(1), "b.ckpt": weights(1), "a.ckpt": weights()}
    assert [saves.wrote(*save) for save in states.items()] == [True, True, False, False]
    for save in states.items():
        saves.assert_holds(*save)


@pytest.mark.parametrize("fate", ["deleted", "replaced", "damaged", "forgotten"])
def test_an_earlier_file_that_is_no_longer_as_it_was_saved_is_not_shared(saves, fate):
    saves.wrote("top.ckpt", state := weights())
    top = saves.directory / "top.ckpt"
    if fate == "deleted":
        top.unlink()
    elif fate == "replaced":
        Saves(saves.directory).wrote("top.ckpt", weights(1))
    elif fate == "damaged":
        saved_at = top.stat().st_mtime_ns
        while top.stat().st_mtime_ns == saved_at:  # the filesystem's clock is coarse
            faults.flip_bit(top, 200_000)
    else:
        saves.files.forget()
    assert saves.wrote("last.ckpt", state)
    saves.assert_holds("last.ckpt", state)


def test_a_file_can_be_saved_over_itself(saves):
    assert [saves.wrote("top.ckpt", weights()) for _ in range(2)] == [True, False]
    saves.assert_holds("top.ckpt", weights())


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failure_keeps_both_old_files_and_leaves_nothing_else(saves, call):
    saves.wrote("last.ckpt", weights(1))
    saves.wrote("top.ckpt", weights())
    with faults.failing(call, errno.ENOSPC, where=lambda path: "last.ckpt" in path), pytest.raises(OSError):
        saves.wrote("last.ckpt", weights())
    saves.assert_holds("last.ckpt", weights(1))
    saves.assert_holds("top.ckpt", weights())


def test_a_clone_that_stops_short_without_an_error_is_not_used(tmp_path, caplog):
    saves = Saves(tmp_path)
    with faults.reflinks_through(lambda target, source: os.sendfile(target, source, 0, 100 << 10)):
        assert all(saves.wrote(name, weights()) for name in ("top.ckpt", "last.ckpt"))
    saves.assert_holds("last.ckpt", weights())
    assert "the clone is incomplete" in caplog.text


def test_a_file_that_is_gone_before_its_ending_replaces_nothing(saves):
    saves.wrote("last.ckpt", weights(1))
    saves.wrote("top.ckpt", weights())
    file = TorchFile(weights(), str(saves.directory / "last.ckpt"), IoResources(FastCkptConfig()))
    with pytest.raises(FileNotFoundError):
        file.publish(str(saves.directory / ".gone"), [0] * len(file.sources))
    saves.assert_holds("last.ckpt", weights(1))


def test_the_record_counts_a_comparison_that_began_with_another_file(saves, monkeypatch):
    saves.wrote("top.ckpt", weights())
    saves.wrote("ema.ckpt", weights(1))
    checksums = single_files._checksums
    monkeypatch.setattr(single_files, "_checksums", lambda file: time.sleep(0.05) or checksums(file))
    with saves.clock.timing(1, path := str(saves.directory / "last.ckpt")) as timed:
        saves.files.save({"state": weights(1), "name": "last.ckpt"}, path)
    assert timed.record.is_linked and timed.record.stage_s >= 0.05


def test_without_reflinks_it_is_written_again_and_one_warning_says_so(tmp_path, caplog):
    def refuse(target, source):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    saves = Saves(tmp_path)
    with faults.reflinks_through(refuse):
        assert all(saves.wrote(name, weights()) for name in ("a.ckpt", "b.ckpt", "c.ckpt"))
    saves.assert_holds("b.ckpt", weights())
    assert caplog.text.count("takes no reflink") == 1
