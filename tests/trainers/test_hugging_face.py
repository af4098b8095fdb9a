"""What is particular to Hugging Face's Trainer. tests/adapters has what all trainers share."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch

from tests.nemo_plugin.faults import flip_weight
from tests.nemo_plugin.runs import Run, Runner
from tests.support.commands import command
from tests.support.faults import is_our_zip

pytestmark = pytest.mark.trainers

JOBS = "tests.trainers.hugging_face_jobs"
ON = {"FAST_CKPT": "1"}
CHECKING = ON | {"FAST_CKPT_CHECK_RESUME": "on"}
ASYNC = ON | {"FAST_CKPT_ASYNCHRONOUS": "on"}


def train(jobs: Runner, home: Path, variables: dict[str, str] | None = None, **options: Any) -> Run:
    return jobs(home, plugin=False, variables=variables, **options)


def losses(run: Run) -> dict[int, float]:
    return run.succeeded().seen[0]["losses"]


@pytest.fixture(scope="module")
def stock(jobs: Runner, tmp_path_factory: pytest.TempPathFactory) -> Run:
    return train(jobs, tmp_path_factory.mktemp("stock")).succeeded()


def test_the_files_have_the_trainers_names_and_the_librarys_bytes(
    jobs: Runner, stock: Run, tmp_path: Path
) -> None:
    ours, theirs = (
        run.checkpoints / "checkpoint-3" for run in (train(jobs, tmp_path, ON).succeeded(), stock)
    )
    assert set(os.listdir(ours)) == {*os.listdir(theirs), "fast_ckpt_step.json"}
    assert (ours / "model.safetensors").read_bytes() == (theirs / "model.safetensors").read_bytes()
    assert is_our_zip(ours / "optimizer.pt") and not is_our_zip(theirs / "optimizer.pt")


def test_a_step_that_the_trainer_alone_has_torn_is_passed_over(
    jobs: Runner, stock: Run, tmp_path: Path
) -> None:
    torn = stock.copy_to(tmp_path).checkpoints / "checkpoint-7"
    for name in ("trainer_state.json", "rng_state.pth", "scheduler.pt"):
        (torn / name).unlink()
    os.truncate(torn / "optimizer.pt", 1000)
    assert "trainer_state.json" in train(jobs, tmp_path, resume=True).errors[0]
    run = train(jobs, tmp_path, ON, resume=True)
    assert losses(run) == losses(stock)
    assert [load["step"] for load in run.log("load")] == [6]
    assert "model.safetensors has no checksum" in run.outputs[0]
    command("verify", torn)


def test_check_resume_finds_nothing_on_more_ranks(jobs: Runner, stock: Run, tmp_path: Path) -> None:
    """The Trainer alone has saved the step, so no manifest has its weights' CRC."""
    options = {"ranks": 2, "resume": str(stock.checkpoints / "checkpoint-6")}
    run = train(jobs, tmp_path / "checked", CHECKING, **options)
    assert losses(run) == losses(train(jobs, tmp_path / "stock", **options))
    (check,) = run.log("resume_check")
    assert (check["resume_mismatches"], check["notes"]) == (0, "") and check["bytes_read"] > 0


def test_check_resume_names_a_weight_and_a_schedule_that_a_callback_resets(
    jobs: Runner, tmp_path: Path
) -> None:
    train(jobs, tmp_path, ON, until=3).succeeded()
    (alert,) = train(jobs, tmp_path, CHECKING, until=4, callback="resets").succeeded().log("alert")
    assert "Different values: model.norm.weight; scheduler.last_epoch (is 0, was 3)." in alert["text"]


def test_check_resume_finds_the_experts_that_the_trainer_does_not_load(jobs: Runner, tmp_path: Path) -> None:
    """This is the fault in docs/troubleshooting.md, and its remedy."""
    unbroken = train(jobs, tmp_path / "stock", job="train_experts", until=4)
    options = {"job": "train_experts", "until": 4, "resume": str(unbroken.checkpoints / "checkpoint-3")}
    faulty = train(jobs, tmp_path / "faulty", CHECKING, **options)
    (alert,) = faulty.succeeded().log("alert")
    assert "block_sparse_moe.experts.*.w*.weight (6 of them" in alert["text"] and losses(faulty) != losses(
        unbroken
    )
    sound = train(jobs, tmp_path / "sound", CHECKING, weights=options["resume"], **options)
    assert losses(sound) == losses(unbroken) and not sound.log("alert")
    assert [(check["resume_mismatches"], check["notes"]) for check in sound.log("resume_check")] == [(0, "")]


def test_asking_for_the_latest_of_nothing_is_the_trainers_own_error(jobs: Runner, tmp_path: Path) -> None:
    (ours,), (theirs,) = (train(jobs, tmp_path, variables, resume=True).errors for variables in (ON, None))
    assert ours == theirs and "No valid checkpoint" in ours


def test_rotation_waits_for_an_async_save_and_training_does_not(jobs: Runner, tmp_path: Path) -> None:
    train(jobs, tmp_path, ON, until=2).succeeded()
    options = {"callback": "peeks", "save_total_limit": 1, "faults": {"hold": "checkpoint-3"}}
    run = train(jobs, tmp_path, ASYNC, **options).succeeded()
    assert run.seen[0]["listings"][5] == ["checkpoint-2"] and run.names == {"checkpoint-7"}


@pytest.mark.parametrize("limit", [{"save_total_limit": 1}, {}], ids=["save_total_limit", "keep"])
def test_the_best_model_is_kept_and_loaded(jobs: Runner, tmp_path: Path, limit: dict[str, int]) -> None:
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    options = best | limit | {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    theirs = train(jobs, tmp_path / "stock", **options).succeeded()
    variables = ASYNC | ({} if limit else {"FAST_CKPT_KEEP": "1"})
    ours = train(jobs, tmp_path / "ours", variables, faults={"delay_s": 0.02}, **options).succeeded()
    name = os.path.basename(theirs.seen[0]["best"])
    assert name != "checkpoint-7" and ours.seen[0]["best"] == str(ours.checkpoints / name)
    assert ours.names == (theirs.names if limit else {name, "checkpoint-7"})
    torch.testing.assert_close(ours.seen[0]["weights"], theirs.seen[0]["weights"], rtol=0, atol=0)


def test_what_a_callback_changes_is_a_part_of_the_step(jobs: Runner, stock: Run, tmp_path: Path) -> None:
    run = train(jobs, tmp_path, ASYNC, callback="edits", until=6).succeeded()
    assert run.outputs[0].count("Edits.on_save may read a checkpoint") == 1
    manifest = json.loads((run.checkpoints / "checkpoint-6/fast_ckpt_step.json").read_text())
    assert "notes.txt" in manifest["checkpoint"]["members"]
    command("verify", run.checkpoints)
    run = train(jobs, tmp_path, ON)
    assert losses(run) == losses(stock) and not run.log("alert")


def test_a_callback_that_only_one_rank_has_may_move_the_step(jobs: Runner, tmp_path: Path) -> None:
    run = train(jobs, tmp_path, ASYNC, ranks=2, callback="moves").succeeded()
    assert run.names == {"mine-3", "mine-6", "mine-7"}
    command("verify", run.checkpoints)


def test_an_upload_sees_a_whole_step(jobs: Runner, tmp_path: Path) -> None:
    run = jobs(tmp_path, "train_with_a_hub", plugin=False, variables=ASYNC).succeeded()
    assert run.seen[0]["uploads"]["checkpoint-3"] == sorted(os.listdir(run.checkpoints / "checkpoint-3"))
    assert (run.checkpoints / "model.safetensors").read_bytes() == (
        run.checkpoints / "checkpoint-7/model.safetensors"
    ).read_bytes()


def test_one_line_says_that_a_trainer_saves_by_itself(jobs: Runner, tmp_path: Path) -> None:
    run = train(jobs, tmp_path, ON, subclass="SavesByItself").succeeded()
    assert run.outputs[0].count("SavesByItself saves by itself") == 1


def test_keep_spares_the_best_step_that_was_saved(jobs: Runner, tmp_path: Path) -> None:
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    options = best | {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2, "callback": "scores"}
    run = train(jobs, tmp_path, ON | {"FAST_CKPT_KEEP": "1"}, **options).succeeded()
    assert run.names == {"checkpoint-2", "checkpoint-7"}


def test_a_file_that_a_subclass_writes_first_survives_a_second_save(jobs: Runner, tmp_path: Path) -> None:
    for seed in (1, 2):
        run = train(jobs, tmp_path, ON, subclass="WritesFirst", resume=False, seed=seed, until=3).succeeded()
        assert (run.checkpoints / "checkpoint-3/ema.txt").read_text() == str(seed)
        command("verify", run.checkpoints)


def test_an_old_answer_of_get_last_checkpoint_resumes_nothing(jobs: Runner, tmp_path: Path) -> None:
    run = jobs(tmp_path, "train_twice", plugin=False, variables=ON).succeeded()
    assert [save["step"] for save in run.log("save")] == [3, 6, 7] * 2 and not run.log("load")


def test_a_step_that_is_saved_again_keeps_the_users_files(jobs: Runner, stock: Run, tmp_path: Path) -> None:
    step = train(jobs, tmp_path, ON, until=6).succeeded().checkpoints / "checkpoint-6"
    (step / "mine").mkdir()
    (step / "mine/notes.txt").write_text("mine")
    flip_weight(step / "model.safetensors")
    run = train(jobs, tmp_path, ON)
    assert losses(run) == losses(stock)
    assert run.names == stock.names and (step / "mine/notes.txt").read_text() == "mine"
    command("verify", run.checkpoints)


def test_an_edited_state_is_refused_with_the_way_to_accept_it(
    jobs: Runner, stock: Run, tmp_path: Path
) -> None:
    step = train(jobs, tmp_path, ON, until=3).succeeded().checkpoints / "checkpoint-3"
    (state := step / "trainer_state.json").write_text(state.read_text() + "\n")
    assert "delete the step's fast_ckpt_step.json" in train(jobs, tmp_path, ON, resume=str(step)).errors[0]
    (step / "fast_ckpt_step.json").unlink()
    assert losses(train(jobs, tmp_path, ON, resume=str(step))) == losses(stock)


def test_a_job_that_is_killed_before_its_first_shared_save_resumes_locally(
    jobs: Runner, stock: Run, tmp_path: Path
) -> None:
    local = ASYNC | {"FAST_CKPT_LOCAL_DIR": str(tmp_path / "local"), "FAST_CKPT_LOCAL_INTERVAL": "2"}
    assert train(jobs, tmp_path / "run", local, killed_after=2).statuses == [-9]
    run = train(jobs, tmp_path / "run", local, resume=True)
    assert losses(run) == losses(stock)
    assert [(load["step"], load["tier"]) for load in run.log("load")] == [(2, "local")]


def test_the_last_step_of_the_last_epoch_is_never_a_local_one(jobs: Runner, tmp_path: Path) -> None:
    local = ON | {"FAST_CKPT_LOCAL_DIR": str(tmp_path / "local"), "FAST_CKPT_LOCAL_INTERVAL": "10"}
    run = train(
        jobs, tmp_path / "run", local, max_steps=-1, num_train_epochs=1, save_strategy="epoch"
    ).succeeded()
    assert [save["step"] for save in run.log("local_save")] == [10] and run.names >= {"checkpoint-20"}


def test_a_damaged_best_model_is_not_loaded(jobs: Runner, tmp_path: Path) -> None:
    best = {"metric_for_best_model": "loss", "greater_is_better": True, "load_best_model_at_end": True}
    options = best | {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2, "callback": "scores"}
    flip_weight(
        train(jobs, tmp_path, ON, until=4, **options).succeeded().checkpoints
        / "checkpoint-2/model.safetensors"
    )
    assert "checkpoint-2/model.safetensors" in train(jobs, tmp_path, ON, **options).errors[0]


def test_a_full_local_disk_costs_only_the_local_steps(jobs: Runner, tmp_path: Path) -> None:
    local = ON | {"FAST_CKPT_LOCAL_DIR": str(tmp_path / "local"), "FAST_CKPT_LOCAL_INTERVAL": "2"}
    run = train(
        jobs, tmp_path / "run", local, ranks=2, faults={"unwritable": "/iter_0000002/config"}
    ).succeeded()
    assert [alert["title"] for alert in run.log("alert")] == ["Local checkpoint failed"]
    assert "ENOSPC" in run.log("alert")[0]["text"] and "checkpoint-7" in run.names


def test_ranks_without_a_shared_directory_save_as_they_would_without_us(jobs: Runner, tmp_path: Path) -> None:
    (seen := tmp_path / "run/checkpoints").mkdir(parents=True)
    nodes = [(str(tmp_path / f"disk{rank}"), str(seen)) for rank in range(2)]
    run = train(jobs, tmp_path / "run", ON, ranks=2, nodes=nodes, until=3).succeeded()
    assert "".join(run.outputs).count("can't be committed as one step") == 1
    assert os.listdir(tmp_path / "disk1/checkpoint-3") == ["rng_state_1.pth"]
    assert not is_our_zip(tmp_path / "disk0/checkpoint-3/optimizer.pt")


@pytest.mark.parametrize("kind", [{"trl": True}, {"zero": 2, "ranks": 2}], ids=["TRL", "DeepSpeed"])
def test_other_trainers_on_it_save_one_async_step_and_fall_back(
    jobs: Runner, tmp_path: Path, kind: dict[str, Any]
) -> None:
    unbroken = losses(train(jobs, tmp_path / "stock", **kind))
    saved = train(jobs, tmp_path / "ours", ASYNC, until=6, **kind).succeeded()
    assert [(save["step"], save["asynchronous"]) for save in saved.log("save")] == [(3, True), (6, True)]
    shutil.copytree(saved.checkpoints, tmp_path / "without us/checkpoints")
    assert losses(train(jobs, tmp_path / "without us", **kind)) == unbroken
    optimizer = max((saved.checkpoints / "checkpoint-6").rglob("*optim*.pt"))
    assert is_our_zip(optimizer)
    flip_weight(optimizer)
    run = train(jobs, tmp_path / "ours", CHECKING, **kind)
    assert losses(run) == unbroken
    assert [check["resume_mismatches"] for check in run.log("resume_check")] == [0], run.outputs[0]
    assert [load["step"] for load in run.log("load")] == [3]


def test_a_release_that_does_not_fit_is_left_alone_with_one_warning(
    jobs: Runner, stock: Run, tmp_path: Path
) -> None:
    run = jobs(tmp_path, "train_on_another_release", plugin=False, variables=ON)
    assert losses(run) == losses(stock) and not is_our_zip(run.checkpoints / "checkpoint-3/optimizer.pt")
    assert run.outputs[0].count("fast-ckpt: ") == 1 and "does not fit this transformers" in run.outputs[0]
