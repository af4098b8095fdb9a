"""`--fast-ckpt --async-save` in Megatron's real training loop."""

import importlib.util
from pathlib import Path

import pytest

from tests.support.pretrain import (
    TEXT_TRACKER,
    TIMES,
    Pretrain,
    Run,
    ranks_that_wrote_with_our_writer,
    trackers_in,
)
from tests.training.conftest import ASYNC, ASYNC_WRITE_DELAY_S, DATA_PARALLEL

pytestmark = pytest.mark.training

HAS_NVRX = importlib.util.find_spec("nvidia_resiliency_ext") is not None
if HAS_NVRX:
    pytestmark = [pytestmark, pytest.mark.nvrx]


def test_every_save_is_logged_under_its_own_step_even_after_wandb_finish(async_run: Run) -> None:
    assert async_run.saved_steps == [line["step"] for line in async_run.log("save")] == [3, 6, 7]
    for save in async_run.saves:
        assert all(save[key] > 0 for key in TIMES), save
        assert save["durable_s"] >= ASYNC_WRITE_DELAY_S


def test_training_goes_on_during_the_write(async_run: Run) -> None:
    (logged_with,) = (row for row in async_run.wandb.rows("ckpt/blocked_s") if row["ckpt/step"] == 3)
    assert logged_with["_step"] > 3
    assert logged_with["ckpt/blocked_s"] < logged_with["ckpt/durable_s"]


def test_the_save_in_flight_at_the_end_is_finished(async_run: Run) -> None:
    assert async_run.tracked_step == 7
    assert ranks_that_wrote_with_our_writer(async_run.checkpoint(7)) == {0, 1}
    assert (async_run.checkpoint(7) / ".metadata").exists()


def test_stock_resumes_to_identical_losses(pretrain: Pretrain, async_run: Run, tmp_path: Path) -> None:
    assert list(async_run.losses) == [1, 2, 3, 4, 5, 6, 7]
    resumed = pretrain.resume_with_stock(async_run.checkpoints, tmp_path, 3, DATA_PARALLEL)
    assert resumed.losses == {step: async_run.losses[step] for step in (4, 5, 6, 7)}


def test_nvrx_seems_installed_only_if_it_is(async_run: Run) -> None:
    assert [event["nvrx"] for event in async_run.observed("exit")] == [HAS_NVRX, HAS_NVRX]


def test_training_never_waits_for_storage_and_trackers_move_before_all_that_follows(
    pretrain: Pretrain, tmp_path: Path
) -> None:
    arguments = f"--fast-ckpt {ASYNC} --save-interval 2 --save-retain-interval 4 --fast-ckpt-local-interval 5"
    arguments += f" --fast-ckpt-local-dir {tmp_path / 'local'}"
    run = pretrain(tmp_path, arguments, hold_storage=True, trace_files=True).succeeded()
    assert (run.steps_on_disk, run.tracked_step) == ([4, 7], 7)
    assert [line["step"] for line in run.log("local_save")] == [5]

    def name(event: dict) -> str | None:
        if event["kind"] == "finalized":
            return "finalized" if event["on_main_thread"] else "finalized on another thread"
        endings = {TEXT_TRACKER: "tracker", "-deleting": "deleted", "/.metadata": "committed"}
        is_shared = event["path"].startswith(str(run.checkpoints))
        return next(
            (word for end, word in endings.items() if is_shared and event["path"].endswith(end)), None
        )

    events = list(filter(None, map(name, run.observed("rename", "finalized"))))
    shared, local = ["committed", "tracker", "finalized"], ["finalized"]
    assert [event for event in events if event != "deleted"] == shared * 2 + local + shared * 2
    deleted_at = [at for at, event in enumerate(events) if event == "deleted"]
    assert [events[:at].count("tracker") >= due for at, due in zip(deleted_at, (2, 4), strict=True)] == [
        True
    ] * 2


def test_a_sync_save_does_not_overtake_an_async_one(pretrain: Pretrain, tmp_path: Path) -> None:
    arguments = f"--fast-ckpt {ASYNC} --train-iters 4 --save-interval 1"
    run = pretrain(tmp_path, arguments, write_delay_s=ASYNC_WRITE_DELAY_S, sync_at_step=2).succeeded()
    assert run.saved_steps == [1, 2, 3, 4]


def test_saves_in_flight_at_a_signal_are_finished(pretrain: Pretrain, tmp_path: Path) -> None:
    arguments = f"--fast-ckpt {ASYNC} --exit-signal-handler"
    run = pretrain(tmp_path, arguments, write_delay_s=ASYNC_WRITE_DELAY_S, sigterm_at_step=4).succeeded()
    assert run.saved_steps == run.steps_on_disk == [3, 4]
    assert run.tracked_step == 4
    assert (run.checkpoint(4) / ".metadata").exists()


def test_a_failed_save_raises_on_every_rank_and_is_not_committed(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, f"--fast-ckpt {ASYNC}", fail_write_on_rank=1)
    assert run.statuses == [1, 1]
    for output in run.outputs:
        assert "SaveError" in output and "rank 1" in output and "ENOSPC" in output
    assert not trackers_in(run.checkpoints) and not list(run.checkpoints.glob("*/.metadata"))
    assert run.saves == []
    assert any("ENOSPC" in alert.text for alert in run.wandb.alerts)
