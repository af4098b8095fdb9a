"""A `torch.save` file that has an earlier one's tensors shares its blocks."""

import contextlib
import errno
import os
import sys
import time
import zipfile

import pytest
import torch

from megatron_plugin import FastCkptConfig
from megatron_plugin.errors import SaveError
from megatron_plugin.saving import repeats
from megatron_plugin.saving.checkpointer import Checkpointer
from megatron_plugin.stores.posix import PosixStore
from megatron_plugin.timing.clock import Clock
from megatron_plugin.torchfiles.torch_file import save_torch_file
from tests.support import faults
from tests.support.checkpoints import examine
from tests.support.tensors import assert_same_bits, awkward_tensors


class Saves:
    def __init__(self, directory):
        self.directory = directory
        self.clock = Clock(FastCkptConfig(block_size="64KiB", log_file=os.devnull))
        self.checkpointer = Checkpointer(self.clock.config, self.clock)
        self.repeats = repeats.DuplicateSaves(self.checkpointer.resources)

    def save(self, name, state):
        store = PosixStore(self.directory / name, self.clock.config.timeout)
        with self.clock.timing(1, store.path) as timed:
            save_torch_file(self.checkpointer, {"state": state, "name": name}, store, self.repeats)
        return timed.record

    def wrote(self, name, state):
        """Whether the save wrote tensors, by the file layer's count. Its record must say the same."""
        path = self.directory / name
        with faults.intercept("pwrite", lambda real, *given: real(*given), where=lambda p: name in p) as hits:
            record = self.save(name, state)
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
        saves.repeats.forget()
    assert saves.wrote("last.ckpt", state)
    saves.assert_holds("last.ckpt", state)


def test_a_file_can_be_saved_over_itself(saves):
    assert [saves.wrote("top.ckpt", weights()) for _ in range(2)] == [True, False]
    saves.assert_holds("top.ckpt", weights())


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failure_keeps_both_old_files_and_leaves_nothing_else(saves, call):
    saves.wrote("last.ckpt", weights(1))
    saves.wrote("top.ckpt", weights())
    full = faults.failing(call, errno.ENOSPC, where=lambda path: "last.ckpt" in path)
    with full, pytest.raises(SaveError, match="ENOSPC"):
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
    gone = faults.intercept(
        "fsync", lambda real, file: os.unlink(faults.path_of(file)), where=lambda path: "last.ckpt" in path
    )
    with gone, pytest.raises(SaveError, match="ENOENT"):
        saves.save("last.ckpt", weights())
    saves.assert_holds("last.ckpt", weights(1))


def test_the_record_counts_a_comparison_that_began_with_another_file(saves, monkeypatch):
    saves.wrote("top.ckpt", weights())
    saves.wrote("ema.ckpt", weights(1))
    checksum_now = repeats.checksum_now
    monkeypatch.setattr(repeats, "checksum_now", lambda *given: time.sleep(0.05) or checksum_now(*given))
    record = saves.save("last.ckpt", weights(1))
    assert record.is_linked and record.stage_s >= 0.05


def test_a_plan_is_kept_while_the_storages_have_the_same_sizes(saves):
    states, plans = [weights(), {"other": weights(1)["w"].view(torch.int32)}, {"w": torch.ones(7)}], []
    for state in states:
        saves.save("last.ckpt", state)
        saves.assert_holds("last.ckpt", state)
        plans.append(saves.checkpointer.plans[0])
    assert plans[0] is plans[1] is not plans[2]


def test_a_save_that_cuts_into_another_in_the_same_directory_leaves_both_whole(saves):
    def as_a_signal_handler(frame, *_):
        if frame.f_code.co_name == "_fill":
            sys.setprofile(None)
            saves.save("preempted.ckpt", weights(1))

    sys.setprofile(as_a_signal_handler)
    saves.save("last.ckpt", weights())
    saves.assert_holds("last.ckpt", weights())
    saves.assert_holds("preempted.ckpt", weights(1))


def test_without_reflinks_it_is_written_again_uncompared_and_one_warning_says_so(
    tmp_path, caplog, monkeypatch
):
    def refuse(target, source):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    saves = Saves(tmp_path)
    monkeypatch.delattr(repeats, "checksum_now")
    with faults.reflinks_through(refuse):
        assert all(saves.wrote(name, weights()) for name in ("a.ckpt", "b.ckpt", "c.ckpt"))
    saves.assert_holds("b.ckpt", weights())
    assert caplog.text.count("takes no reflink") == 1
