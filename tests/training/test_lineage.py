"""Rollbacks, fine-tuning and retention in a run that has a history."""

import shutil
from pathlib import Path

import pytest

from tests.support.pretrain import TEXT_TRACKER, Pretrain, Run, megatron_release
from tests.training.conftest import DATA_PARALLEL
from tests.training.test_resuming import TENSOR, assert_fell_back, assert_refused, flip_a_weight

pytestmark = pytest.mark.training

JOB = f"{DATA_PARALLEL} --fast-ckpt"
LONGER = "--override-opt_param-scheduler --train-iters"


@pytest.fixture
def saved(fast_run: Run, tmp_path: Path) -> Path:
    """Steps 3, 6 and 7, where a job in `tmp_path` saves and loads."""
    without_log = shutil.ignore_patterns("*.jsonl")
    return shutil.copytree(fast_run.checkpoints, tmp_path / "checkpoints", ignore=without_log)


def test_a_fallback_never_returns_to_what_a_rollback_left(
    pretrain: Pretrain, saved: Path, fast_run: Run, tmp_path: Path
) -> None:
    pretrain(tmp_path, f"{JOB} --ckpt-step 3 --exit-interval 4").succeeded()
    flip_a_weight(saved / "iter_0000004")
    run = pretrain(tmp_path / "resumed", f"{JOB} --load {saved}", watch_loads=True)
    assert_fell_back(run, fast_run, to=3, because=TENSOR)
    assert {event["alive"] for event in run.observed("attempt")} == {0}, "the failed load's tensors live on"


def test_keep_counts_no_abandoned_checkpoint(pretrain: Pretrain, saved: Path, tmp_path: Path) -> None:
    pretrain(tmp_path, f"{JOB} --ckpt-step 3 --exit-interval 4").succeeded()
    arguments = f"{JOB} --fast-ckpt-keep 2 --save-interval 8 {LONGER} 8"
    assert pretrain(tmp_path, arguments).succeeded().steps_on_disk == [4, 6, 7, 8]


def test_keep_remembers_damage_across_restarts(pretrain: Pretrain, saved: Path, tmp_path: Path) -> None:
    flip_a_weight(saved / "iter_0000007")
    pretrain(tmp_path, f"{JOB} --save-interval 8 {LONGER} 8").succeeded()
    arguments = f"{JOB} --fast-ckpt-keep 3 --save-interval 9 {LONGER} 9"
    assert pretrain(tmp_path, arguments).succeeded().steps_on_disk == [6, 7, 8, 9]


def test_keep_counts_only_what_a_resume_accepts_and_reclaims_killed_saves(
    pretrain: Pretrain, saved: Path, tmp_path: Path
) -> None:
    killed = shutil.ignore_patterns(".metadata", "train_state.pt", "run_config.yaml")
    shutil.copytree(saved / "iter_0000003", saved / "iter_0000005", ignore=killed)
    (
        saved / "iter_0000006" / ("run_config.yaml" if megatron_release() >= (0, 21) else "metadata.json")
    ).unlink()
    arguments = f"{JOB} --fast-ckpt-keep 3 --save-interval 8 {LONGER} 8"
    assert pretrain(tmp_path, arguments).succeeded().steps_on_disk == [3, 6, 7, 8]


def test_keep_goes_on_where_directories_cannot_be_renamed(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, "--fast-ckpt --fast-ckpt-keep 1", refuse_directory_renames=True)
    assert run.succeeded().steps_on_disk == [7]


def test_keep_works_with_the_legacy_format(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, "--fast-ckpt --fast-ckpt-keep 2 --ckpt-format torch")
    assert run.succeeded().steps_on_disk == [6, 7]


@pytest.mark.parametrize("naming", ["--pretrained-checkpoint", "--finetune --load"])
def test_fine_tuning_never_starts_from_other_weights(
    pretrain: Pretrain, saved: Path, tmp_path: Path, naming: str
) -> None:
    flip_a_weight(saved / "iter_0000007")
    assert_refused(pretrain(tmp_path / "tuned", f"{JOB} {naming} {saved}"), "iter_0000007", TENSOR)


def test_dot_dot_after_a_symlink_leads_where_stock_goes(
    pretrain: Pretrain, saved: Path, tmp_path: Path
) -> None:
    (tmp_path / "scratch/logs").mkdir(parents=True)
    (tmp_path / "logs").symlink_to(tmp_path / "scratch/logs")
    before = {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()}
    pretrain(tmp_path / "job", f"{JOB} --save {tmp_path}/logs/../checkpoints --exit-interval 3").succeeded()
    assert {path: path.read_bytes() for path in saved.rglob("*") if path.is_file()} == before
    assert (tmp_path / "scratch/checkpoints" / TEXT_TRACKER).read_text() == "3"
    assert (tmp_path / "scratch/checkpoints/iter_0000003/.metadata").exists()


def test_a_path_that_is_another_disk_on_each_rank_is_refused(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, "--fast-ckpt --fast-ckpt-timeout 4 --save own", own_directories=True)
    assert all(status == 1 for status in run.statuses)
    assert all("same shared storage on every rank" in output for output in run.outputs)
    assert not list(tmp_path.rglob(".metadata")) and not list(tmp_path.rglob(TEXT_TRACKER))
