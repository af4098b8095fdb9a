"""`--fast-ckpt` in Megatron's real training loop: what is written, and what is logged."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples.megatron import run_on_cpu
from tests.support.pretrain import TIMES, Pretrain, Run, megatron_release, ranks_that_wrote_with_our_writer
from tests.training.conftest import DATA_PARALLEL, WRITE_DELAY_S

pytestmark = pytest.mark.training

SAVED_STEPS = [3, 6, 7]


def test_every_rank_saves_through_our_writer(fast_run: Run, stock_run: Run) -> None:
    assert fast_run.steps_on_disk == SAVED_STEPS
    for step in SAVED_STEPS:
        assert ranks_that_wrote_with_our_writer(fast_run.checkpoint(step)) == {0, 1}
        assert ranks_that_wrote_with_our_writer(stock_run.checkpoint(step)) == set()


def test_all_of_megatrons_other_files_are_there(fast_run: Run, stock_run: Run) -> None:
    def other_files(run: Run) -> set[Path]:
        paths = (path for path in run.checkpoints.rglob("*") if path.suffix != ".distcp")
        return {path.relative_to(run.checkpoints) for path in paths}

    assert other_files(fast_run) == other_files(stock_run) | {
        Path("fast_ckpt_log.jsonl"),
        Path("fast_ckpt_lineage.json"),
    }
    assert fast_run.tracked_step == 7


def test_wandb_shows_the_true_time_of_every_save_and_of_the_final_one(fast_run: Run) -> None:
    assert fast_run.saved_steps == SAVED_STEPS
    for save in fast_run.saves:
        assert all(save[key] >= WRITE_DELAY_S for key in TIMES), save
        assert save["bytes"] > 0
    assert fast_run.wandb.metrics["ckpt/blocked_s"] == "ckpt/step"


def test_the_log_tensorboard_and_the_console_show_the_same_times(fast_run: Run) -> None:
    blocked_s = {save["step"]: save["blocked_s"] for save in fast_run.saves}
    assert {line["step"]: line["blocked_s"] for line in fast_run.log("save")} == blocked_s

    scalars = EventAccumulator(str(fast_run.directory / "tensorboard")).Reload().Scalars("ckpt/blocked_s")
    assert {scalar.step: scalar.value for scalar in scalars} == pytest.approx(blocked_s)

    printed = re.findall(r"fast-ckpt: saved step (\d+)\b.*?blocked ([\d.]+) s", fast_run.output)
    assert len(printed) == len(SAVED_STEPS)
    assert {int(step): float(seconds) for step, seconds in printed} == pytest.approx(blocked_s, abs=0.01)


def test_megatrons_own_wandb_rows_are_intact(fast_run: Run, stock_run: Run) -> None:
    def megatrons_keys(run: Run) -> dict[int, set[str]]:
        rows = run.wandb.rows("lm loss")
        return {row["_step"]: {key for key in row if not key.startswith("ckpt/")} for row in rows}

    assert list(fast_run.losses) == [1, 2, 3, 4, 5, 6, 7]
    assert fast_run.losses == stock_run.losses
    assert megatrons_keys(fast_run) == megatrons_keys(stock_run)


def test_one_logger_gets_the_true_time_where_stock_gives_it_zero(fast_run: Run, stock_run: Run) -> None:
    ours = {call["step"]: call["s"] for call in fast_run.observed("one_logger")}
    assert min(ours[3], ours[6]) >= WRITE_DELAY_S
    stock = {call["step"]: call["s"] for call in stock_run.observed("one_logger")}
    assert (stock == {3: 0.0, 6: 0.0}) == (megatron_release() == (0, 17))


def test_stock_resumes_to_identical_losses(pretrain: Pretrain, fast_run: Run, tmp_path: Path) -> None:
    resumed = pretrain.resume_with_stock(fast_run.checkpoints, tmp_path, 3, DATA_PARALLEL)
    assert resumed.losses == {step: fast_run.losses[step] for step in (4, 5, 6, 7)}


@pytest.mark.parametrize("layout", ["--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"])
def test_model_parallel_saves_are_timed_and_resume_in_stock(
    pretrain: Pretrain, tmp_path: Path, layout: str
) -> None:
    run = pretrain(tmp_path / "run", f"{layout} --fast-ckpt").succeeded()
    assert run.saved_steps == SAVED_STEPS
    assert all(save[key] > 0 for save in run.saves for key in TIMES)
    assert list(run.losses) == [1, 2, 3, 4, 5, 6, 7]
    # Step 6 is written from the kept plan.
    assert ranks_that_wrote_with_our_writer(run.checkpoint(6)) == {0, 1}
    assert pretrain.resume_with_stock(run.checkpoints, tmp_path / "resumed", 6, layout).losses == {
        7: run.losses[7]
    }


def test_stock_loads_at_another_tensor_parallel_size(pretrain: Pretrain, tmp_path: Path) -> None:
    # Dropout and the vocabulary's padding would otherwise depend on the size.
    model = "--hidden-dropout 0 --attention-dropout 0 --vocab-size 255"
    run = pretrain(tmp_path / "run", f"{model} --tensor-model-parallel-size 2 --fast-ckpt").succeeded()
    resumed = pretrain.resume_with_stock(run.checkpoints, tmp_path / "resumed", 3, model)
    assert resumed.losses == pytest.approx({step: run.losses[step] for step in (4, 5, 6, 7)}, rel=1e-5)


def test_the_save_on_a_signal_is_timed(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, "--fast-ckpt --exit-signal-handler", sigterm_at_step=4).succeeded()
    assert run.saved_steps == run.steps_on_disk == [3, 4]
    assert all(run.saves[-1][key] > 0 for key in TIMES)
    assert run.tracked_step == 4


def test_the_example_runs_under_torchrun_and_its_exit_save_is_timed(tmp_path: Path) -> None:
    command = [sys.executable, run_on_cpu.__file__, tmp_path, "--fast-ckpt", "--exit-interval=5"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    run = Run(tmp_path, [done.returncode], [done.stdout]).succeeded()
    assert run.saved_steps == run.steps_on_disk == [3, 5]
    assert all(run.saves[-1][key] > 0 for key in TIMES)
    assert ranks_that_wrote_with_our_writer(run.checkpoint(5)) == {0, 1}
