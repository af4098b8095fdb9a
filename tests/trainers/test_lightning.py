"""What is particular to Lightning without NeMo. tests/adapters has what all trainers share."""

import shutil
from pathlib import Path
from typing import Any

import pytest

from tests.nemo_plugin.faults import flip_weight
from tests.nemo_plugin.runs import Run, Runner
from tests.support.commands import command

pytestmark = pytest.mark.trainers

JOBS = "tests.trainers.lightning_jobs"
ON = {"FAST_CKPT": "1"}
ASYNC = ON | {"FAST_CKPT_ASYNCHRONOUS": "on"}


def train(jobs: Runner, home: Path, variables: dict[str, str] | None = None, **options: Any) -> Run:
    return jobs(home, plugin=False, variables=variables, **options).succeeded()


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_rotation_waits_for_an_async_save_and_training_does_not(
    jobs: Runner, tmp_path: Path, sharded: bool
) -> None:
    options = {"ranks": 2, "sharded": sharded, "save_top_k": 1}
    unbroken = train(jobs, tmp_path / "stock", **options)
    train(jobs, tmp_path / "ours", ON, until=3, **options)
    # The save of step 4 is held until step 6 begins, and `last.ckpt` follows it.
    run = train(jobs, tmp_path / "ours", ASYNC, interval=4, peeks=True, faults={"hold": "step=4"}, **options)
    assert "step=3.ckpt" in run.seen[0]["listings"][5]
    assert run.names == unbroken.names == {"step=7.ckpt", "last.ckpt"}
    assert [(save["step"], save["asynchronous"]) for save in run.log("save")][2:] == [
        (n, True) for n in (4, 4, 7, 7)
    ]
    assert run.seen[0]["losses"] == {step: unbroken.seen[0]["losses"][step] for step in range(4, 8)}
    command("verify", run.checkpoints)


def test_two_ranks_fall_back_from_a_damaged_file(jobs: Runner, tmp_path: Path) -> None:
    saved = train(jobs, tmp_path, ON, ranks=2, until=6)
    flip_weight(saved.checkpoints / "last.ckpt")
    assert [Path(load["path"]).name for load in train(jobs, tmp_path, ON, ranks=2).log("load")] == [
        "step=6.ckpt"
    ]


def test_keep_spares_a_checkpoint_that_the_user_has_named(jobs: Runner, tmp_path: Path) -> None:
    run = train(jobs, tmp_path, ON, until=3).checkpoints
    shutil.copy(run / "step=3.ckpt", run / "mine-step=3.ckpt")
    assert train(jobs, tmp_path, ON | {"FAST_CKPT_KEEP": "1"}).names == {
        "mine-step=3.ckpt",
        "step=7.ckpt",
        "last.ckpt",
    }


def test_a_linked_last_checkpoint_is_saved_synchronously_and_says_so(jobs: Runner, tmp_path: Path) -> None:
    run = train(jobs, tmp_path, ASYNC, save_last="link")
    assert run.outputs[0].count("asynchronous=on does nothing here") == 1
    assert not any(save["asynchronous"] for save in run.log("save"))
    assert (run.checkpoints / "last.ckpt").resolve().name == "step=7.ckpt"


def test_a_callback_sees_the_last_checkpoint_at_the_end_of_an_epoch(jobs: Runner, tmp_path: Path) -> None:
    run = train(jobs, tmp_path, ASYNC, peeks=True, until=3, faults={"delay_s": 0.1})
    assert run.seen[0]["listings"]["epoch"] == ["last.ckpt", "step=3.ckpt"]


def test_a_second_fit_goes_on_with_the_same_run(jobs: Runner, tmp_path: Path) -> None:
    run = train(jobs, tmp_path, ASYNC | {"FAST_CKPT_KEEP": "1"}, until=3, fits_again=True)
    assert run.names == {"step=9.ckpt", "last.ckpt"} and all(save["asynchronous"] for save in run.log("save"))
