"""`export` to safetensors from files, and with a prefix, a dtype and a config."""

import json
import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from megatron_plugin.integrity.block_threads import BLOCK_BYTES
from tests.cli.test_diff_of_files import hugging_face, with_manifest, write
from tests.support.commands import command, files_in, report, safetensors_in, save
from tests.support.faults import flip_bit
from tests.support.tensors import assert_same_bits, awkward_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SAFETENSORS = "--format=safetensors"
CONFIG = {"model_type": "gpt2", "name": "café", "dtype": "float32"}


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def checkpoint(directory, state, form="file"):
    return write(directory / "last.ckpt", state) if form == "file" else save(directory / "dcp", state)


def test_views_in_a_file_are_exported_by_their_values(tmp_path):
    state = {key: tensor for key, tensor in awkward_tensors().items() if tensor.dtype != torch.complex128}
    text = command("export", checkpoint(tmp_path, state | {"epoch": 3}), tmp_path / "out", SAFETENSORS)
    assert_same_bits(safetensors_in(tmp_path / "out"), state)
    assert "1 pickled object(s) are left out" in text


@pytest.mark.parametrize("form", ["file", "dcp"])
@pytest.mark.parametrize("prefix", ["state_dict.model.", "state_dict.model"])
def test_only_the_keys_with_the_prefix_are_exported(tmp_path, form, prefix):
    weights = {"model.a": torch.ones(2), "model.model.b": torch.zeros(3), "model_ema.a": torch.zeros(2)}
    source = checkpoint(tmp_path, {"state_dict": weights}, form)
    document = report("export", source, tmp_path / "out", SAFETENSORS, "--strip-prefix", prefix)
    assert_same_bits(safetensors_in(tmp_path / "out"), {"a": torch.ones(2), "model.b": torch.zeros(3)})
    assert document["tensors"] == 2 and "1 tensor(s) without the prefix" in document["notes"][0]
    text = command("export", source, tmp_path / "none", SAFETENSORS, "--strip-prefix=net.", status=2)
    assert "state_dict.model. (2)" in text and not (tmp_path / "none").exists()


@pytest.mark.parametrize("form", ["file", "dcp"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_only_floating_point_tensors_are_cast(tmp_path, form, dtype):
    floats = {"large": torch.randn(BLOCK_BYTES // 2 + 7), "half": torch.randn(5, 3).half().t()}
    floats |= {
        "fp8": torch.randn(7).to(torch.float8_e4m3fn),
        "double": torch.tensor(0.1, dtype=torch.float64),
    }
    others = {"ids": torch.arange(3), "mask": torch.ones(3).bool(), "complex": torch.ones(2).cfloat()}
    command(
        "export", checkpoint(tmp_path, floats | others, form), tmp_path / "out", SAFETENSORS, "--dtype", dtype
    )
    cast = {key: tensor.to(getattr(torch, dtype)) for key, tensor in floats.items()}
    assert_same_bits(safetensors_in(tmp_path / "out"), cast | others)


def test_a_cast_that_overflows_is_named(tmp_path):
    source = checkpoint(tmp_path, {"big": torch.tensor([1e6]), "mask": torch.tensor([-torch.inf])})
    (note,) = report("export", source, tmp_path / "out", SAFETENSORS, "--dtype=float16")["notes"]
    assert note.endswith("infinities in: big")


def test_a_trainers_weights_keep_their_names_and_are_checked_by_the_manifest(tmp_path):
    source = hugging_face(tmp_path / "checkpoint-5")
    assert "have no checksum" in command("export", source, tmp_path / "all", SAFETENSORS)
    assert safetensors_in(tmp_path / "all").keys() == {"w", "optimizer.pt:state.0.exp_avg"}
    document = report("export", with_manifest(source), tmp_path / "weights", SAFETENSORS, "--weights-only")
    assert_same_bits(safetensors_in(tmp_path / "weights"), {"w": torch.ones(5000)})
    assert "optimizer.pt" in document["left_out"] and document["notes"] == [
        "These files are left out: config.json"
    ]
    flip_bit(source / "model.safetensors", 9000)
    assert "model.safetensors is damaged" in command(
        "export", source, tmp_path / "bad", SAFETENSORS, status=2
    )
    assert not (tmp_path / "bad").exists()


def test_a_damaged_tensor_of_a_file_is_not_exported(tmp_path):
    flip_bit(source := checkpoint(tmp_path, {"w": torch.ones(5000)}), 9000)
    assert f"w in {source} is damaged" in command("export", source, tmp_path / "out", SAFETENSORS, status=2)
    assert not (tmp_path / "out").exists()


def test_a_prefix_names_a_file_if_keys_repeat(tmp_path):
    source, out = tmp_path / "global_step1", tmp_path / "out"
    for rank in range(2):
        write(source / f"mp_rank_0{rank}_model_states.pt", {"module": {"w": torch.tensor(rank)}})
    assert "would both be named w" in command(
        "export", source, out, SAFETENSORS, "--strip-prefix=module", status=2
    )
    command("export", source, out, SAFETENSORS, "--strip-prefix=mp_rank_01_model_states.pt:module.")
    assert safetensors_in(out) == {"w": 1}


@pytest.mark.usefixtures("one_rank")
def test_what_is_no_whole_tensor_is_refused(tmp_path):
    piece = DTensor.from_local(
        torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)], shape=(4,), stride=(1,)
    )
    for name, tensor, cause in (
        ("piece.pt", piece, "one rank's piece"),
        ("sparse.pt", torch.ones(2).to_sparse(), "can't hold w"),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", torch.empty(0), "zero_to_fp32.py"),
    ):
        source = write(tmp_path / name, {"w": tensor, "b": torch.ones(1)})
        assert cause in command("export", source, tmp_path / "out", SAFETENSORS, status=2)
    assert not (tmp_path / "out").exists()


def test_a_step_with_a_manifest_is_not_overwritten(tmp_path):
    before = files_in(step := with_manifest(hugging_face(tmp_path / "checkpoint-5")))
    source = checkpoint(tmp_path, {"w": torch.ones(2)})
    assert "can't replace" in command("export", source, step, SAFETENSORS, "--overwrite", status=2)
    assert files_in(step) == before


@pytest.mark.usefixtures("no_transformers")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_is_copied_as_plain_utf_8_and_said_to_be_unchecked(tmp_path, encoding):
    text = json.dumps(CONFIG, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    source = checkpoint(tmp_path, {"w": torch.ones(2)})
    said = command("export", source, tmp_path / "out", SAFETENSORS, "--config", tmp_path)
    assert (tmp_path / "out/config.json").read_bytes() == text.encode()
    assert "not checked against config.json: transformers is not installed" in said


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"{'a': 1}", "not valid JSON"),
        (b'{"\xe9": 1}', "utf-8"),
        (b"[]", "no JSON object"),
    ],
)
def test_a_bad_config_is_refused_before_any_write(tmp_path, content, cause):
    if content:
        (tmp_path / "mine.json").write_bytes(content)
    arguments = checkpoint(tmp_path, {"w": torch.ones(2)}), tmp_path / "out", SAFETENSORS
    text = command("export", *arguments, "--config", tmp_path / "mine.json", status=2)
    assert "mine.json" in text and cause in text and not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", ["--strip-prefix=a", "--dtype=float16", "--config=."])
def test_the_options_need_safetensors(tmp_path, option):
    source = save(tmp_path / "dcp", {"a.w": torch.ones(2)})
    assert "needs --format safetensors" in command("export", source, tmp_path / "out", option, status=2)
