"""Megatron's trackers, and which checkpoint a resume chooses."""

import errno
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import DamagedCheckpointError, FastWriter
from megatron_plugin.errors import LoadError
from megatron_plugin.format.trackers import STATE_TRACKER, TEXT_TRACKER, Position
from megatron_plugin.runs import choice as choosing
from megatron_plugin.runs.catalog import Catalog
from megatron_plugin.runs.namings import MegatronNaming
from megatron_plugin.stores.posix import PosixStore
from tests.support import faults


@pytest.fixture
def run(tmp_path):
    for iteration in (3, 6, 9):
        dcp.save({"a": torch.ones(9)}, storage_writer=FastWriter(tmp_path / Position(iteration).name))
    (tmp_path / TEXT_TRACKER).write_text("9")
    torch.save({"step": torch.tensor(9)}, tmp_path / STATE_TRACKER)
    return tmp_path


def choose(run, fallback=True):
    wish = choosing.ResumeRequest(no_fallback=None if fallback else choosing.FALLBACK_OFF)
    return choosing.choose(Catalog(PosixStore(run), MegatronNaming()), wish, {})


@pytest.mark.parametrize(
    "text", [b"6", b" 6 \n", b"6\r\n", b"0000006", b"\xef\xbb\xbf6\r\n", b"\n\t6", "6\r\n".encode("utf-16")]
)
def test_an_edited_text_tracker_is_read_as_meant(run, text):
    (run / STATE_TRACKER).unlink()
    (run / TEXT_TRACKER).write_bytes(text)
    choice = choose(run)
    assert (choice.name, choice.notes) == ("iter_0000006", [])


def test_a_disagreement_is_reported_with_the_winner(run):
    (run / TEXT_TRACKER).write_text("6")
    choice = choose(run)
    assert choice.name == "iter_0000009"
    assert "iter_0000006" in choice.notes[0] and f"{STATE_TRACKER} wins" in choice.notes[0]


@pytest.mark.parametrize("emptied", [[TEXT_TRACKER], [STATE_TRACKER], [TEXT_TRACKER, STATE_TRACKER]])
def test_an_empty_tracker(run, emptied):
    for name in emptied:
        (run / name).write_bytes(b"")
    choice = choose(run)
    assert choice.name == "iter_0000009" and "it is empty" in choice.notes[0]


@pytest.mark.parametrize("damage", ["missing", "no metadata", "short file"])
def test_the_named_directory_is_not_whole(run, damage):
    newest = run / "iter_0000009"
    if damage == "missing":
        shutil.rmtree(newest)
    elif damage == "no metadata":
        (newest / ".metadata").unlink()
    else:
        (newest / faults.data_files(newest)[0]).write_bytes(b"PK")
    choice = choose(run)
    assert choice.name == "iter_0000006" and choice.fell_back and "iter_0000009" in choice.notes[0]
    with pytest.raises(DamagedCheckpointError, match="Fallback is off"):
        choose(run, fallback=False)


def test_no_whole_checkpoint_is_an_error_and_never_step_zero(run):
    for metadata in run.glob("*/.metadata"):
        metadata.unlink()
    with pytest.raises(DamagedCheckpointError, match="no whole checkpoint"):
        choose(run)


def test_a_passing_io_error_is_not_damage(run):
    with faults.failing("stat", errno.EIO), pytest.raises(LoadError, match="EIO"):
        choose(run)


def test_a_directory_that_cannot_be_listed_is_not_missing(run):
    newest = {"where": lambda path: path.endswith("iter_0000009")}
    with faults.failing("scandir", errno.ESTALE, **newest), pytest.raises(LoadError, match="ESTALE"):
        choose(run)


@pytest.mark.parametrize("name", [TEXT_TRACKER, "iter_0000009/.metadata"])
def test_a_file_past_its_limit_is_refused_unread(run, name):
    os.truncate(run / name, 5 << 30)
    assert "limit" in choose(run).notes[0]
