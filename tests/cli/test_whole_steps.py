"""`verify` passes a run only if it has checked all that a resume needs."""

import os

import pytest
import torch
from safetensors.torch import save_file

from megatron_plugin.format.trackers import TEXT_TRACKER
from tests.support.commands import command, report, save

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STATE = {"w": torch.ones(10_000)}


def statuses(root, status, name="verify"):
    document = report(name, root, status=status)
    assert document["whole"] == (status == 0)
    return {os.path.relpath(found["path"], root): found["status"] for found in document["checkpoints"]}


def write(path, writer=torch.save):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer(STATE, path)
    return path


def hugging_face(directory):
    write(directory / "model.safetensors", save_file)
    (directory / "config.json").write_text("{}")


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.fixture
def verl(tmp_path):
    """Step 1 has lost its actor to verl's rotation."""
    write(tmp_path / "global_step_1/data.pt")
    write(tmp_path / "global_step_2/data.pt")
    actor = tmp_path / "global_step_2/actor"
    for part in ("model", "optim", "extra_state"):
        for rank in range(2):
            write(actor / f"{part}_world_size_2_rank_{rank}.pt")
    hugging_face(actor / "huggingface")
    (actor / "fsdp_config.json").write_text("{}")
    (tmp_path / TEXT_TRACKER).write_text("2")
    return tmp_path


@pytest.mark.parametrize("name", ["verify", "inspect"])
def test_verls_fsdp_files_are_checked(verl, name):
    names = ["global_step_1/data.pt", "global_step_2/actor", "global_step_2/data.pt"]
    assert list(statuses(verl, 0, name).items()) == [(inner, "whole") for inner in names]
    assert statuses(verl / "global_step_2/actor", 0, name) == {".": "whole"}


@pytest.mark.parametrize("harm", [cut_in_half, flip, os.unlink])
def test_damage_to_one_ranks_file_in_verl_is_named(verl, harm):
    harm(verl / "global_step_2/actor/optim_world_size_2_rank_1.pt")
    text = command("verify", verl, status=1)
    assert "optim_world_size_2_rank_1.pt" in text and f"which {TEXT_TRACKER} names, is damaged" in text


def test_verls_tracker_needs_more_than_a_loaders_state(verl):
    (verl / TEXT_TRACKER).write_text("1")
    assert f"global_step_1, which {TEXT_TRACKER} names, is missing" in command("verify", verl, status=1)


def test_a_verl_step_without_any_optimizer_file_does_not_pass(verl):
    for path in verl.rglob("optim_*"):
        path.unlink()
    assert "it has no optim files" in command("verify", verl, status=2)


def test_a_killed_verl_save_is_unfinished_until_the_tracker_names_it(verl):
    write(verl / "global_step_3/actor/model_world_size_2_rank_0.pt")
    assert statuses(verl, 1)["global_step_3/actor"] == "unfinished"
    (verl / TEXT_TRACKER).write_text("3")
    assert statuses(verl, 1)["global_step_3/actor"] == "damaged"


@pytest.mark.parametrize("last", ["step-20", "epoch_0_step_20"])
def test_each_file_of_a_step_in_hugging_faces_format_is_checked(tmp_path, last):
    save(tmp_path / "step-10", STATE)
    hugging_face(tmp_path / last)
    assert "These files have no checksum: model.safetensors" in command("verify", tmp_path, status=2)
    cut_in_half(write(tmp_path / last / "optimizer.pt"))
    found = {"step-10": "whole", f"{last}/model.safetensors": "whole", f"{last}/optimizer.pt": "damaged"}
    assert statuses(tmp_path, 1) == found
    cut_in_half(tmp_path / last / "model.safetensors")
    assert statuses(tmp_path / last, 1, "inspect")["model.safetensors"] == "damaged"


@pytest.mark.parametrize("last", ["step-20", "checkpoint-20", "iter_0000020"])
def test_a_step_in_an_unknown_format_is_named(tmp_path, last):
    save(tmp_path / "step-10", STATE)
    write(tmp_path / last / "model.other")
    assert statuses(tmp_path, 2) == {"step-10": "whole", last: "unknown"}
    assert statuses(tmp_path / last, 2, "inspect") == {".": "unknown"}
    assert "model.other" in command("verify", tmp_path, status=2)
    assert "a format that we don't know" in command("diff", tmp_path / "step-10", tmp_path / last, status=2)


@pytest.mark.parametrize(
    "weights",
    ["step_1/actor/model/huggingface", "step_1/actor/optimizer", "step_1", "final", "."],
)
def test_safetensors_are_not_passed_over_wherever_they_lie(tmp_path, weights):
    save(tmp_path / "step_1/actor/optimizer", STATE)
    hugging_face(tmp_path / weights)
    file = os.path.normpath(f"{weights}/model.safetensors")
    assert statuses(tmp_path, 2) == {"step_1/actor/optimizer": "whole", file: "whole"}


@pytest.mark.parametrize(
    ("shards", "file"),
    [
        ("checkpoint-5/optimizer_0", "checkpoint-5/rng_state_0.pth"),
        ("checkpoint-5/optimizer_0", "checkpoint-5/scheduler.bin"),
        ("step_5/policy/weights/iter_0000000", "step_5/train_dataloader.pt"),
        ("step_5", "step_5/loader/rank_0.pt"),
        ("step_5", "step_6.pt"),
    ],
)
def test_torch_files_beside_the_shards_are_checked(tmp_path, shards, file):
    save(tmp_path / shards, STATE)
    write(tmp_path / file)
    assert statuses(tmp_path, 0) == {shards: "whole", file: "whole"}
    flip(tmp_path / file)
    assert statuses(tmp_path, 1)[file] == "damaged"


def test_shards_beside_a_weights_directory_are_checked(tmp_path):
    save(tmp_path / "step_5/policy/weights", STATE)
    flip(max(save(tmp_path / "step_5/policy/optimizer", STATE).glob("*.distcp"), key=os.path.getsize))
    assert statuses(tmp_path, 1) == {"step_5/policy": "whole", "step_5/policy/optimizer": "damaged"}


def test_a_torn_trainer_state_is_damage(tmp_path):
    save(tmp_path / "checkpoint-5/optimizer_0", STATE)
    (state := tmp_path / "checkpoint-5/trainer_state.json").write_text('{"global_step": 5}')
    command("verify", tmp_path)
    cut_in_half(state)
    assert statuses(tmp_path, 1)["checkpoint-5/trainer_state.json"] == "damaged"


def test_a_run_that_is_named_like_a_step_may_hold_anything(tmp_path):
    save(tmp_path / "step-5/checkpoints/step-10", STATE)
    (tmp_path / "step-5/events.out.tfevents.1").write_bytes(b"\0")
    assert statuses(tmp_path, 0) == {"step-5/checkpoints/step-10": "whole"}


@pytest.mark.parametrize(
    "left",
    [[], ["__0_0.distcp"], [".__0_0.distcp.1.fast-ckpt-tmp"], ["__0_0.distcp", ".a.fast-ckpt-tmp"]],
    ids=["nothing", "shard", "temporary", "both"],
)
@pytest.mark.parametrize("inner", ["step-20", "global_step_20/actor/dist_ckpt"])
def test_a_killed_first_save_is_unfinished_under_any_trainer(tmp_path, inner, left):
    save(tmp_path / "step-10", STATE)
    (tmp_path / inner).mkdir(parents=True)
    for name in left:
        (tmp_path / inner / name).touch()
    step = tmp_path / inner.partition("/")[0]
    assert sorted(statuses(tmp_path, 1).values()) == ["unfinished", "whole"]
    assert list(statuses(step, 1, "inspect").values()) == ["unfinished"]


def test_lightnings_state_shows_whether_its_save_ended(tmp_path):
    directory = save(tmp_path / "epoch=0-step=5.ckpt", {"state_dict": STATE})
    assert statuses(directory, 1) == {".": "unfinished"}
    write(directory / "meta.pt")
    (directory / ".metadata").unlink()
    assert statuses(directory, 1) == {".": "damaged"}


def test_the_trainers_own_step_with_fsdps_shards_is_known(tmp_path):
    save(tmp_path / "checkpoint-9/pytorch_model_fsdp_0", STATE)
    write(tmp_path / "checkpoint-9/scheduler.pt")
    assert statuses(tmp_path, 1)["checkpoint-9"] == "unfinished"
    (tmp_path / "checkpoint-9/trainer_state.json").write_text("{}")
    assert statuses(tmp_path, 0) == {"checkpoint-9": "whole", "checkpoint-9/pytorch_model_fsdp_0": "whole"}
