import argparse
import math
import pickle
import random

import pytest
import torch

from megatron_plugin.format.finite import count_non_finite
from megatron_plugin.integrity.block_threads import BLOCK_BYTES
from megatron_plugin.stores.input_file import InputFile
from tests.support.checkpoints import read_index
from tests.support.commands import WRITERS, command, differences, expected_differences, report, save
from tests.support.faults import flip_bit
from tests.support.tensors import DTYPES, awkward_tensors, random_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
FLOATS = {
    dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and dtype.is_floating_point
}
FLOATS = sorted((dtype for dtype in FLOATS if "float4" not in str(dtype)), key=str)


def non_finite(*arguments):
    (found,) = report("verify", "--finite", *arguments, status=1)["checkpoints"]
    assert found["status"] == "whole" and found["finite"] is False
    return {entry["key"]: (entry["nan"], entry["inf"]) for entry in found["non_finite"]}


def counted_by_torch(state):
    real = {key: torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for key, t in state.items()}
    counts = {key: (int(t.double().isnan().sum()), int(t.double().isinf().sum())) for key, t in real.items()}
    return {key: pair for key, pair in counts.items() if any(pair)}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_exponent_is_counted_as_torch_counts_it(dtype):
    """All bit patterns of the top two bytes, each with zeros and with ones below."""
    top = torch.arange(1 << 16, dtype=torch.int32).view(torch.uint8).view(-1, 4)[:, :2]
    rest = [torch.full((1 << 16, max(0, dtype.itemsize - 2)), fill, dtype=torch.uint8) for fill in (0, 255)]
    content = torch.cat([torch.cat([low, top], 1) for low in rest]).view(-1)
    assert count_non_finite(content.numpy().data, dtype) == counted_by_torch({0: content.view(dtype)})[0]
    largest = torch.full((1000,), torch.finfo(dtype).max, dtype=torch.float64).to(dtype)
    assert count_non_finite(largest.view(torch.uint8).numpy().data, dtype) == (0, 0)


@pytest.mark.parametrize("writer", WRITERS)
def test_finite_counts_every_element_once(tmp_path, writer):
    # All of its bytes but one say NaN, so an element that a block's edge cuts would show.
    across = torch.full((BLOCK_BYTES // 4 + 1001,), math.nan, dtype=torch.float64)
    state = awkward_tensors() | {str(dtype): random_bits((70, 500), dtype) for dtype in DTYPES}
    state |= {"across": across, "turned": random_bits((1100, 1000), torch.float32).t(), "epoch": 3}
    save(tmp_path, state, writer, {"whole": [[100], [7, 150]]})
    del state["epoch"]
    assert non_finite(tmp_path) == counted_by_torch(state)
    assert command("verify", tmp_path).endswith(": whole\n")


def test_finite_tells_the_last_good_checkpoint_of_a_run(tmp_path):
    weight = torch.randn(50, 50).bfloat16()
    save(tmp_path / "step-1", {"weight": weight}, "ours")
    weight[3, 4], weight[5, :2] = math.nan, -math.inf
    save(tmp_path / "step-2", {"weight": weight}, "ours")
    assert command("verify", "--finite", tmp_path, status=1).splitlines() == [
        "step-2: weight has 1 NaN and 2 Inf",
        "step-1: whole and finite",
        "step-2: whole, with NaN or Inf in 1 tensor(s)",
    ]
    assert report("verify", "--finite", tmp_path / "step-1")["finite"]


def test_finite_reads_a_single_file(tmp_path):
    state = {"fine": torch.ones(9), "fp8": torch.tensor([1, math.nan]).to(torch.float8_e4m3fn)}
    rest = {"big": torch.full((BLOCK_BYTES,), math.inf).half(), "callbacks": {"best": torch.tensor(math.inf)}}
    torch.save({"state_dict": state, **rest}, tmp_path / "m.ckpt")
    assert non_finite(tmp_path / "m.ckpt") == {"state_dict.fp8": (1, 0), "big": (0, BLOCK_BYTES)}


def test_finite_finds_a_tensor_wherever_a_file_keeps_it(tmp_path):
    def nan(dtype=torch.float32):
        return torch.tensor([math.nan, 1]).to(dtype)

    marked = {"fp32": nan(), "fp8": nan(torch.float8_e4m3fn)}
    for tensor in marked.values():
        tensor.tensor_model_parallel = True  # as Megatron marks its tensors
    hidden = [argparse.Namespace(w=nan()), nan().to_sparse(), {(1,): nan()} | {(2,): nan()}]
    torch.save({**marked, "hidden": hidden}, tmp_path / "m.pt")
    found = non_finite(tmp_path / "m.pt")
    assert {"fp32", "fp8", "data/2"} < found.keys() and list(found.values()) == [(1, 0)] * 6


class Wrapped(torch.Tensor):
    pass


def test_a_tensor_that_cannot_be_searched_is_not_called_finite(tmp_path):
    save(tmp_path, {"odd": torch.ones(3).as_subclass(Wrapped)})
    text = command("verify", "--finite", tmp_path, status=2)
    assert "odd was not searched" in text and text.endswith(": whole\n")


@pytest.mark.parametrize("where", [0.001, 0.5, 0.999])
def test_damage_in_a_shard_of_several_blocks_is_found_by_every_command(tmp_path, where):
    state = {"big": torch.zeros(1200, 2000)}
    good, bad = save(tmp_path / "good", state), save(tmp_path / "bad", state, cuts={"big": [[], [1900]]})
    extent = read_index(bad).tensors["big"].chunks[0, 0].extent
    flip_bit(bad / extent.file, extent.offset + int(extent.length * where))
    for status, *arguments in (
        (1, "verify", bad),
        (1, "verify", "--finite", bad),
        (2, "diff", good, bad),
        *(
            (2, "export", bad, tmp_path / "out", how)
            for how in ("--json", "--weights-only", "--format=safetensors")
        ),
    ):
        text = command(*arguments, status=status)
        assert "big in" in text and "its CRC-32 is" in text and not (tmp_path / "out").exists()


def random_cuts(state, seed):
    choose = random.Random(seed)
    return {
        key: [
            sorted(choose.sample(range(1, size), min(size - 1, choose.randrange(3)))) for size in tensor.shape
        ]
        for key, tensor in state.items()
        if tensor.numel() > 1
    }


def test_sharding_and_writer_make_no_difference(tmp_path):
    state = awkward_tensors() | {"large": random_bits((3, 700, 601), torch.float32)}
    a = save(tmp_path / "a", state | {"epoch": 3})
    for seed, writer in enumerate(WRITERS):
        b = save(tmp_path / writer, state | {"epoch": 3}, writer, random_cuts(state, seed))
        document = report("diff", a, b)
        assert document["same"] and document["tensors_compared"] == len(state)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_pickled_object_that_differs_is_a_difference(tmp_path, writer):
    large = torch.zeros(BLOCK_BYTES // 4 + 9)
    state = {"w": torch.ones(2), "lr": 0.1, "ema": (torch.ones(3),), "large": (large,), "name": "gpt"}
    a = save(tmp_path / "a", state | {"rng_state/shard_0_1": 1})
    b = save(tmp_path / "b", state | {"rng_state/shard_0_2": 2, "rng_state/shard_1_2": 3}, writer)
    assert report("diff", a, b)["objects_not_compared"] == ["rng_state"]
    large[-1] = 1
    c = save(tmp_path / "c", state | {"lr": 0.2, "ema": (torch.zeros(3),), "rng_state/shard_0_1": 2}, writer)
    assert report("diff", a, c, status=1)["objects"] == ["ema", "large", "lr", "rng_state"]
    assert "and in 3 object(s)" in command("diff", a, c, "--weights-only", status=1)
    extent = read_index(c).objects["large"]
    flip_bit(c / extent.file, extent.offset + 9000)
    assert "large in" in command("diff", a, c, status=2)


def test_differences_are_those_that_torch_finds(tmp_path):
    torch.manual_seed(0)
    old = {"large": torch.randn(3, 700, 601), "same": torch.randn(9), "scalar": torch.tensor(2.0)}
    old |= {str(dtype): (torch.rand(40, 30) * 9).to(dtype) for dtype in DTYPES if not dtype.is_complex}
    new = {
        key: (tensor.double() * torch.rand(tensor.shape).round()).to(tensor.dtype)
        for key, tensor in old.items()
    }
    new |= {"same": old["same"], "large": old["large"].clone(), "scalar": torch.tensor(-6.0)}
    new["large"][2, 699, 600] += 0.5
    a, b = (
        save(tmp_path / "a", old, cuts=random_cuts(old, 1)),
        save(tmp_path / "b", new, "ours", random_cuts(new, 2)),
    )
    document = report("diff", a, b, status=1)
    assert differences(document) == expected_differences(old, new)
    assert {found["key"]: found["differing"] for found in document["values"]}["large"] == 1
    assert f"1 of {3 * 700 * 601}" in command("diff", a, b, status=1)


def test_odd_numbers_compare_as_documented(tmp_path):
    def pair(x, y, dtype=torch.float64):
        return torch.tensor(x, dtype=dtype), torch.tensor(y, dtype=dtype)

    pairs = {
        "equal": pair([math.nan, math.inf, 0.0], [-math.nan, math.inf, -0.0]),
        "became nan": pair([1, 2, math.inf], [math.nan, 3, -math.inf]),
        "only nan": pair([1], [math.nan]),
        "overflows": pair([1.5e308], [-1.5e308]),
        "seed": pair([1 << 62, -(1 << 63)], [(1 << 62) + 1, -(1 << 63)], torch.int64),
        "complex": pair([3 + 4j, complex(math.nan, 1)], [0, complex(math.nan, 2)], torch.complex64),
    }
    a, b = (save(tmp_path / str(side), {key: both[side] for key, both in pairs.items()}) for side in (0, 1))
    found = {value.pop("key"): value for value in report("diff", a, b, status=1)["values"]}
    assert found.pop("overflows")["max_abs"] > 1.7e308
    assert {
        key: (v["differing"], v["non_finite"], v["max_abs"], v["max_rel"]) for key, v in found.items()
    } == {
        "became nan": (3, 2, 1, 1 / 3),
        "only nan": (1, 1, None, None),
        "seed": (1, 0, 1, 2**-62),
        "complex": (2, 1, 5, 1),
    }


def test_keys_shapes_and_dtypes_are_listed(tmp_path):
    values = torch.tensor([1.0, 1 + 2**-10])
    old = {"gone": values, "grown": torch.ones(2, 3), "cast": values, "optimizer": {"m": values, "lr": 1}}
    new = {"\x1b[2Jnew": values, "grown": torch.ones(3, 2), "cast": values.bfloat16()}
    a, b = save(tmp_path / "a", old), save(tmp_path / "b", new)
    document = report("diff", a, b, status=1)
    assert (document["removed"], document["added"]) == (
        ["gone", "optimizer.lr", "optimizer.m"],
        ["\x1b[2Jnew"],
    )
    assert document["shapes"] == [{"key": "grown", "a": [2, 3], "b": [3, 2]}]
    assert document["dtypes"] == [{"key": "cast", "a": "float32", "b": "bfloat16"}]
    assert differences(document)["cast"][0] == 2**-10
    text = command("diff", a, b, "--weights-only", status=1)
    assert "only in A: gone" in text and "optimizer" not in text and "\x1b" not in text


def test_a_tensor_that_is_split_on_its_last_axis_is_read_once(tmp_path, monkeypatch):
    state = {"big": torch.randn(1500, 2048)}
    source, counts = save(tmp_path / "a", state, cuts={"big": [[], [512, 1024, 1536]]}), []
    read_block = InputFile.read_block
    monkeypatch.setattr(
        InputFile, "read_block", lambda *args: (counts.append(args[-1]), read_block(*args))[1]
    )
    command("export", source, tmp_path / "out", "--format=safetensors")
    assert sum(counts) == state["big"].nbytes and len(counts) <= 16


def test_shards_that_leave_a_gap_are_refused(tmp_path):
    source = save(tmp_path / "a", {"w": torch.ones(4, 4)}, cuts={"w": [[2], []]})
    metadata = pickle.loads((source / ".metadata").read_bytes())
    metadata.state_dict_metadata["w"].chunks.pop()
    (source / ".metadata").write_bytes(pickle.dumps(metadata))
    command("diff", source, source, status=2)
    assert " w" in command("export", source, tmp_path / "out", "--format=safetensors", status=2)
    assert not (tmp_path / "out").exists()


def test_a_shape_that_no_bytes_back_is_refused_before_any_work(tmp_path):
    source = save(tmp_path / "a", {"w": torch.ones(4)})
    metadata = pickle.loads((source / ".metadata").read_bytes())
    entry = metadata.state_dict_metadata["w"]
    entry.size = entry.chunks[0].sizes = torch.Size([1 << 60])
    (source / ".metadata").write_bytes(pickle.dumps(metadata))
    for arguments in (("diff", source, source), ("export", source, tmp_path / "out", "--format=safetensors")):
        assert "is stored in only" in command(*arguments, status=2)
