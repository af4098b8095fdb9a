"""Sync saves on one rank. The stock loader is the oracle."""

import copy
import gc
import itertools
import json
import os
import shutil
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import LocalNonpersistentObject, ShardedTensor
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.dist_checkpointing.state_dict_utils import save_preprocess

import megatron_plugin
from megatron_plugin import (
    FastCkptConfig,
    FastLoadStrategy,
    FastSaveStrategy,
    async_save_and_time,
    save_and_time,
)
from megatron_plugin.errors import DamagedCheckpointError, SaveError
from megatron_plugin.format import tensors
from megatron_plugin.mcore import compat, shards
from megatron_plugin.mcore.load import load_checked
from megatron_plugin.timing.reporter import reporter
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.sharded import (
    UNVALIDATED,
    load,
    load_like,
    model,
    per_rank,
    small_blocks,
    stock_save,
    whole,
    without_gpu,
)
from tests.support.tensors import (
    DTYPES,
    Quantized,
    assert_same_bits,
    awkward_tensors,
    blank_like,
    random_bits,
)

pytestmark = pytest.mark.usefixtures("one_rank")


def test_megatrons_own_entry_point_uses_our_writer(tmp_path):
    dist_checkpointing.save({**whole(model(1)), "step": 5}, str(tmp_path), small_blocks())
    faults.assert_our_writer_ran(tmp_path)
    assert_same_bits(load_like(model(1), tmp_path), model(1))
    assert dist_checkpointing.load_common_state_dict(str(tmp_path)) == {"step": 5}


def test_rebound_parameters_are_saved_with_a_kept_plan(tmp_path):
    weight, strategy = torch.nn.Parameter(torch.zeros(300, 300)), small_blocks()
    sharded = whole({"weight": weight})
    save_and_time(sharded, tmp_path / "1", step=1, strategy=strategy)
    plan = strategy._checkpointer.plans[0]
    weight.data = torch.ones(300, 300).t()
    save_and_time(sharded, tmp_path / "2", step=2, strategy=strategy)
    assert strategy._checkpointer.plans[0] is plan
    assert load_like({"weight": weight}, tmp_path / "2")["weight"].eq(1).all()


@pytest.mark.parametrize("save", [save_and_time, lambda *a, **k: async_save_and_time(*a, **k).wait()])
def test_a_kept_plan_holds_no_tensor(tmp_path, save):
    state, strategy = model(1), small_blocks()
    alive = [weakref.ref(tensor) for tensor in state.values()]
    save(whole(state), tmp_path, step=1, strategy=strategy)
    del state
    gc.collect()
    assert strategy._checkpointer.plans[0] and not any(tensor() is not None for tensor in alive)


def test_awkward_tensors_load_as_from_a_stock_save(tmp_path):
    state = awkward_tensors()
    save_and_time(whole(state), tmp_path / "ours", step=1, strategy=small_blocks(), **UNVALIDATED)
    stock_save(whole(state), tmp_path / "stock", **UNVALIDATED)
    assert_same_bits(load_like(state, tmp_path / "ours"), load_like(state, tmp_path / "stock"))
    assert_same_bits(load_like(state, tmp_path / "ours"), state)
    assert {path.name for path in (tmp_path / "ours").iterdir() if path.suffix != ".distcp"} == {
        path.name for path in (tmp_path / "stock").iterdir() if path.suffix != ".distcp"
    }
    assert (tmp_path / "ours/metadata.json").read_text() == (tmp_path / "stock/metadata.json").read_text()


def test_wrapper_subclasses_are_dequantized(tmp_path):
    state = {str(n): Quantized(random_bits((n, 100), torch.int8, n)) for n in (1, 2, 500, 600)}
    save_and_time(whole(state), tmp_path, step=1, strategy=small_blocks())
    assert_same_bits(load_like(state, tmp_path), {key: tensor.dequantize() for key, tensor in state.items()})


def test_a_tensor_of_unknown_kind_goes_through_torch_save_with_one_notice(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tensors, "_copies", lambda dtype: dtype != torch.int16)
    state, strategy = {"odd": random_bits((4, 4), torch.int16), **model(1)}, small_blocks()
    for step in range(2):
        state["odd"] += 1
        save_and_time(whole(state), tmp_path, step=step, strategy=strategy)
        assert_same_bits(load_like(state, tmp_path), state)
    assert caplog.text.count("go through torch.save") == 1


def test_objects_that_grow_and_shrink(tmp_path):
    strategy, plans = small_blocks(), []
    for length in (10, 50, 300_000, 300_100, 5):
        save_and_time({"o": per_rank("o", "x" * length)}, tmp_path, step=1, strategy=strategy)
        assert load({"o": per_rank("o", None)}, tmp_path) == {"o": "x" * length}
        plans.append(strategy._checkpointer.plans[0])
    assert [a is b for a, b in itertools.pairwise(plans)] == [True, False, True, False]


def build_halves(key, tensor, replica_id, flattened_range):
    return [ShardedTensor.from_rank_offsets(key, half, (0, n, 2)) for n, half in enumerate(tensor.chunk(2))]


@st.composite
def states(draw):
    """A nested state of sharded tensors, and the full tensors that they make up."""
    sharded, full = {"nested": {"list": [], 7: {}}}, {}
    for index in range(draw(st.integers(1, 6))):
        key, dtype = f"t{index}", draw(st.sampled_from(DTYPES))
        shape = draw(st.lists(st.sampled_from([1, 2, 3, 17, 40]), max_size=3))
        parts, stacked = draw(st.integers(1, 3)), draw(st.booleans()) or not shape
        full[key] = random_bits((parts, *shape) if stacked else (parts * shape[0], *shape[1:]), dtype, index)
        for part, data in enumerate(full[key].unbind() if stacked else full[key].chunk(parts)):
            if data.dim() > 1 and not stacked and draw(st.booleans()):
                data = data.mT.contiguous().mT
            shard = ShardedTensor.from_rank_offsets(
                key, data, (0, part, parts), prepend_axis_num=int(stacked)
            )
            if draw(st.booleans()):
                sharded["nested"]["list"].append(shard)
            else:
                sharded["nested"][7][key, part] = shard
    return sharded, full


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(states(), st.sampled_from(["direct", "buffered"]), st.integers(1, 4), st.booleans())
def test_random_states_against_the_stock_loader(tmp_path_factory, state, backend, threads, asynchronous):
    (sharded, full), directory = state, tmp_path_factory.mktemp("random")
    strategy = small_blocks(backend=backend, writers=threads, files_per_rank=threads, staging_limit="192KiB")
    if asynchronous:
        async_save_and_time(sharded, directory, step=1, strategy=strategy).wait()
    else:
        save_and_time(sharded, directory, step=1, strategy=strategy)
    for loader in (None, FastLoadStrategy(strategy.config)):
        targets = whole(blank_like(full))
        loaded = load(targets, directory, loader)
        assert_same_bits({key: loaded[key] for key in full}, full)


leaves = st.sampled_from(["shard", "object", "factory", "local", 1, "text", None, (1, 2)])
trees = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner)
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(trees)
def test_one_pass_splits_a_state_as_megatron_does(tree):
    def build(node, path):
        if isinstance(node, dict | list):
            built = {
                k: build(v, f"{path}.{k}")
                for k, v in (node.items() if isinstance(node, dict) else enumerate(node))
            }
            return built if isinstance(node, dict) else list(built.values())
        makers = {
            "shard": lambda: ShardedTensor.from_rank_offsets(path, torch.ones(2)),
            "object": lambda: per_rank(path, 1),
            "factory": lambda: ShardedTensorFactory(path, torch.ones(2), build_halves, torch.cat),
            "local": lambda: LocalNonpersistentObject(1),
        }
        return makers.get(node, lambda: node)()

    ours, common = shards.split({"root": build(tree, "")})
    theirs, their_common = save_preprocess({"root": build(tree, "")}, validate_access_integrity=False)
    assert common == their_common
    expected = dist_checkpointing.dict_utils.nested_values(theirs)
    assert sorted(shard.key for shard in ours.tensors + ours.objects) == sorted(
        shard.key for shard in expected
    )


def test_the_callers_state_is_left_as_it_was(tmp_path):
    sharded = whole(model(1))
    before = {key: copy.copy(vars(shard)) for key, shard in sharded.items()}
    save_and_time(sharded, tmp_path, step=1, strategy=compat.FullyParallelSaveStrategyWrapper(small_blocks()))
    assert all(vars(sharded[key])[name] is value for key in before for name, value in before[key].items())


def test_megatrons_options_keep_their_meaning(tmp_path):
    save_and_time(whole(model(1)), tmp_path, step=1, content_metadata={"layout": "a"})
    assert dist_checkpointing.load_content_metadata(str(tmp_path)) == {"layout": "a"}
    with pytest.raises(TypeError, match="contnet_metadata"):
        save_and_time(whole(model(1)), tmp_path, step=1, contnet_metadata={})
    if "verify_integrity" in compat.save_options():
        save_and_time(whole(model(2)), tmp_path, step=1, verify_integrity=True)
        assert load(whole(model(1)), tmp_path, verify_integrity=True)["big"].equal(model(2)["big"])
        faults.flip_bit(tmp_path / faults.data_files(tmp_path)[0], 5000)
        with pytest.raises(DamagedCheckpointError, match="hash mismatch"):
            load_checked(whole(model(1)), tmp_path, FastLoadStrategy(), verify_integrity=True)
        save_and_time(whole(model(1)), tmp_path, step=1)
        assert not (tmp_path / "integrity.json").exists()


def flat_range(values, start, stop):
    shape, flat = (4, 6), slice(start, stop)
    shard = ShardedTensor("w", values[flat], values.dtype, shape, shape, (0, 0), (1, 1), flattened_range=flat)
    return {"w": shard}


def flattened_ranges(rank, directory):
    values, strategy = torch.arange(24.0), small_blocks()
    saved, wanted = ((0, 10), (10, 24), (24, 24))[rank], ((0, 5), (5, 20), (20, 24))[rank]
    for step in range(2):
        values += 1
        save_and_time(flat_range(values, *saved), directory, step=step, strategy=strategy)
    for loader in (None, FastLoadStrategy()):
        loaded = load(flat_range(torch.zeros(24), *wanted), directory, loader)
        assert loaded["w"].equal(values[slice(*wanted)])


def test_flattened_ranges_where_megatron_has_them(tmp_path):
    if compat.VERSION >= (0, 16):
        with pytest.raises(compat.CheckpointingException, match="flattened_range"):
            flat_range(torch.zeros(24), 0, 24)
    else:
        on_ranks(flattened_ranges, 3, tmp_path)


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (lambda: {"a": ShardedTensor.from_rank_offsets("a", torch.ones(2)).without_data()}, "a has no data"),
        (lambda: {"a": ShardedTensor.from_rank_offsets("a", torch.ones(2), (0, 0, 2))}, "[Ii]nvalid"),
        (lambda: {"a": ShardedTensor.from_rank_offsets("a", torch.ones(2, device="meta"))}, "meta"),
        (lambda: {"o": per_rank("o", lambda: 1)}, "cannot pickle o"),
        (list, "is a dict, not a list"),
    ],
)
def test_a_bad_state_is_a_clear_error_and_commits_nothing(tmp_path, state, cause):
    with pytest.raises(SaveError, match=cause):
        save_and_time(state(), tmp_path / "c", step=1, strategy=small_blocks())
    assert not list(tmp_path.glob("c/*"))


def test_a_half_written_directory_is_in_the_way(tmp_path):
    for name in (
        "__0_0.distcp",
        "__7_1_0123456789abcdef.distcp",
        ".metadata.tmp",
        "common.pt",
        "metadata.json",
    ):
        (tmp_path / name).write_bytes(b"half")
    (tmp_path / "notes.txt").write_text("the user's")
    save_and_time({**whole(model(1)), "step": 1}, tmp_path, step=1)
    assert [path.name for path in tmp_path.iterdir() if path.read_bytes() == b"half"] == []
    assert (tmp_path / "notes.txt").exists()
    assert load(whole(model(2)), tmp_path)["step"] == 1


def test_a_delay_inside_the_write_reaches_every_sink(tmp_path, capsys):
    seen = []
    remove = megatron_plugin.add_sink(seen.append)
    with faults.before_writes(lambda: time.sleep(0.2)):
        record = save_and_time(whole(model(1)), tmp_path / "iter_1", step=1)
    reporter.flush()
    remove()
    assert seen == [record] and min(record.blocked_s, record.durable_s, record.write_s) >= 0.2
    assert min(record.plan_s, record.stage_s, record.commit_s, record.overhead_pct) > 0
    assert record.bytes == sum(path.stat().st_size for path in tmp_path.glob("*/*.distcp"))
    assert json.loads((tmp_path / "fast_ckpt_log.jsonl").read_text())["blocked_s"] == record.blocked_s
    assert f"blocked {record.blocked_s:.3f} s" in capsys.readouterr().out


def test_the_stock_backend_is_timed(tmp_path):
    with without_gpu():
        record = save_and_time(
            whole(model(1)), tmp_path / "c", step=1, strategy=small_blocks(backend="stock")
        )
    assert record.backend == "stock" and record.write_s > 0 and record.bytes > model(1)["big"].nbytes
    assert not faults.ranks_with_our_files(tmp_path / "c")


def status_kib(field):
    return next(
        int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line
    )


def peak_growth_mib(_, directory, asynchronous, limit):
    state = {"expanded": torch.ones(1, 1 << 20).expand(100, -1), "transposed": torch.ones(8192, 4096).t()}
    save_and_time(whole(model(1)), directory, step=0, strategy=small_blocks())
    strategy = FastSaveStrategy(FastCkptConfig(staging_limit=limit))
    Path("/proc/self/clear_refs").write_text("5")
    before = status_kib("VmRSS")
    if asynchronous:
        async_save_and_time(whole(state), directory, step=1, strategy=strategy).wait()
    else:
        save_and_time(whole(state), directory, step=1, strategy=strategy)
    growth = (status_kib("VmHWM") - before) / 1024
    assert all(tensor.eq(1).all() for tensor in load_like(state, directory).values())
    shutil.rmtree(directory)
    return growth


@pytest.mark.parametrize(
    ("asynchronous", "limit", "most"), [(False, "16m", 28), (True, "16m", 28), (False, None, 140)]
)
def test_memory_stays_under_the_cap_with_a_state_of_528_mib(tmp_path, asynchronous, limit, most):
    assert on_ranks(peak_growth_mib, 1, tmp_path / "c", asynchronous, limit)[0] < most


def use_after_many_saves(_, directory):
    strategy, uses = FastSaveStrategy(), []
    for step in range(200):
        sharded = whole(model(step, rows=2400 + step // 20))  # a new plan now and then
        if step % 2:
            async_save_and_time(sharded, directory / "c", step=step, strategy=strategy).wait()
        else:
            save_and_time(sharded, directory / "c", step=step, strategy=strategy)
        shutil.rmtree(directory / "c")
        if step in (49, 199):
            reporter.flush()
            lasting = [thread for thread in threading.enumerate() if thread.name != "fast-ckpt-task"]
            uses.append((status_kib("VmRSS"), len(lasting), len(os.listdir("/proc/self/fd"))))
    return uses


def test_memory_threads_and_descriptors_level_off(tmp_path):
    ((early, late),) = on_ranks(use_after_many_saves, 1, tmp_path)
    assert late[0] - early[0] < 16 << 10 and late[1:] == early[1:]
