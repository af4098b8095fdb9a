"""Megatron's non-persistent checkpoints, beside the persistent ones."""

import shutil
from pathlib import Path

import pytest

from tests.support.pretrain import Pretrain, Run, ranks_that_wrote_with_our_writer, trackers_in
from tests.training.conftest import ASYNC, DATA_PARALLEL
from tests.training.test_resuming import TENSOR, assert_fell_back, assert_refused, flip_a_weight

pytestmark = pytest.mark.training

JOB = f"{DATA_PARALLEL} --fast-ckpt --non-persistent-ckpt-type global --non-persistent-save-interval 4"
PERSISTENT, NON_PERSISTENT = "iter_0000003", "non_persistent/iter_0000004"


@pytest.fixture(scope="module")
def first_run(pretrain: Pretrain, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return pretrain(tmp_path_factory.mktemp("first"), f"{JOB} --exit-interval 4").succeeded()


@pytest.fixture
def saved(first_run: Run, tmp_path: Path) -> Path:
    return shutil.copytree(first_run.checkpoints, tmp_path / "saved")


def test_they_are_ours_and_are_logged(first_run: Run) -> None:
    assert first_run.saved_steps == [line["step"] for line in first_run.log("save")] == [3, 4]
    assert first_run.steps_on_disk == [first_run.tracked_step] == [3]
    assert ranks_that_wrote_with_our_writer(first_run.checkpoints / NON_PERSISTENT) == {0, 1}


def test_one_stands_in_for_a_damaged_persistent_one(
    pretrain: Pretrain, saved: Path, stock_run: Run, tmp_path: Path
) -> None:
    next((saved / PERSISTENT).glob("*.distcp")).unlink()
    run = pretrain(tmp_path / "run", f"{JOB} --load {saved}").succeeded()
    assert run.losses == {step: stock_run.losses[step] for step in (5, 6, 7)}
    assert PERSISTENT in run.wandb.alerts[0].text


def test_a_persistent_one_stands_in_for_a_damaged_one(
    pretrain: Pretrain, saved: Path, stock_run: Run, tmp_path: Path
) -> None:
    flip_a_weight(saved / NON_PERSISTENT)
    assert_fell_back(pretrain(tmp_path / "run", f"{JOB} --load {saved}"), stock_run, to=3, because=TENSOR)


def test_damage_to_the_only_one_is_no_fresh_start(pretrain: Pretrain, saved: Path, tmp_path: Path) -> None:
    flip_a_weight(saved / NON_PERSISTENT)
    shutil.rmtree(saved / PERSISTENT)
    for tracker in trackers_in(saved):
        tracker.unlink()
    assert_refused(pretrain(tmp_path / "run", f"{JOB} --load {saved}"), "no whole checkpoint", TENSOR)


@pytest.mark.parametrize("case", ["killed between its trackers", "its directory is --load"])
def test_an_unusual_one_is_resumed_and_never_a_fresh_start(
    pretrain: Pretrain, saved: Path, tmp_path: Path, case: str
) -> None:
    own = saved / "non_persistent"
    arguments = f"--load {own} --non-persistent-global-ckpt-dir {own}"
    if case == "killed between its trackers":
        trackers_in(own)[0].unlink()
        arguments = f"--load {saved}"
    expected = 4 if trackers_in(own) else 3
    assert min(pretrain(tmp_path / "run", f"{JOB} {arguments}").succeeded().losses) == expected + 1


def test_a_rollback_holds_when_its_only_save_is_purged(
    pretrain: Pretrain, fast_run: Run, tmp_path: Path
) -> None:
    saved = shutil.copytree(fast_run.checkpoints, tmp_path / "checkpoints")
    pretrain(tmp_path, f"{JOB} --ckpt-step 3 --exit-interval 4").succeeded()
    shutil.rmtree(saved / "non_persistent")
    run = pretrain(tmp_path / "resumed", f"{JOB} --load {saved}").succeeded()
    assert min(run.losses) == 4 and "rolled back" in run.wandb.alerts[0].text


def test_the_clean_up_spares_saves_in_flight(pretrain: Pretrain, tmp_path: Path) -> None:
    elsewhere = tmp_path / "elsewhere"
    arguments = f"{JOB} {ASYNC} --non-persistent-save-interval 1 --save-interval 100 --exit-interval 5"
    arguments += f" --non-persistent-global-ckpt-dir {elsewhere}"
    run = pretrain(tmp_path / "run", arguments, write_delay_s=0.2).succeeded()
    assert run.saved_steps == [1, 2, 3, 4, 5]
    assert (elsewhere / "iter_0000005/.metadata").exists()


def test_old_ones_are_deleted(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, f"{JOB} --non-persistent-save-interval 1 --exit-interval 5").succeeded()
    kept = sorted(path.name for path in run.checkpoints.glob("non_persistent/*iter_0*"))
    assert kept == ["iter_0000004", "iter_0000005"]
