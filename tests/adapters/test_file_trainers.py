"""What also holds for each trainer that saves `torch.save` or safetensors files."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.adapters.driver import Driver, Job
from tests.adapters.drivers.file_trainers import FILE_TRAINERS
from tests.nemo_plugin.faults import flip_weight
from tests.support.commands import command, report
from tests.support.copies import listing

ON = {"FAST_CKPT": "1"}
ONLY_THE_LAST_STEP = 50


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(kind, id=kind.__name__, marks=getattr(pytest.mark, kind.marker))
        for kind in FILE_TRAINERS
    ],
)
def trainer(request: pytest.FixtureRequest) -> Iterator[Driver]:
    with contextlib.closing(request.param()) as driver:
        yield driver


@pytest.fixture(scope="module")
def stock(trainer: Driver, tmp_path_factory: pytest.TempPathFactory) -> Job:
    return trainer.train(tmp_path_factory.mktemp("stock")).succeeded()


@pytest.fixture(scope="module")
def saved(trainer: Driver, tmp_path_factory: pytest.TempPathFactory) -> Job:
    return trainer.train(tmp_path_factory.mktemp("saved"), variables=ON, until=6).succeeded()


def file_with_tensors(trainer: Driver, checkpoint: Path) -> Path:
    tensors = trainer.tensors_of(checkpoint)
    return tensors if tensors.is_file() else max(tensors.glob("*.distcp"), key=os.path.getsize)


@pytest.mark.parametrize("harm", ["cut", "missing"])
def test_after_a_cut_or_missing_file_the_job_falls_back_and_verify_names_it(
    trainer: Driver, saved: Job, stock: Job, tmp_path: Path, harm: str
) -> None:
    home = saved.copy_to(tmp_path)
    for checkpoint in trainer.paths(home, 6):
        file = file_with_tensors(trainer, checkpoint)
        os.truncate(file, file.stat().st_size // 2) if harm == "cut" else file.unlink()
    assert file.name in command("verify", trainer.directory(home), status=1)
    job = trainer.train(home, variables=ON, interval=ONLY_THE_LAST_STEP)
    assert job.losses == stock.losses[3:] and file.name in job.records("alert")[0]["text"]


def test_the_commands_work_on_our_run(trainer: Driver, saved: Job, tmp_path: Path) -> None:
    run = trainer.directory(home := saved.copy_to(tmp_path))
    assert report("verify", run, "--finite")["finite"]
    found = [checkpoint for checkpoint in report("inspect", run)["checkpoints"] if checkpoint["tensors"]]
    assert len(found) >= 2 and all(checkpoint["bytes"] for checkpoint in found)
    older, newer = trainer.paths(home, 3)[0], trainer.paths(home, 6)[0]
    command("diff", newer, saved.paths(6)[0])
    command("diff", older, newer, status=1)
    assert re.search(rf"Saves +{len(saved.records('save'))}\b", command("report", run))
    flip_weight(trainer.tensors_of(newer), trainer.tensor)
    checkpoints = report("verify", run, status=1)["checkpoints"]
    (named,) = {
        os.path.join(found["path"], problem["file"]) for found in checkpoints for problem in found["problems"]
    }
    assert named.startswith(str(trainer.tensors_of(newer)))


def test_the_commands_work_on_the_trainers_own_run(
    trainer: Driver, saved: Job, stock: Job, tmp_path: Path
) -> None:
    run = trainer.directory(home := stock.copy_to(tmp_path))
    weights = sorted(path.name for path in run.rglob("*.safetensors"))
    checkpoints = report("verify", run, status=2 if weights else 0)["checkpoints"]
    assert {checkpoint["status"] for checkpoint in checkpoints} == {"whole"}
    assert [name for checkpoint in checkpoints for name in checkpoint["files_without_checksum"]] == weights
    assert sum(bool(checkpoint["tensors"]) for checkpoint in report("inspect", run)["checkpoints"]) >= 3
    compared = report("diff", trainer.paths(home, 3)[0], saved.paths(6)[0], status=1)
    assert compared["tensors_compared"] and compared["values"] and not compared["shapes"]
    file = file_with_tensors(trainer, trainer.paths(home, 7)[0])
    os.truncate(file, file.stat().st_size // 2)
    assert file.name in command("verify", run, status=1)


def test_a_full_disk_raises_on_every_rank_and_loses_nothing(
    trainer: Driver, saved: Job, stock: Job, tmp_path: Path
) -> None:
    home = saved.copy_to(tmp_path)
    before = listing(trainer.directory(home), hidden=False)
    faults = {"disk_full_at": trainer.name_of_step_5.replace("5", "7"), "on_rank": trainer.ranks - 1}
    failed = trainer.train(home, variables=ON | {"FAST_CKPT_KEEP": "1"}, faults=faults)
    assert failed.statuses == [1] * trainer.ranks and all("ENOSPC" in output for output in failed.outputs)
    assert [record["step"] for record in failed.records("failure")] == [7]
    assert set(before) <= set(listing(trainer.directory(home)))
    assert trainer.train(home).losses == stock.losses[6:]


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_after_a_kill_at_any_file_operation_a_restart_goes_on_from_a_whole_step(
    trainer: Driver, stock: Job, tmp_path: Path, asynchronous: bool
) -> None:
    """The save of step 6 deletes step 3. Copies that differ only in hidden files share one restart."""
    home, copies, variables = tmp_path / "run", tmp_path / "copies", ON | {"FAST_CKPT_KEEP": "1"}
    trainer.train(home, variables=variables, until=3).succeeded()
    faults = {"copies": (str(trainer.directory(home)), str(copies))}
    job = trainer.train(
        home, variables=variables, until=6, asynchronous=asynchronous, faults=faults
    ).succeeded()
    assert {record["asynchronous"] for record in job.records("save")} == {asynchronous}
    assert job.steps_on_disk == [6]
    kills = sorted(copies.iterdir())
    by_what_shows = {repr(listing(kill / "checkpoints", hidden=False)): kill for kill in kills}
    assert len(kills) > 10
    resumed = set()
    for kill in by_what_shows.values():
        shutil.copytree(kill, without_us := kill.with_name("stock" + kill.name), symlinks=True)
        for restart in (trainer.train(without_us), trainer.train(kill, variables=ON)):
            assert restart.losses in (stock.losses[3:], stock.losses[6:]) and not restart.records("alert")
            resumed.add(7 - len(restart.losses))
    assert resumed == {3, 6}
