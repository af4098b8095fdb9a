"""What is particular to DeepSpeed. tests/adapters has what all trainers share."""

import os
from pathlib import Path
from typing import Any

import pytest
import torch

from tests.nemo_plugin.faults import flip_weight
from tests.nemo_plugin.runs import Run, Runner
from tests.support.commands import command
from tests.support.faults import is_our_zip

pytestmark = pytest.mark.trainers

JOBS = "tests.trainers.deepspeed_jobs"
ON = {"FAST_CKPT": "1"}
OPTIMIZER = "zero_pp_rank_0_mp_rank_00_optim_states.pt"


def train(jobs: Runner, home: Path, variables: dict[str, str] | None = None, **options: Any) -> Run:
    return jobs(home, ranks=2, plugin=False, variables=variables, **options)


def losses(run: Run) -> dict[int, float]:
    return run.succeeded().seen[0]["losses"]


@pytest.fixture(scope="module")
def stock(jobs: Runner, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return train(jobs, tmp_path_factory.mktemp("stock"), converts=True).succeeded()


@pytest.fixture(scope="module")
def saved(jobs: Runner, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return train(jobs, tmp_path_factory.mktemp("saved"), ON, converts=True).succeeded()


def test_zero_to_fp32_reads_a_step_as_soon_as_its_save_returns(saved: Run, stock: Run) -> None:
    assert saved.names == stock.names and (saved.checkpoints / "latest").read_text() == "global_step7"
    for seen in saved.seen:
        torch.testing.assert_close(seen["converted"], stock.seen[0]["converted"], rtol=0, atol=0)


def test_one_tag_for_every_step_is_replaced_whole_and_never_deleted(
    jobs: Runner, stock: Run, tmp_path: Path
) -> None:
    variables = ON | {"FAST_CKPT_KEEP": "1"}
    run = train(jobs, tmp_path, variables, tag="last", until=6).succeeded()
    assert [save["step"] for save in run.log("save")] == [3, 6]
    run = train(jobs, tmp_path, variables)
    assert losses(run) == {7: losses(stock)[7]}
    assert {"last", "global_step7"} <= run.names and not [name for name in run.names if name[0] == "."]
    command("verify", run.checkpoints)


@pytest.mark.parametrize("content", ["", "global_step9", "\ufeffglobal_step7\r\n"])
def test_a_bad_latest_file_costs_no_step(jobs: Runner, saved: Run, tmp_path: Path, content: str) -> None:
    (saved.copy_to(tmp_path).checkpoints / "latest").write_text(content)
    run = train(jobs, tmp_path, ON).succeeded()
    assert [load["step"] for load in run.log("load")] == [7] and len(run.log("alert")) == ("7" not in content)


def test_the_weights_alone_load_without_the_optimizers_files_and_are_checked(
    jobs: Runner, saved: Run, tmp_path: Path
) -> None:
    step = saved.copy_to(tmp_path).checkpoints / "global_step7"
    os.unlink(step / OPTIMIZER)
    train(jobs, tmp_path, ON, load={"load_module_only": True}).succeeded()
    flip_weight(step / "mp_rank_00_model_states.pt")
    errors = train(jobs, tmp_path, ON, load={"load_module_only": True}).errors
    assert all("global_step7/mp_rank_00_model_states.pt" in error for error in errors)


def test_under_accelerates_tag_a_save_is_readable_at_once(jobs: Runner, tmp_path: Path) -> None:
    run = train(jobs, tmp_path, ON | {"FAST_CKPT_ASYNCHRONOUS": "on"}, tag="pytorch_model", converts=True)
    assert "".join(run.succeeded().outputs).count("asynchronous=on does nothing here") == 1
    assert (tmp_path / "fast_ckpt_log.jsonl").exists() and not list(run.checkpoints.glob("fast_ckpt*"))


def test_verify_misses_no_rank_of_deepspeeds_own_checkpoint(stock: Run, tmp_path: Path) -> None:
    run = stock.copy_to(tmp_path).checkpoints
    assert "latest names global_step7" in command("verify", run)
    os.unlink(run / "global_step7" / (missing := OPTIMIZER.replace("pp_rank_0", "pp_rank_1")))
    assert missing in command("verify", run, status=2)


def test_storage_on_each_node_is_left_alone_with_one_warning(
    jobs: Runner, stock: Run, tmp_path: Path
) -> None:
    run = train(jobs, tmp_path, ON, config={"checkpoint": {"use_node_local_storage": True}})
    assert losses(run) == losses(stock) and not is_our_zip(run.checkpoints / "global_step7" / OPTIMIZER)
    assert "".join(run.outputs).count("fast-ckpt: ") == 1
