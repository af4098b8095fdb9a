"""Megatron Bridge's real `pretrain` on two ranks, with our checkpoint manager."""

import contextlib
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.nemo_plugin.faults import flip_weight
from tests.nemo_plugin.runs import Run, Runner, assert_logged, host_rows, ranks_with_our_files
from tests.support.buckets import Bucket

pytestmark = pytest.mark.bridge


@pytest.fixture(scope="module")
def bridge() -> Iterator[Runner]:
    with contextlib.closing(Runner("tests.nemo_plugin.bridge_jobs")) as runner:
        yield runner


@pytest.fixture(scope="module")
def runs(bridge: Runner, tmp_path_factory: pytest.TempPathFactory) -> dict[str, Run]:
    # The async write goes on only once training is at step 5, so a poll that waited for it would fail.
    held = {"async_save": True, "faults": {"hold": "iter_0000003"}}
    return {
        "sync": bridge(tmp_path_factory.mktemp("sync"), "script", ranks=2).succeeded(),
        "async": bridge(tmp_path_factory.mktemp("async"), ranks=2, **held).succeeded(),
    }


@pytest.mark.parametrize("case", ["sync", "async"])
def test_saves_are_ours_and_logged_and_stock_resumes(
    bridge: Runner, runs: dict[str, Run], case: str, tmp_path: Path
) -> None:
    run = runs[case]
    assert_logged(run, [3, 6, 7])
    assert [save["asynchronous"] for save in run.log("save")] == [case == "async"] * 3
    assert [ranks_with_our_files(path) for path in run.checkpoints.glob("iter_*")] == [{0, 1}] * 3
    assert (run.checkpoints / "latest_checkpointed_iteration.txt").read_text() == "7"
    scalars = EventAccumulator(str(run.directory / "tensorboard")).Reload().Scalars("ckpt/blocked_s")
    assert [scalar.step for scalar in scalars] == [3, 6, 7]
    losses = host_rows(run, "lm loss")
    assert [step for step, _ in losses] == [1, 2, 3, 4, 5, 6, 7]

    resumed = bridge(tmp_path, ranks=2, plugin=False, load=str(run.checkpoints), ckpt_step=3, save=None)
    assert host_rows(resumed.succeeded(), "lm loss") == losses[3:]


@pytest.mark.cloud
def test_a_run_in_a_bucket_resumes_there_and_in_stock_from_a_download(
    bridge: Runner, runs: dict[str, Run], bucket: Bucket, tmp_path: Path
) -> None:
    losses, url = host_rows(runs["sync"], "lm loss"), f"{bucket.url}/run"
    options = {"ranks": 2, "save": url, "load": url, "variables": bucket.variables | {"FAST_CKPT_KEEP": "2"}}
    bridge(tmp_path / "first", until=3, **options).succeeded()
    resumed = bridge(tmp_path / "second", async_save=True, **options).succeeded()
    assert host_rows(resumed, "lm loss") == losses[3:]
    copy = bucket.download("run", tmp_path / "copy")
    assert {path.name[-1]: ranks_with_our_files(path) for path in copy.glob("iter_*")} == {
        "6": {0, 1},
        "7": {0, 1},
    }
    stock = bridge(tmp_path / "stock", ranks=2, plugin=False, load=str(copy), ckpt_step=6, save=None)
    assert host_rows(stock.succeeded(), "lm loss") == losses[6:]


def test_resume_falls_back_past_a_torn_tracker_and_a_flipped_weight(
    bridge: Runner, runs: dict[str, Run], tmp_path: Path
) -> None:
    checkpoints = runs["sync"].copy_to(tmp_path).checkpoints
    (checkpoints / "latest_train_state.pt").write_bytes(b"")
    (tmp_path / "old tracker").hardlink_to(checkpoints / "latest_train_state.pt")
    flip_weight(checkpoints / "iter_0000007", "linear_fc1.weight")
    (checkpoints / "iter_0000006/train_state.pt").unlink()  # as after a kill in the middle of its commit
    run = bridge(tmp_path, ranks=2).succeeded()
    assert host_rows(run, "lm loss") == host_rows(runs["sync"], "lm loss")[3:]
    (alert,) = run.wandb.alerts
    assert alert.title == "Fell back to the newest whole checkpoint"
    assert all(part in alert.text for part in ("is empty", "linear_fc1.weight", "train_state.pt is missing"))
    (load,) = run.rows("load_s")
    assert load["step"] == 3 and load["load_s"] > 0 and load["load_bytes"] > 0
    assert not (tmp_path / "old tracker").read_bytes(), "the tracker was rewritten in place"
    assert torch.load(checkpoints / "latest_train_state.pt")["step"] == 7


@pytest.mark.parametrize("case", ["named", "off", "all damaged"])
def test_damage_without_a_fallback_is_an_error(
    bridge: Runner, runs: dict[str, Run], tmp_path: Path, case: str
) -> None:
    checkpoints = runs["sync"].copy_to(tmp_path).checkpoints
    for path in checkpoints.glob("iter_*" if case == "all damaged" else "iter_0000007"):
        flip_weight(path, "linear_fc1.weight")
    options, reason = {
        "named": ({"ckpt_step": 7}, "linear_fc1.weight"),
        "off": ({"variables": {"FAST_CKPT_FALLBACK": "off"}}, "Fallback is off"),
        "all damaged": ({}, "there is no whole checkpoint"),
    }[case]
    run = bridge(tmp_path, ranks=2, **options)
    assert all(error.startswith("DamagedCheckpointError") and reason in error for error in run.errors)
    assert [alert.title for alert in run.wandb.alerts] == ["Resume failed"]


def test_a_failed_save_stops_every_rank_and_moves_no_tracker(bridge: Runner, tmp_path: Path) -> None:
    run = bridge(tmp_path, ranks=2, faults={"disk_full_at": "iter_0000006", "on_rank": 1})
    assert all(e.startswith("SaveError") and "rank 1" in e and "ENOSPC" in e for e in run.errors)
    assert (run.checkpoints / "latest_checkpointed_iteration.txt").read_text() == "3"
    assert [row["step"] for row in run.rows("failed")] == [6]


def steps_in(checkpoints: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in checkpoints.glob("iter_*"))


@pytest.mark.parametrize("how", ["ckpt_step", "directory"])
def test_a_fallback_never_returns_to_what_a_rollback_left(
    bridge: Runner, runs: dict[str, Run], tmp_path: Path, how: str
) -> None:
    checkpoints = runs["sync"].copy_to(tmp_path).checkpoints
    back = {"ckpt_step": 3} if how == "ckpt_step" else {"load": str(checkpoints / "iter_0000003")}
    bridge(tmp_path, ranks=2, until=4, **back).succeeded()
    flip_weight(checkpoints / "iter_0000004", "linear_fc1.weight")
    run = bridge(tmp_path, ranks=2).succeeded()
    assert host_rows(run, "lm loss") == host_rows(runs["sync"], "lm loss")[3:]
    assert set(run.seen[0]["alive"]) == {0}, "the failed load's tensors live on"


@pytest.mark.parametrize(
    "options",
    [
        {"variables": {"FAST_CKPT_KEEP": "2"}},
        {"variables": {"FAST_CKPT_KEEP": "2"}, "async_save": True},
        {"most_recent_k": 2},
    ],
    ids=["keep", "keep async", "most_recent_k"],
)
def test_retention_keeps_two_of_the_runs_own_line(
    bridge: Runner, runs: dict[str, Run], tmp_path: Path, options: dict
) -> None:
    checkpoints = runs["sync"].copy_to(tmp_path).checkpoints
    (checkpoints / "iter_0000002").mkdir()  # a save that was killed
    bridge(tmp_path, ranks=2, ckpt_step=3, save_interval=1, until=5, **options).succeeded()
    assert steps_in(checkpoints) == [4, 5, 6, 7]


def test_a_non_persistent_checkpoint_falls_back_to_a_persistent_one(
    bridge: Runner, runs: dict[str, Run], tmp_path: Path
) -> None:
    options = {"ranks": 2, "non_persistent_ckpt_type": "global", "non_persistent_save_interval": 4}
    checkpoints = bridge(tmp_path, until=4, **options).succeeded().checkpoints
    elsewhere = {"save": str(tmp_path / "next")}
    older = options | {"non_persistent_save_interval": 2, "load": None}
    bridge(tmp_path, until=2, **older, **elsewhere).succeeded()
    assert bridge(tmp_path, until=5, **options, **elsewhere).succeeded().rows("load_s")[0]["step"] == 4
    flip_weight(checkpoints / "non_persistent/iter_0000004", "linear_fc1.weight")
    run = bridge(tmp_path, **options).succeeded()
    assert host_rows(run, "lm loss") == host_rows(runs["sync"], "lm loss")[3:]


@pytest.mark.parametrize("naming", ["pretrained_checkpoint", "finetune"])
def test_fine_tuning_never_starts_from_other_weights(
    bridge: Runner, runs: dict[str, Run], tmp_path: Path, naming: str
) -> None:
    base = runs["sync"].copy_to(tmp_path / "base").checkpoints
    flip_weight(base / "iter_0000007", "linear_fc1.weight")
    options = {"load": str(base), "finetune": True} if naming == "finetune" else {naming: str(base)}
    run = bridge(tmp_path / "tuned", ranks=2, **options)
    assert all(error.startswith("DamagedCheckpointError") and "by name" in error for error in run.errors)


@pytest.mark.parametrize("tracker", ["latest_train_state", "latest_checkpointed"])
@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_a_tracker_that_cannot_be_written_raises_on_every_rank(
    bridge: Runner, tmp_path: Path, tracker: str, asynchronous: bool
) -> None:
    run = bridge(tmp_path, ranks=2, async_save=asynchronous, faults={"unwritable": tracker})
    assert all(e.startswith("SaveError") and "rank 0" in e and "ENOSPC" in e for e in run.errors)


def test_a_save_lands_where_the_kernel_goes_or_is_refused(bridge: Runner, tmp_path: Path) -> None:
    (tmp_path / "scratch/logs").mkdir(parents=True)
    (tmp_path / "logs").symlink_to(tmp_path / "scratch/logs")
    bridge(tmp_path, ranks=2, until=3, save=f"{tmp_path}/logs/../ckpt").succeeded()
    assert (tmp_path / "scratch/ckpt/iter_0000003/.metadata").exists() and not (tmp_path / "ckpt").exists()

    apart = {"faults": {"own_directories": True}, "variables": {"FAST_CKPT_TIMEOUT": "4"}}
    assert all("same shared storage" in e for e in bridge(tmp_path, ranks=2, save="own", **apart).errors)


@pytest.mark.parametrize("options", [{}, {"async_save": True, "save_interval": 100}], ids=["sync", "async"])
def test_it_recovers_from_a_lost_node(
    bridge: Runner, runs: dict[str, Run], tmp_path: Path, options: dict
) -> None:
    local = str(tmp_path / "local")
    options |= {"variables": {"FAST_CKPT_LOCAL_DIR": local, "FAST_CKPT_LOCAL_INTERVAL": "1"}, "ranks": 2}
    nodes = [(str(tmp_path / name), local) for name in "ab"]
    assert bridge(tmp_path / "job", nodes=nodes, killed_after=5, **options).statuses == [-9, -9]
    shutil.rmtree(tmp_path / "a")
    run = bridge(tmp_path / "job", nodes=nodes, **options).succeeded()
    (load,) = run.log("load")
    assert load["tier"] == "local" and load["step"] in ((4, 5) if "async_save" in options else (5,))
    assert host_rows(run, "lm loss") == host_rows(runs["sync"], "lm loss")[load["step"] :]


def test_a_local_step_survives_an_evaluation_and_resumes_with_the_integrity_check(
    bridge: Runner, tmp_path: Path
) -> None:
    variables = {"FAST_CKPT_LOCAL_DIR": str(tmp_path / "local"), "FAST_CKPT_LOCAL_INTERVAL": "1"}
    job = functools.partial(bridge, tmp_path / "job", variables=variables, verify_integrity=True)
    assert job(killed_after=5).statuses == [-9]
    elsewhere = variables | {"FAST_CKPT_LOCAL_DIR": str(tmp_path / "elsewhere")}
    job(skip_train=True, variables=elsewhere).succeeded()
    run = job().succeeded()
    assert [(load["step"], load["tier"]) for load in run.log("load")] == [(3, "shared"), (5, "local")]


def test_a_local_step_that_is_the_last_still_leads_to_a_final_save(bridge: Runner, tmp_path: Path) -> None:
    variables = {"FAST_CKPT_LOCAL_DIR": str(tmp_path / "local"), "FAST_CKPT_LOCAL_INTERVAL": "1"}
    job = functools.partial(bridge, tmp_path / "job", variables=variables, steps=4)
    assert job(steps=5, killed_after=4).statuses == [-9]
    assert (job(save_interval=4).succeeded().checkpoints / "iter_0000004").exists()


def test_a_named_manager_refuses_a_local_dir_that_the_switch_does_without(
    bridge: Runner, tmp_path: Path
) -> None:
    variables = {
        "FAST_CKPT": "1",
        "FAST_CKPT_LOCAL_DIR": str(tmp_path / "local"),
        "FAST_CKPT_BACKEND": "stock",
    }
    assert "local_dir needs" in bridge(tmp_path / "named", variables=variables).errors[0]
    run = bridge(tmp_path / "switched", plugin=False, variables=variables, steps=1).succeeded()
    assert run.outputs[0].count("makes no local checkpoints") == 1


def test_the_switch_attaches_the_manager(bridge: Runner, tmp_path: Path) -> None:
    run = bridge(tmp_path, ranks=2, plugin=False, variables={"FAST_CKPT": "1", "FAST_CKPT_KEEP": "1"})
    assert_logged(run.succeeded(), [3, 6, 7])
    assert [ranks_with_our_files(path) for path in run.checkpoints.glob("iter_*")] == [{0, 1}]


def test_bridge_refuses_the_class_without_the_import(bridge: Runner, tmp_path: Path) -> None:
    assert "allowlist" in bridge(tmp_path, register=False).errors[0]
