"""`diff` on checkpoints that are made of `torch.save` and safetensors files."""

import argparse
import json
import os
import shutil
import zipfile

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from megatron_plugin.format.manifest import STEP_MANIFEST, MemberFile, StepManifest, seal, size_and_crc
from megatron_plugin.integrity.block_threads import BLOCK_BYTES
from megatron_plugin.integrity.formats.step import part_fingerprint
from megatron_plugin.stores.input_file import InputFile
from megatron_plugin.stores.posix import PosixStore
from tests.cli.test_export import MakesDirectory
from tests.support.commands import command, differences, expected_differences, files_in, report, save
from tests.support.faults import flip_bit
from tests.support.tensors import Quantized, awkward_tensors, random_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def write(path, state, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path, **options)
    return path


def hugging_face(directory, weight=1.0, step=5):
    write(directory / "model.safetensors", {"w": torch.full((5000,), weight)})
    moments = {"state": {0: {"exp_avg": torch.full((5000,), float(step))}}, "param_groups": [{"lr": 0.1}]}
    write(directory / "optimizer.pt", moments)
    write(directory / "scheduler.pt", {"last_epoch": step})
    write(directory / "training_args.bin", argparse.Namespace(seed=1))
    (directory / "config.json").write_text("{}")
    (directory / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return directory


def with_manifest(directory, parts=()):
    files = {
        name: content for name, content in files_in(directory).items() if os.path.dirname(name) not in parts
    }
    members = {name: MemberFile(*size_and_crc(content), 0) for name, content in files.items()}
    marks = {name: part_fingerprint(PosixStore(str(directory)), name) for name in parts}
    manifest = StepManifest(5, marks, {}, members, os.urandom(16).hex())
    (directory / STEP_MANIFEST).write_bytes(seal(manifest._asdict()))
    return directory


def test_views_compare_by_their_values(tmp_path):
    large = random_bits((3, 700, 601), torch.float32)
    views = awkward_tensors() | {
        "turned": large.permute(2, 0, 1),
        "column": large[:, :, 7],
        "tail": large[1:],
    }
    views["negative"] = torch.complex(torch.ones(4), torch.arange(4.0)).conj().imag
    dense = {key: t.resolve_conj().resolve_neg().contiguous().clone() for key, t in views.items()}
    a = write(tmp_path / "views.pt", views)
    for b in (write(tmp_path / "dense.ckpt", dense), save(tmp_path / "dcp", dense)):
        assert report("diff", a, b)["tensors_compared"] == len(views)


def test_views_of_equal_storages_can_differ(tmp_path):
    base = torch.randn(40, 40)
    old, new = {"w": base, "row": base[0], "same": base[2]}, {"w": base.t(), "row": base[1], "same": base[2]}
    document = report("diff", write(tmp_path / "a.pth", old), write(tmp_path / "b.bin", new), status=1)
    assert differences(document) == expected_differences(old, new) and not document["objects"]


def test_no_read_of_a_view_exceeds_a_block(tmp_path, monkeypatch):
    path, counts = write(tmp_path / "a.pt", {"w": torch.randn(2048, 1600).t()}), []
    for name in ("read", "read_block"):
        real = getattr(InputFile, name)
        monkeypatch.setattr(
            InputFile, name, lambda *args, real=real: (counts.append(args[-1]), real(*args))[1]
        )
    command("diff", path, path)
    assert BLOCK_BYTES // 2 < max(counts) < BLOCK_BYTES * 1.1


def test_a_safetensors_file_compares_with_a_torch_file_and_is_said_to_have_no_checksum(tmp_path):
    state = {"w": torch.randn(9), "n": torch.arange(3)}
    a, b = (
        write(tmp_path / "a.bin", state),
        write(tmp_path / "b.safetensors", state, metadata={"format": "pt"}),
    )
    document = report("diff", a, b)
    assert (document["files_without_checksum"], document["tensors_without_crc"]) == ([str(b)], 2)
    assert f"These files have no checksum: {b}" in command("diff", a, b)
    c = write(tmp_path / "c.safetensors", state, metadata={"step": "7"})
    assert report("diff", b, c, status=1)["added"] == ["__metadata__"]


@pytest.mark.parametrize("finish", [with_manifest, os.fspath], ids=["ours", "stock"])
def test_each_file_of_a_step_is_compared(tmp_path, finish):
    a = finish(hugging_face(tmp_path / "a/checkpoint-5"))
    document = report("diff", a, with_manifest(hugging_face(tmp_path / "b/checkpoint-5")))
    unchecked = [] if finish is with_manifest else ["config.json", "model.safetensors", "trainer_state.json"]
    assert document["files_without_checksum"] == [f"{a}/{name}" for name in unchecked]

    later = hugging_face(tmp_path / "a/checkpoint-6", step=6)
    (later / "notes").mkdir()
    (later / "notes/README.md").touch()
    document = report("diff", a, finish(later), status=1)
    assert differences(document) == {"optimizer.pt:state.0.exp_avg": (1, 1 / 6)}
    assert document["objects"] == ["scheduler.pt:last_epoch", "trainer_state.json"]
    assert document["added"] == ["notes/README.md"]
    assert "file trainer_state.json: its bytes differ" in command("diff", a, later, status=1)


def test_weights_only_ignores_a_steps_training_files(tmp_path):
    a, b = hugging_face(tmp_path / "checkpoint-5"), hugging_face(tmp_path / "checkpoint-6", step=6)
    assert report("diff", a, b, "--weights-only")["tensors_compared"] == 1
    c = hugging_face(tmp_path / "checkpoint-7", weight=2.0, step=7)
    assert differences(report("diff", a, c, "--weights-only", status=1)) == {"model.safetensors:w": (1, 0.5)}


@pytest.mark.parametrize(
    ("finish", "name"),
    [
        (with_manifest, "model.safetensors"),
        (with_manifest, "optimizer.pt"),
        (with_manifest, "config.json"),
        (os.fspath, "optimizer.pt"),
    ],
)
def test_damage_is_an_error_that_names_the_file(tmp_path, finish, name):
    good = finish(hugging_face(tmp_path / "a/checkpoint-5"))
    bad = shutil.copytree(good, tmp_path / "b/checkpoint-5")
    flip_bit(bad / name, (size := (bad / name).stat().st_size) // 2)
    assert f"{bad / name} is damaged: its CRC-32" in command("diff", good, bad, status=2)
    os.truncate(bad / name, size // 2)
    assert name in command("diff", good, bad, status=2)


def test_dcp_parts_of_a_step_are_compared_with_its_files(tmp_path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        save(tmp_path / name / "model", {"w": torch.full((3,), value), "epoch": value}, "ours")
        write(tmp_path / name / "loader.pt", {"position": value})
        with_manifest(tmp_path / name, parts=["model"])
    document = report("diff", tmp_path / "a", tmp_path / "b", status=1)
    assert differences(document) == {"model:w": (1, 0.5)}
    assert document["objects"] == ["loader.pt:position", "model:epoch"]


def test_lightnings_state_is_compared_and_other_files_beside_shards_are_named(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"{step}.ckpt", {"state_dict": {"w": torch.ones(3)}})
        write(tmp_path / f"{step}.ckpt/meta.pt", {"global_step": step})
    (tmp_path / "2.ckpt/tokenizer.json").touch()
    a, b = tmp_path / "1.ckpt", tmp_path / "2.ckpt"
    document = report("diff", a, b, status=1)
    assert (document["objects"], document["files_not_compared"]) == (
        ["meta.pt:global_step"],
        ["tokenizer.json"],
    )
    assert "Not compared: meta.pt, tokenizer.json" in command("diff", a, b, "--weights-only")


@pytest.mark.usefixtures("one_rank")
def test_dtensors_in_a_step_of_verl_compare_by_their_local_tensors(tmp_path):
    mesh = init_device_mesh("cpu", (1,))
    for step in (1, 2):
        local = torch.arange(8.0).view(4, 2)[1:] * step
        state = {
            "w": DTensor.from_local(local, mesh, [Shard(0)]),
            "b": DTensor.from_local(torch.ones(2), mesh),
        }
        write(tmp_path / f"global_step_{step}/actor/model_world_size_1_rank_0.pt", state)
        write(tmp_path / f"global_step_{step}/data.pt", {"batches": step})
    document = report("diff", tmp_path / "global_step_1", tmp_path / "global_step_2", status=1)
    assert differences(document) == {"actor/model_world_size_1_rank_0.pt:w": (7, 0.5)}
    assert (document["objects"], document["tensors_compared"]) == (["data.pt:batches"], 2)


def test_weights_only_compares_the_flat_weights_of_zero_stage_3(tmp_path):
    for step in (1, 2):
        folder, values = tmp_path / f"global_step{step}", torch.full((4,), float(step))
        model = {"module": {"w": torch.empty(0)}, "ds_version": "0.20", "global_steps": step}
        write(folder / "zero_pp_rank_0_mp_rank_00_model_states.pt", model)
        state = {"zero_stage": 3, "fp32_flat_groups": [values], "optimizer_state_dict": {"m": values}}
        write(folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt", {"optimizer_state_dict": state})
    document = report("diff", tmp_path / "global_step1", folder, "--weights-only", status=1)
    assert [key.partition(":")[2] for key in differences(document)] == [
        "optimizer_state_dict.fp32_flat_groups.0"
    ]
    assert not document["objects"]


def test_everything_in_a_pickle_is_compared_without_running_it(tmp_path):
    def state(value, letters):
        tensor, circle = torch.tensor([value, 1.0]), [value]
        circle.append(circle)
        marked = torch.ones(2)
        marked.scale = tensor
        changing = {"number": value, "hidden": argparse.Namespace(w=tensor), "sparse": tensor.to_sparse()}
        changing |= {"wrapped": Quantized(tensor), "circle": circle, "by_tuple": {(1,): tensor}}
        changing |= {"marked": marked, "a.b": 0, "a": {"b": value}}
        return changing | {"code": MakesDirectory(tmp_path / "ran"), "set": set(letters), "empty": {}}

    # 0 and 8 share a slot, so a set keeps them in the order in which they came.
    a, b = write(tmp_path / "a.pt", state(2.0, [0, 8])), write(tmp_path / "b.pt", state(2.0, [8, 0]))
    assert report("diff", a, b)["compared_as_bytes"].keys() == {"sparse", "wrapped"}
    document = report("diff", a, write(tmp_path / "c.pt", state(3.0, [0, 8])), status=1)
    assert document["objects"] == [
        "a.b#2",
        "by_tuple",
        "circle",
        "hidden",
        "marked.__dict__",
        "number",
        "sparse",
        "wrapped",
    ]
    assert not (tmp_path / "ran").exists()


def test_a_file_whose_tensors_cannot_be_listed_is_named_and_compared_by_its_bytes(tmp_path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        write(tmp_path / name / "model.safetensors", {"w": torch.ones(2)})
        write(tmp_path / name / "old.pt", {"w": torch.tensor(value)}, _use_new_zipfile_serialization=False)
    text = command("diff", tmp_path / "a", tmp_path / "b", status=1)
    assert "file old.pt: its bytes differ" in text and "old.pt was compared only by its bytes" in text


def test_a_bin_file_whose_pickle_comes_last_as_in_ours_is_read(tmp_path):
    stock = write(tmp_path / "stock.bin", {"w": torch.ones(1000)})
    with zipfile.ZipFile(stock) as source, zipfile.ZipFile(ours := tmp_path / "ours.bin", "w") as turned:
        for name in ("byteorder", "version", "data/0", "data.pkl"):
            turned.writestr(f"archive/{name}", source.read(f"stock/{name}"))
    assert report("diff", stock, ours)["tensors_compared"] == 1


def test_a_view_beyond_its_storage_is_refused(tmp_path):
    good = write(tmp_path / "good.pt", {"w": torch.ones(100)})
    with zipfile.ZipFile(good) as source, zipfile.ZipFile(bad := tmp_path / "bad.pt", "w") as cut:
        for name in source.namelist():
            cut.writestr(name, source.read(name)[: 8 if name.endswith("data/0") else None])
    assert f"{bad} is damaged: w does not fit its storage" in command("diff", good, bad, status=2)


def test_a_file_that_is_replaced_meanwhile_is_not_mixed(tmp_path, monkeypatch):
    a, b, newer = (write(tmp_path / f"{n}.ckpt", {"w": torch.full((9,), float(n))}) for n in range(3))
    read_block, pending = InputFile.read_block, [newer]

    def replace_and_read(*arguments):
        if pending:
            os.replace(pending.pop(), b)
        return read_block(*arguments)

    monkeypatch.setattr(InputFile, "read_block", replace_and_read)
    assert f"{b} was replaced" in command("diff", a, b, status=2)


def test_the_shards_of_a_step_do_not_stand_for_its_weights_in_safetensors(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"global_step_{step}/actor/extra/dist_ckpt", {"rng": torch.ones(2)})
        write(
            tmp_path / f"global_step_{step}/actor/model/huggingface/model.safetensors",
            {"w": torch.ones(2) * step},
        )
    assert "Name one" in command(
        "diff", tmp_path / "global_step_1/actor", tmp_path / "global_step_2/actor", status=2
    )
    assert "model.safetensors" in command(
        "diff", tmp_path / "global_step_1", tmp_path / "global_step_2", status=1
    )


def test_an_export_never_replaces_the_weights_of_a_trainers_step(tmp_path):
    step = tmp_path / "checkpoint-2"
    for name in ("model.safetensors", "scheduler.pt"):
        write(step / name, {"w": torch.ones(2)})
    before, source = files_in(step), save(tmp_path / "source", {"w": torch.zeros(2)})
    command("export", source, step, "--format", "safetensors", "--overwrite", status=2)
    assert files_in(step) == before
