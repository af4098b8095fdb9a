"""What holds under `FAST_CKPT=1` for every trainer that has an adapter. The drivers are in conftest.py.

A run has seven steps. Most tests begin with a copy of one that saved steps 3 and 6, and then stopped.
"""

import json
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.adapters.driver import LAST_STEP, Driver, Job
from tests.nemo_plugin.faults import flip_weight
from tests.support.checkpoints import examine

ON = {"FAST_CKPT": "1"}
CHECKING = ON | {"FAST_CKPT_CHECK_RESUME": "on"}
ONLY_THE_LAST_STEP = 50  # as an interval between saves
FELL_BACK = "Fell back to the newest whole checkpoint"
DIFFERS = "The resumed state differs from the checkpoint"
UNKNOWN_FILES = {"model.other": b"in a format of its own"}


def files_of(checkpoint: Path) -> dict[str, bytes]:
    paths = [checkpoint, *checkpoint.rglob("*")]
    return {str(path.relative_to(checkpoint)): path.read_bytes() for path in paths if path.is_file()}


def add_unknown_directory(trainer: Driver, home: Path) -> None:
    """It stands where step 5 would, in the way of a fallback from step 6 and of `keep`."""
    (directory := trainer.directory(home) / trainer.name_of_step_5).mkdir()
    for name, content in UNKNOWN_FILES.items():
        (directory / name).write_bytes(content)


def flip_a_bit(trainer: Driver, home: Path, step: int) -> list[str]:
    """Damages each checkpoint of the step, and returns the names of the files."""
    damaged = []
    for checkpoint in trainer.paths(home, step):
        before = files_of(checkpoint)
        flip_weight(trainer.tensors_of(checkpoint), trainer.tensor)
        (changed,) = (name for name, content in files_of(checkpoint).items() if content != before[name])
        damaged.append(f"{checkpoint.name}/{changed}".removesuffix("/."))
    assert damaged, f"step {step} has no checkpoint"
    return damaged


def all_checkpoints(trainer: Driver, home: Path) -> dict[str, dict[str, bytes]]:
    return {
        path.name: files_of(path) for step in range(1, LAST_STEP + 1) for path in trainer.paths(home, step)
    }


def assert_resumed(job: Job, step: int, stock: Job) -> None:
    assert job.losses == stock.losses[step:]


def assert_found_as_saved(job: Job, step: int) -> None:
    (check,) = job.records("resume_check")
    assert (check["step"], check["resume_mismatches"], check["bytes_read"]) == (step, 0, 0), job.log
    assert check["tensors"] > 0 and check["values"] > 0 and "Not in the checkpoint" not in check["notes"]
    assert (
        job.output.count(f"all {check['tensors']} tensors and {check['values']} other values are as saved")
        == 1
    )
    assert "check_resume=on does nothing" not in job.output


def assert_says_once_that_it_lacks(job: Job, feature: str) -> None:
    assert job.succeeded().output.count(job.driver.lacks[feature]) == 1, job.output


def assert_refuses_damage(trainer: Driver, home: Path, reason: str, **options: object) -> None:
    damaged = flip_a_bit(trainer, home, 6)
    before = all_checkpoints(trainer, home)
    job = trainer.train(home, **options)
    assert job.statuses == [1] * trainer.ranks, job.output
    for output in job.outputs:
        error = output.rpartition("DamagedCheckpointError: ")[2]
        assert error != output and reason in error and any(name in error for name in damaged), output
    assert [alert["title"] for alert in job.records("alert")] == ["Resume failed"]
    assert not job.records("load") and all_checkpoints(trainer, home) == before


@pytest.fixture(scope="module")
def stock(trainer: Driver, tmp_path_factory: pytest.TempPathFactory) -> Job:
    """The unbroken run, by processes that can't import the plugin."""
    job = trainer.train(tmp_path_factory.mktemp("stock"))
    assert len(job.losses) == len(set(job.losses)) == LAST_STEP, "equal losses would hide a wrong resume"
    return job


@pytest.fixture(scope="module")
def saved(trainer: Driver, tmp_path_factory: pytest.TempPathFactory) -> Job:
    return trainer.train(tmp_path_factory.mktemp("saved"), variables=ON, until=6).succeeded()


@pytest.fixture
def home(saved: Job, tmp_path: Path) -> Path:
    return saved.copy_to(tmp_path / "run")


@dataclass(frozen=True)
class Fallback:
    job: Job
    damaged: list[str]
    checkpoints_before: dict[str, dict[str, bytes]]


@pytest.fixture(scope="module")
def fallback(trainer: Driver, saved: Job, tmp_path_factory: pytest.TempPathFactory) -> Fallback:
    """A restart after a bit of step 6 has flipped. It does not save that step again."""
    home = saved.copy_to(tmp_path_factory.mktemp("fallback"))
    damaged = flip_a_bit(trainer, home, 6)
    before = all_checkpoints(trainer, home)
    add_unknown_directory(trainer, home)
    return Fallback(
        trainer.train(home, variables=CHECKING, interval=ONLY_THE_LAST_STEP).succeeded(), damaged, before
    )


@pytest.fixture(scope="module")
def keeping_two(trainer: Driver, saved: Job, tmp_path_factory: pytest.TempPathFactory) -> Job:
    """A restart that saves step 7."""
    home = saved.copy_to(tmp_path_factory.mktemp("keep"))
    add_unknown_directory(trainer, home)
    return trainer.train(home, variables=CHECKING | {"FAST_CKPT_KEEP": "2"}).succeeded()


@pytest.fixture(scope="module")
def rolled_back(trainer: Driver, saved: Job, tmp_path_factory: pytest.TempPathFactory) -> Job:
    """A restart from step 3 that saves only step 7, so that the abandoned step 6 lies between the two.

    Its framework loses one of Adam's moments after the load.
    """
    home = saved.copy_to(tmp_path_factory.mktemp("rollback"))
    faults = {"loses_a_moment_after": trainer.loads_optimizer}
    return trainer.train(
        home, variables=CHECKING, named_step=3, interval=ONLY_THE_LAST_STEP, faults=faults
    ).succeeded()


def test_our_writer_writes_every_checkpoint_on_every_rank(trainer: Driver, saved: Job, stock: Job) -> None:
    assert saved.steps_on_disk == [3, 6]
    for step in saved.steps_on_disk:
        assert all(trainer.our_writers(path) == set(range(trainer.ranks)) for path in saved.paths(step))
        assert [trainer.our_writers(path) for path in stock.paths(step)] == [set()]


def test_each_save_has_one_record_under_its_true_step(trainer: Driver, saved: Job) -> None:
    records, rows = saved.records("save"), saved.wandb.rows("ckpt/blocked_s")
    assert [record["step"] for record in records] == sorted([3, 6] * trainer.saves_per_step)
    assert len({(record["step"], record["path"]) for record in records}) == len(records)
    for step in (3, 6):
        assert {str(path / trainer.logged_part) for path in saved.paths(step)} <= {
            r["path"] for r in records if r["step"] == step
        }
    for key in ("step", "blocked_s", "durable_s", "write_s"):
        assert [row[f"ckpt/{key}"] for row in rows] == [record[key] for record in records]
        assert all(record[key] > 0 for record in records)


def test_saving_changes_no_loss(saved: Job, stock: Job) -> None:
    assert saved.losses == stock.losses[:6]


def test_stock_resumes_from_our_checkpoints(trainer: Driver, home: Path, stock: Job) -> None:
    assert_resumed(job := trainer.train(home), 6, stock)
    assert not job.log


def test_we_resume_from_stocks_checkpoints(trainer: Driver, stock: Job, tmp_path: Path) -> None:
    job = trainer.train(stock.copy_to(tmp_path), variables=CHECKING, named_step=3)
    assert_resumed(job, 3, stock)
    assert [load["step"] for load in job.records("load")] == [3]
    assert [check["resume_mismatches"] for check in job.records("resume_check")] == [0], job.log


def test_we_resume_from_our_newest_checkpoint_and_log_the_load(keeping_two: Job, stock: Job) -> None:
    assert_resumed(keeping_two, 6, stock)
    (load,), (row,) = keeping_two.records("load"), keeping_two.wandb.rows("ckpt/load_s")
    assert load["step"] == row["ckpt/step"] == 6
    assert min(row["ckpt/load_s"], row["ckpt/load_bytes"], row["ckpt/load_throughput_gb_s"]) > 0
    assert not keeping_two.records("alert") and not keeping_two.wandb.alerts


def test_check_resume_finds_a_sound_resume_as_saved_and_reads_no_tensor(
    keeping_two: Job, fallback: Fallback
) -> None:
    assert_found_as_saved(keeping_two, 6)
    assert_found_as_saved(fallback.job, 3)
    (row,) = keeping_two.wandb.rows("ckpt/resume_mismatches")
    assert (row["ckpt/step"], row["ckpt/resume_mismatches"]) == (6, 0)


def test_check_resume_names_a_moment_that_was_lost_after_the_load(trainer: Driver, rolled_back: Job) -> None:
    (logged,), (sent,) = rolled_back.records("alert"), rolled_back.wandb.alerts
    assert logged["title"] == sent.title == DIFFERS
    where = f" (on rank {trainer.ranks - 1})" if trainer.ranks > 1 else ""
    for text in (logged["text"], sent.text, rolled_back.output):
        assert f"{trainer.moment}{where}." in text, logged
    (check,), (row,) = rolled_back.records("resume_check"), rolled_back.wandb.rows("ckpt/resume_mismatches")
    assert check["resume_mismatches"] == row["ckpt/resume_mismatches"] == 1
    assert len(rolled_back.losses) == LAST_STEP - 3


def test_after_a_flipped_bit_the_job_resumes_from_the_step_before(fallback: Fallback, stock: Job) -> None:
    assert_resumed(fallback.job, 3, stock)
    assert [load["step"] for load in fallback.job.records("load")] == [3]


def test_a_fallback_gives_one_alert_that_names_the_damaged_file(trainer: Driver, fallback: Fallback) -> None:
    (logged,), (sent,) = fallback.job.records("alert"), fallback.job.wandb.alerts
    assert logged["title"] == sent.title == FELL_BACK
    for text in (logged["text"], sent.text, fallback.job.output):
        assert all(name in text for name in fallback.damaged), text
        assert fallback.job.records("load")[0]["path"].removesuffix(f"/{trainer.logged_part}") in text


def test_a_fallback_deletes_nothing(fallback: Fallback) -> None:
    """A trainer that rotates by itself may remove a checkpoint, which must then be kept beside the run."""
    saved_anew = {path.name for path in fallback.job.paths(7)}  # Lightning's last.ckpt
    for name in fallback.checkpoints_before.keys() - saved_anew:
        assert fallback.checkpoints_before[name] in map(files_of, fallback.job.home.rglob(name)), name


def test_a_named_step_is_never_swapped_for_another(trainer: Driver, home: Path) -> None:
    assert_refuses_damage(trainer, home, "asked for by name", variables=ON, named_step=6)


def test_with_fallback_off_damage_is_an_error(trainer: Driver, home: Path) -> None:
    assert_refuses_damage(trainer, home, "Fallback is off", variables=ON | {"FAST_CKPT_FALLBACK": "off"})


def test_the_lineage_records_what_a_checkpoint_continues(trainer: Driver, rolled_back: Job) -> None:
    lineage = json.loads((trainer.directory(rolled_back.home) / "fast_ckpt_lineage.json").read_text())
    name = lineage["head"]
    for path in reversed(rolled_back.paths(7)):
        node = lineage["checkpoints"][name]
        assert (name, node["step"], node["committed"]) == (path.name, 7, True)
        name = node["parent"]
    assert [name] == [path.name for path in rolled_back.paths(3)]


def test_a_fallback_never_returns_to_what_a_rollback_abandoned(
    trainer: Driver, rolled_back: Job, stock: Job, tmp_path: Path
) -> None:
    assert rolled_back.steps_on_disk == [3, 6, 7]
    flip_a_bit(trainer, home := rolled_back.copy_to(tmp_path), 7)
    assert_resumed(job := trainer.train(home, variables=ON, interval=ONLY_THE_LAST_STEP), 3, stock)
    assert not job.records("resume_check"), "it is off by default"


def test_keep_leaves_that_many_whole_checkpoints(trainer: Driver, keeping_two: Job) -> None:
    steps = [step for step in keeping_two.steps_on_disk if step != 5]  # That is the unknown directory.
    if "keep" in trainer.lacks:
        assert_says_once_that_it_lacks(keeping_two, "keep")
    assert steps == ([3, 6, 7] if "keep" in trainer.lacks else [6, 7])
    for path in (path for step in steps for path in keeping_two.paths(step)):
        checkup = examine(path, contents=True)
        assert checkup.found.kind.is_checkable and not checkup.flaw()


def test_a_directory_of_an_unknown_format_is_neither_judged_nor_deleted(
    trainer: Driver, fallback: Fallback, keeping_two: Job
) -> None:
    for job in (fallback.job, keeping_two):
        assert files_of(trainer.directory(job.home) / trainer.name_of_step_5) == UNKNOWN_FILES
        assert trainer.name_of_step_5 not in str(job.log)


def test_an_async_save_is_durable_by_exit(trainer: Driver, stock: Job, tmp_path: Path) -> None:
    """Storage is slow, so the save of step 6 is in flight when training ends."""
    job = trainer.train(tmp_path, variables=ON, until=6, asynchronous=True, write_delay_s=0.2).succeeded()
    if "async" in trainer.lacks:
        assert_says_once_that_it_lacks(job, "async")
    else:
        expected = [(step, True) for step in sorted([3, 6] * trainer.saves_per_step)]
        assert [(save["step"], save["asynchronous"]) for save in job.records("save")] == expected
        assert all(trainer.our_writers(path) == set(range(trainer.ranks)) for path in job.paths(6))
    assert_resumed(trainer.train(tmp_path), 6, stock)


def test_a_job_killed_between_shared_saves_resumes_from_the_local_tier_with_a_node_lost(
    trainer: Driver, stock: Job, tmp_path: Path
) -> None:
    home, local = tmp_path / "run", str(tmp_path / "local")
    variables = CHECKING | {"FAST_CKPT_LOCAL_DIR": local, "FAST_CKPT_LOCAL_INTERVAL": "1"}
    if "local tier" in trainer.lacks:
        job = trainer.train(home, variables=variables)
        assert_says_once_that_it_lacks(job, "local tier")
        assert job.steps_on_disk == [3, 6, 7] and not job.records("local_save")
        return
    nodes = [(str(tmp_path / f"node{rank}"), local) for rank in range(trainer.ranks)]
    killed = trainer.train(home, variables=variables, nodes=nodes, killed_after=5)
    assert killed.statuses == [-signal.SIGKILL] * trainer.ranks, killed.output
    assert killed.steps_on_disk == [3] and killed.records("local_save")
    if trainer.ranks > 1:
        shutil.rmtree(tmp_path / "node0")
    assert_resumed(job := trainer.train(home, variables=variables, nodes=nodes), 5, stock)
    assert [(load["step"], load["tier"]) for load in job.records("load")] == [(5, "local")]
    assert_found_as_saved(job, 5)
    assert job.steps_on_disk == [3, 6, 7]
