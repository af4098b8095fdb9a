"""What `keep` deletes and spares. test_tracker_histories.py holds it to a model; these name the cases."""

import errno
import os
import shutil
import threading

import pytest

from megatron_plugin import FastCkptConfig
from megatron_plugin.cli import main
from megatron_plugin.errors import ConfigError, LoadError
from megatron_plugin.format import index
from megatron_plugin.format.lineage import LINEAGE_FILE
from megatron_plugin.integrity.formats import dcp
from megatron_plugin.run.directory import RunDirectory, RunOptions
from megatron_plugin.runs.namings import MegatronNaming, NemoNaming
from megatron_plugin.stores.posix import PosixStore
from tests.support import faults
from tests.support.commands import command
from tests.support.trainer import Trainer

pytestmark = pytest.mark.usefixtures("one_rank")


def train(run, steps, *, resume=None, **settings):
    trainer = Trainer(run, **settings)
    trainer.resume(resume)
    for step in steps:
        trainer.save(step, step)
    return trainer


def steps_in(run):
    return sorted(int(path.name[5:]) for path in run.glob("iter_*"))


def in_step(step):
    return {"where": lambda path: f"iter_{step:07d}" in path}


@pytest.mark.parametrize("call", ["scandir", "stat"])
def test_a_directory_that_cannot_be_read_stays_and_the_rest_goes(tmp_path, call, caplog):
    trainer = train(tmp_path, [1, 2, 3], keep=9)
    trainer.run.directory._keep = 1
    with faults.failing(call, errno.EACCES, **in_step(2)):
        trainer.save(4, 4)
    assert steps_in(tmp_path) == [2, 4] and "iter_0000002 is neither counted nor deleted" in caplog.text


def test_a_directory_that_cannot_be_deleted_holds_up_no_other(tmp_path, caplog):
    train(tmp_path, [1, 2, 3])
    with (
        faults.failing("rename", errno.EACCES, **in_step(1)),
        faults.failing("unlink", errno.EACCES, **in_step(1)),
    ):
        train(tmp_path, [4], keep=1)
    assert steps_in(tmp_path) == [1, 4] and "could not delete" in caplog.text


def test_it_reads_no_list_of_shards_beside_training(tmp_path, monkeypatch):
    train(tmp_path, [1, 2, 3])
    trainer, parsed = train(tmp_path, [], keep=2), []
    monkeypatch.setattr(dcp, "parse_index", lambda *args, **kwargs: parsed.append(args))
    monkeypatch.setattr(index, "_unpickled", lambda *args, **kwargs: parsed.append(args))
    trainer.save(4, 4)
    assert steps_in(tmp_path) == [3, 4] and not parsed


def test_it_works_where_directories_cannot_be_renamed(tmp_path):
    with faults.failing("rename", errno.ENOSYS, where=os.path.isdir):
        train(tmp_path, [1, 2, 3, 4], keep=2)
    assert steps_in(tmp_path) == [3, 4] and not list(tmp_path.glob(".*"))


def test_links_exports_and_a_later_save_in_progress_stay(tmp_path):
    train(run := tmp_path / "run", [1, 3])
    (run / "iter_0000001").rename(tmp_path / "elsewhere")
    (run / "iter_0000001").symlink_to(tmp_path / "elsewhere")
    (run / "iter_0000002").mkdir()
    (run / "iter_0000002/model.safetensors").touch()
    (run / "iter_0000009").mkdir()
    (run / "loop").symlink_to("loop")
    train(run, [4], keep=1)
    assert steps_in(run) == [1, 2, 4, 9] and (tmp_path / "elsewhere/.metadata").exists()


def test_a_directory_in_an_unknown_format_is_neither_counted_nor_judged(tmp_path):
    train(tmp_path, [1, 2])
    (tmp_path / "iter_0000003").mkdir()
    (tmp_path / "iter_0000003/model.safetensors").touch()
    catalog = train(tmp_path, [4], keep=2).run.directory.catalog
    assert steps_in(tmp_path) == [2, 3, 4]
    checkup = catalog.examine("iter_0000003")
    assert not checkup.flaw() and not catalog.is_unfinished("iter_0000003", checkup)


def test_a_committed_checkpoint_with_only_foreign_files_left_is_damaged(tmp_path):
    train(tmp_path, [1, 2])
    for path in (tmp_path / "iter_0000002").iterdir():
        path.unlink()
    (tmp_path / "iter_0000002/scores.bin").touch()
    assert Trainer(tmp_path).resume() == 1
    assert "iter_0000002: damaged" in command("verify", tmp_path, status=1)


@pytest.mark.parametrize(("directory", "kind"), [("hdfs://cluster/run", "torch_dist"), ("run", "zarr")])
def test_keep_is_refused_at_start_up_where_it_cannot_work(directory, kind):
    with pytest.raises(ConfigError, match="keep=2 can't work"):
        RunDirectory(RunOptions(directory, MegatronNaming(), format=kind), FastCkptConfig(keep=2))


@pytest.mark.parametrize("content", [b"", b"[" * 10**5, b'{"format": 2}', b'{"format": 1, "checkpoints": 3}'])
def test_without_a_usable_lineage_checkpoints_go_by_number(tmp_path, content, caplog):
    train(tmp_path, [1, 2, 3])
    (tmp_path / LINEAGE_FILE).write_bytes(content)
    shutil.rmtree(tmp_path / "iter_0000003")
    trainer = Trainer(tmp_path, keep=2)
    assert trainer.resume() == 2 and "go by number" in caplog.text
    trainer.save(4, 4)
    assert steps_in(tmp_path) == [2, 4]


def test_a_resume_gives_up_on_a_listing_that_hangs(tmp_path):
    train(tmp_path, [1])
    answered = threading.Event()
    hanging = faults.intercept("scandir", lambda real, path: (answered.wait(8), real(path))[1], **in_step(1))
    with hanging, pytest.raises(LoadError, match="timeout"):
        Trainer(tmp_path, timeout=0.3).resume()
    answered.set()


def test_verify_names_what_a_rollback_left_behind(tmp_path, capsys):
    train(tmp_path, [3, 6])
    train(tmp_path, [4], resume=3)
    assert main(["verify", str(tmp_path)]) == 0
    notes = [line for line in capsys.readouterr().out.splitlines() if "no resume falls back" in line]
    assert [note[:12] for note in notes] == ["iter_0000006"]


def test_a_link_does_not_count(tmp_path):
    train(run := tmp_path / "run", [1, 2])
    (run / "iter_0000002").rename(tmp_path / "archive")
    (run / "iter_0000002").symlink_to(tmp_path / "archive")
    train(run, [3], keep=2)
    assert steps_in(run) == [1, 2, 3]


@pytest.mark.parametrize("has_lineage", [True, False])
def test_one_that_has_lost_its_metadata_is_damage_and_stays(tmp_path, has_lineage):
    train(tmp_path, [1, 2])
    (tmp_path / "iter_0000001/.metadata").unlink()
    if not has_lineage:
        (tmp_path / LINEAGE_FILE).unlink()
    train(tmp_path, [3], keep=1)
    assert steps_in(tmp_path) == [1, 3]


def test_a_deletion_in_place_that_was_cut_off_is_finished_later(tmp_path):
    train(tmp_path, [1])
    with faults.failing("rename", errno.ENOSYS, where=os.path.isdir):
        with faults.failing("listdir", errno.EIO, **in_step(1)):
            train(tmp_path, [2], keep=1)
        assert steps_in(tmp_path) == [1, 2] and not (tmp_path / "iter_0000001/.metadata").exists()
        train(tmp_path, [3], keep=1)
    assert steps_in(tmp_path) == [3]


def test_a_directory_that_is_not_ours_to_enter_is_no_nemo_checkpoint(tmp_path):
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "a.ckpt").touch()
    with faults.failing("stat", errno.EACCES, where=lambda path: "lost+found/" in path):
        assert NemoNaming().names(PosixStore(tmp_path)) == ["a.ckpt"]


def test_keep_works_in_a_directory_with_a_relative_path(tmp_path, monkeypatch, one_rank):
    monkeypatch.chdir(tmp_path)
    trainer = Trainer("a/run", keep=1)
    for step in (1, 2):
        trainer.save(step, step)
    assert [path.name for path in tmp_path.glob("a/run/iter_*")] == ["iter_0000002"]


def test_a_fallback_passes_over_a_directory_in_an_unknown_format(tmp_path):
    train(tmp_path, [1])
    (tmp_path / "iter_0000002").mkdir()
    (tmp_path / "iter_0000002/model.safetensors").touch()
    train(tmp_path, [3])
    (tmp_path / "iter_0000003/.metadata").unlink()
    (tmp_path / LINEAGE_FILE).unlink()
    trainer = Trainer(tmp_path)
    assert trainer.resume() == 1 and "iter_0000002" not in trainer.alerts[0].text
