"""Megatron's own checkpoint options keep their meaning, and `--fast-ckpt-keep` respects them."""

from pathlib import Path

import pytest

from tests.support.pretrain import TIMES, Pretrain, Run, ranks_that_wrote_with_our_writer
from tests.training.conftest import ASYNC, DATA_PARALLEL

pytestmark = pytest.mark.training


def test_the_legacy_format_is_left_alone_but_timed(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, "--fast-ckpt --ckpt-format torch").succeeded()
    assert run.saved_steps == [3, 6, 7]
    assert all(save[key] > 0 for save in run.saves for key in (*TIMES, "bytes"))
    assert (run.checkpoint(7) / "mp_rank_00" / "model_optim_rng.pt").exists()

    resumed = pretrain(
        tmp_path, "--fast-ckpt --ckpt-format torch --train-iters 8 --override-opt_param-scheduler"
    )
    assert [line["step"] for line in resumed.succeeded().log("save")] == [3, 6, 7, 8]


def test_a_constant_structure_saves_and_resumes(pretrain: Pretrain, stock_run: Run, tmp_path: Path) -> None:
    arguments = f"{DATA_PARALLEL} --fast-ckpt --ckpt-assume-constant-structure --save-interval 2"
    first = pretrain(tmp_path / "first", f"{arguments} --exit-interval 4").succeeded()
    assert ranks_that_wrote_with_our_writer(first.checkpoint(4)) == {0, 1}
    second = pretrain(tmp_path / "second", f"{arguments} --load {first.checkpoints}").succeeded()
    assert first.saved_steps + second.saved_steps == [2, 4, 6, 7]
    assert first.losses | second.losses == stock_run.losses


def test_the_retain_interval_still_deletes_the_others(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, "--fast-ckpt --save-interval 1 --save-retain-interval 3").succeeded()
    assert run.saved_steps == [1, 2, 3, 4, 5, 6, 7]
    assert run.steps_on_disk == [3, 6, 7]


def test_experts_are_saved_and_resumed_by_stock(pretrain: Pretrain, tmp_path: Path) -> None:
    experts = "--num-experts 4 --expert-model-parallel-size 2 --disable-bias-linear"
    experts += " --moe-token-dispatcher-type allgather"
    run = pretrain(tmp_path / "ours", f"{experts} --fast-ckpt {ASYNC}").succeeded()
    assert ranks_that_wrote_with_our_writer(run.checkpoint(6)) == {0, 1}
    resumed = pretrain.resume_with_stock(run.checkpoints, tmp_path / "stock", 6, experts)
    assert resumed.losses == {7: run.losses[7]}


def test_finetuning_starts_from_the_pretrained_checkpoint(
    pretrain: Pretrain, stock_run: Run, tmp_path: Path
) -> None:
    arguments = f"{DATA_PARALLEL} --pretrained-checkpoint {stock_run.checkpoints} --train-iters 2"
    ours = pretrain(tmp_path / "ours", f"{arguments} --fast-ckpt").succeeded()
    assert len(ours.log("load")) == 1 and ours.losses[1] != stock_run.losses[1]
    assert ours.losses == pretrain(tmp_path / "stock", arguments, plugin=False).succeeded().losses


@pytest.mark.parametrize("mode", ["", ASYNC], ids=["sync", "async"])
def test_keep_deletes_only_this_runs_old_checkpoints(pretrain: Pretrain, tmp_path: Path, mode: str) -> None:
    notes = tmp_path / "checkpoints" / "iter_0000001_notes" / "mine.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("not a checkpoint")
    run = pretrain(tmp_path, f"--fast-ckpt --fast-ckpt-keep 2 --save-interval 1 {mode}").succeeded()
    directories = {path.name for path in run.checkpoints.iterdir() if path.is_dir()}
    assert directories == {"iter_0000006", "iter_0000007", notes.parent.name}
    assert notes.exists()
    assert run.saved_steps == [1, 2, 3, 4, 5, 6, 7]


def test_keep_spares_retained_checkpoints(pretrain: Pretrain, tmp_path: Path) -> None:
    run = pretrain(tmp_path, "--fast-ckpt --fast-ckpt-keep 1 --save-interval 1 --save-retain-interval 3")
    assert run.succeeded().steps_on_disk == [3, 6, 7]
