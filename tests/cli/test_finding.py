"""`verify` and `inspect` on trees of checkpoints, and on several paths."""

import errno
import importlib.metadata
import os

import pytest
import torch

from megatron_plugin.cli import main
from megatron_plugin.format.trackers import TEXT_TRACKER
from tests.support import faults
from tests.support.commands import command, report, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def small(directory):
    return save(directory, {"w": torch.ones(3)})


def statuses(document, root):
    return [(os.path.relpath(found["path"], root), found["status"]) for found in document["checkpoints"]]


@pytest.mark.parametrize("name", ["verify", "inspect"])
def test_verls_tree_is_found_and_its_tracker_understood(tmp_path, name):
    names = [f"global_step_{step}/{role}/dist_ckpt" for step in (9, 10) for role in ("actor", "critic")]
    for inner in names:
        small(tmp_path / inner)
    (tmp_path / TEXT_TRACKER).write_text("10")
    document = report(name, tmp_path)
    assert statuses(document, tmp_path) == [(inner, "whole") for inner in names]
    assert document["trackers"] == {TEXT_TRACKER: "global_step_10"} and not document["notes"]
    assert all(inner in command(name, tmp_path) for inner in names)

    (tmp_path / names[3] / ".metadata").unlink()
    assert f"global_step_10, which {TEXT_TRACKER} names, is damaged" in command(name, tmp_path, status=1)
    (tmp_path / TEXT_TRACKER).write_text("20")
    assert f"global_step_20, which {TEXT_TRACKER} names, is missing" in command(name, tmp_path, status=1)


def test_non_persistent_checkpoints_are_checked_with_their_own_tracker(tmp_path):
    for folder, step in ((tmp_path, 10), (tmp_path / "non_persistent", 12)):
        small(folder / f"iter_{step:07d}")
        (folder / TEXT_TRACKER).write_text(str(step))
    assert report("verify", tmp_path)["trackers"] == {
        TEXT_TRACKER: "iter_0000010",
        f"non_persistent/{TEXT_TRACKER}": "iter_0000012",
    }
    (tmp_path / "non_persistent/iter_0000012/.metadata").unlink()
    assert "non_persistent/iter_0000012: damaged" in command("verify", tmp_path, status=1)


def test_links_are_followed_once_and_never_upwards(tmp_path):
    root = tmp_path / "root"
    small(root / "a/b/step-1"), small(tmp_path / "elsewhere/step-2"), small(tmp_path / "unrelated/step-3")
    links = {"a/b/loop": root, "a/up": tmp_path, "again": root / "a", "self": root / "self"}
    for name, target in (links | {"moved": tmp_path / "elsewhere"}).items():
        (root / name).symlink_to(target)
    assert statuses(report("verify", root), root) == [("a/b/step-1", "whole"), ("moved/step-2", "whole")]


def test_several_paths_are_each_checked_once(tmp_path):
    first, second = small(tmp_path / "one/ckpt"), small(tmp_path / "two/ckpt")
    (second / ".metadata").unlink()
    arguments = ("verify", first, f"{second}/", first, tmp_path / "two")
    assert statuses(report(*arguments, status=1), tmp_path) == [
        ("one/ckpt", "whole"),
        ("two/ckpt", "unfinished"),
    ]
    assert f"{first}: whole\n{second}: unfinished" in command(*arguments, status=1)
    assert "ENOENT" in command("inspect", first, tmp_path / "gone", status=2)
    assert "empty" in command("inspect", "", status=2)


def test_a_directory_that_cannot_be_searched_is_not_passed_over(tmp_path):
    small(tmp_path / "open/ckpt"), small(tmp_path / "closed/ckpt")
    with faults.failing("scandir", errno.EIO, where=lambda path: path.endswith("closed")):
        text = command("verify", tmp_path, status=2)
    assert "open/ckpt: whole" in text and "closed was not searched" in text


def test_version(capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["--version"])
    assert not stopped.value.code
    assert capsys.readouterr().out == f"fast-ckpt {importlib.metadata.version('megatron-fast-ckpt')}\n"
