"""What is particular to verl's checkpoint managers. tests/adapters has what all trainers share."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.nemo_plugin.faults import flip_weight
from tests.nemo_plugin.runs import Run, Runner, ranks_with_our_files
from tests.support.commands import command

pytestmark = pytest.mark.clients

ON = {"FAST_CKPT": "1"}
ASYNC = ON | {"FAST_CKPT_ASYNCHRONOUS": "on"}
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture(scope="module")
def verl() -> Iterator[Runner]:
    with contextlib.closing(Runner("tests.clients.verl_jobs")) as runner:
        yield runner


def roles(run: Run) -> list[str]:
    return sorted(path.parent.name for path in run.checkpoints.glob("*/actor"))


@pytest.mark.parametrize("variables", [ON, ASYNC], ids=["sync", "async"])
def test_its_own_limit_of_one_holds_once_the_tracker_has_moved(
    verl: Runner, tmp_path: Path, variables: dict[str, str]
) -> None:
    run = verl(tmp_path, ranks=2, plugin=False, variables=variables, max_actor_ckpt_to_keep=1).succeeded()
    assert roles(run) == ["global_step_7"] and (run.checkpoints / TRACKER).read_text() == "7"
    assert [save["asynchronous"] for save in run.log("save")] == [variables is ASYNC] * 2 + [False]


def test_a_limit_of_one_spares_the_step_that_the_tracker_still_names(verl: Runner, tmp_path: Path) -> None:
    (tmp_path / "checkpoints/global_step_6/data.pt").mkdir(parents=True)  # The driver's own save fails.
    run = verl(tmp_path, ranks=2, plugin=False, variables=ON, max_actor_ckpt_to_keep=1)
    assert run.errors and (run.checkpoints / TRACKER).read_text() == "3"
    assert roles(run) == ["global_step_3", "global_step_6"]


def test_the_tracker_leaves_a_damaged_step_before_that_is_saved_again(verl: Runner, tmp_path: Path) -> None:
    options = {"ranks": 2, "plugin": False, "until": 6}
    run = verl(tmp_path, variables=ON, **options).succeeded().checkpoints
    flip_weight(run / "global_step_6/actor/model_world_size_2_rank_0.pt")
    (run / "global_step_6/data.pt").unlink()
    (run / "global_step_6/data.pt").mkdir()  # The driver fails after the actor's save, as a critic might.
    failed = verl(tmp_path, variables=ON | {"FAST_CKPT_KEEP": "1"}, **options)
    assert failed.errors and (run / TRACKER).read_text() == "3" and "global_step_3" in roles(failed)


def test_a_failed_async_save_leaves_the_tracker_where_it_was(verl: Runner, tmp_path: Path) -> None:
    faults = {"disk_full_at": "global_step_6", "on_rank": 1, "delay_s": 0.1}
    run = verl(tmp_path, ranks=2, plugin=False, variables=ASYNC, faults=faults)
    assert all("ENOSPC" in error for error in run.errors)
    assert roles(run) == ["global_step_3"] and (run.checkpoints / TRACKER).read_text() == "3"


def test_a_loop_of_ones_own_saves_synchronously_and_falls_back(verl: Runner, tmp_path: Path) -> None:
    options = {"job": "train_in_a_loop_of_ones_own", "ranks": 2, "plugin": False, "variables": ASYNC}
    saved = verl(tmp_path, until=6, **options).succeeded()
    assert "".join(saved.outputs).count("asynchronous=on does nothing here") == 1
    flip_weight(saved.checkpoints / "global_step_6/actor/model_world_size_2_rank_1.pt")
    resumed = verl(tmp_path, until=5, **options).succeeded()
    assert resumed.seen[0]["losses"] == {step: saved.seen[0]["losses"][step] for step in (4, 5)}


def test_the_supervised_trainer_falls_back_from_a_cut_state_of_its_loader(
    verl: Runner, tmp_path: Path
) -> None:
    options = {"job": "train_supervised", "ranks": 2, "plugin": False, "variables": ON}
    saved = verl(tmp_path, until=6, **options).succeeded()
    command("verify", saved.checkpoints)
    os.truncate(saved.checkpoints / "global_step_6/data_1.pt", 100)
    resumed = verl(tmp_path, until=5, **options).succeeded()
    assert resumed.seen[1]["losses"] == {step: saved.seen[1]["losses"][step] for step in (4, 5)}


def test_a_resume_needs_only_what_it_loads(verl: Runner, tmp_path: Path) -> None:
    options = {"ranks": 2, "plugin": False, "until": 3}
    actor = verl(tmp_path, variables=ON, **options).succeeded().checkpoints / "global_step_3/actor"
    (actor / "huggingface/config.json").write_text("{}")  # as verl's model merger would
    for path in actor.glob("optim_*"):
        path.unlink()
    run = verl(tmp_path, variables=ON, load_contents=["model"], **options).succeeded()
    assert [load["step"] for load in run.log("load")] == [3] and not run.log("alert")


def test_a_rank_that_is_missing_from_verls_own_step_causes_a_fallback(verl: Runner, tmp_path: Path) -> None:
    options = {"ranks": 2, "plugin": False, "until": 6}
    (
        verl(tmp_path, **options).succeeded().checkpoints / "global_step_6/actor/optim_world_size_2_rank_1.pt"
    ).unlink()
    assert [load["step"] for load in verl(tmp_path, variables=ON, **options).succeeded().log("load")] == [3]


def test_under_megatron_the_shards_and_the_safetensors_are_one_step(tmp_path: Path) -> None:
    with contextlib.closing(Runner("tests.clients.verl_megatron_jobs")) as jobs:
        saved = jobs(tmp_path, ranks=2, plugin=False, variables=ON, until=3).succeeded()
        actor = saved.checkpoints / "global_step_3/actor"
        assert [save["step"] for save in saved.log("save")] == [1, 2, 3] and len(roles(saved)) == 2
        manifest = json.loads((actor / "fast_ckpt_step.json").read_text())["checkpoint"]
        assert list(manifest["parts"]) == ["optimizer/dist_ckpt"]
        assert ranks_with_our_files(actor / "optimizer/dist_ckpt") == {0, 1}
        assert not [path for path in actor.glob("*.json") if "fast-ckpt-tmp" in path.read_text()]
        command("verify", saved.checkpoints)
        assert jobs(tmp_path, ranks=2, plugin=False, until=3).succeeded().seen[1]["start"] == ([3], [3])
        flip_weight(actor / "model/huggingface/model.safetensors")
        assert "model.safetensors" in command("verify", saved.checkpoints, status=1)
        resumed = jobs(tmp_path, ranks=2, plugin=False, variables=ON, until=2).succeeded()
        assert resumed.seen[1]["start"] == ([2], [2])
