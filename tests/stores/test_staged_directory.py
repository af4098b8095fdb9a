"""A directory that takes another's place, and the choice of how to write its files."""

import contextlib
import errno
import itertools
import os
from unittest import mock

import pytest

from megatron_plugin.stores import libc
from megatron_plugin.stores.posix import PosixStore
from megatron_plugin.stores.staged_directory import StagedDirectory, restore_replaced
from megatron_plugin.stores.unsynced import Pace

GB = 10**9


class Killed(BaseException):
    pass


def staged(path, text):
    directory = StagedDirectory(str(path))
    directory.begin()
    with open(f"{directory.hidden_path}/weights", "w") as file:
        file.write(text)
    return directory


def contents(path):
    return {file.name: file.read_text() for file in path.iterdir()}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_rename_leaves_the_old_directory_or_the_new(tmp_path, can_exchange):
    rename, found = os.rename, []
    for renames in range(5):
        (path := tmp_path / str(renames) / "step").mkdir(parents=True)
        for name in ("weights", "stale", "notes"):
            (path / name).write_text("old")
        directory, calls = staged(path, "new"), itertools.count()

        def rename_until_killed(*paths, calls=calls, renames=renames):
            if next(calls) >= renames:
                raise Killed
            rename(*paths)

        exchange = libc.exchange if can_exchange else lambda *_: errno.EINVAL
        with (
            mock.patch("os.rename", rename_until_killed),
            mock.patch.object(libc, "exchange", exchange),
            contextlib.suppress(Killed),
        ):
            directory.publish(superseded={"stale"})
            directory.release()
        restore_replaced(str(path.parent))
        found.append(contents(path))
    old, new = dict.fromkeys(("weights", "stale", "notes"), "old"), {"weights": "new", "notes": "old"}
    assert found == [old] * found.count(old) + [new] * found.count(new) and found[0] != found[-1]
    assert os.listdir(path.parent) == ["step"]


def test_the_next_save_removes_a_dead_saves_directory_and_not_a_living_ones(tmp_path):
    living, dead = staged(tmp_path / "a", "a"), staged(tmp_path / "b", "b")
    os.close(dead._temporary._fd)  # The death of its process would do that.
    staged(tmp_path / "c", "c").release()
    assert os.path.exists(living.hidden_path) and not os.path.exists(dead.hidden_path)
    living.release()
    assert not os.listdir(tmp_path)


def test_a_link_to_the_directory_stays_a_link(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "step").symlink_to("elsewhere")
    staged(tmp_path / "step", "new").publish(())
    assert (tmp_path / "step").is_symlink() and contents(tmp_path / "elsewhere") == {"weights": "new"}


def test_the_page_cache_is_used_unless_storage_has_shown_that_it_is_faster(tmp_path):
    pace, store = Pace(), PosixStore(tmp_path)
    assert not pace.prefers_direct(store, 1000)
    pace.note(GB, write_s=0.5, sync_s=5.0, was_direct=False)
    assert not pace.prefers_direct(store, GB)
    pace.note(GB, write_s=1.0, sync_s=0.1, was_direct=False)
    assert pace.prefers_direct(store, GB)
    pace.note(GB, write_s=2.0, sync_s=0.0, was_direct=True)
    pace.note(GB, write_s=1.0, sync_s=0.1, was_direct=False)
    assert not pace.prefers_direct(store, GB), "a quick flush has misled it once already"


def test_the_probe_for_a_large_file_leaves_nothing(tmp_path):
    Pace().prefers_direct(PosixStore(tmp_path), GB)
    assert not os.listdir(tmp_path)
