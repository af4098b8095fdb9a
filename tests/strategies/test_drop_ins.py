"""What works with stock's classes works with ours. Each input goes through both."""

import errno
import inspect
import json
import os
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat

from megatron_plugin import (
    FastLoadStrategy,
    FastReader,
    FastSaveStrategy,
    FastWriter,
    save_and_time,
)
from megatron_plugin.errors import ConfigError, LoadError
from megatron_plugin.mcore import compat
from megatron_plugin.mcore.load import load_checked
from tests.support import faults
from tests.support.checkpoints import save_file
from tests.support.ranks import on_ranks
from tests.support.sharded import (
    load,
    load_like,
    model,
    per_rank,
    stock_save,
    whole,
    without_gpu,
)
from tests.support.tensors import assert_same_bits, blank_like

pytestmark = pytest.mark.usefixtures("one_rank")
WRITERS, READERS = [dcp.FileSystemWriter, FastWriter], [dcp.FileSystemReader, FastReader]
LOAD_STRATEGIES = [compat.StockLoadStrategy, FastLoadStrategy]


def dcp_load(like, reader):
    dcp.load(loaded := blank_like(like), storage_reader=reader)
    return loaded


@pytest.mark.parametrize("rows", [240, 24_000], ids=["small", "over a block"])
def test_a_load_works_in_inference_mode(tmp_path, rows):
    save_and_time(whole(state := model(1, rows)), tmp_path / "d", step=1)
    with torch.inference_mode():
        for reader in READERS:
            assert_same_bits(dcp_load(state, reader(tmp_path / "d")), state)
        for strategy in LOAD_STRATEGIES:
            assert_same_bits(load_like(state, tmp_path / "d", strategy()), state)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_writer_that_has_saved_can_be_pickled_and_saves_again(tmp_path, kind):
    dcp.save(model(1), storage_writer=(writer := kind(tmp_path)))
    dcp.save(model(2), storage_writer=pickle.loads(pickle.dumps(writer)))
    assert_same_bits(dcp_load(model(2), dcp.FileSystemReader(tmp_path)), model(2))


@pytest.mark.parametrize("kind", [compat.StockSaveStrategy, FastSaveStrategy])
@pytest.mark.parametrize("by_name", [True, False])
def test_stocks_save_strategy_arguments_are_taken(tmp_path, kind, by_name):
    strategy = (
        kind(backend="torch_dist", version=1, thread_count=2) if by_name else kind("torch_dist", 1, True, 2)
    )
    with without_gpu():
        dist_checkpointing.save(whole(model(1)), str(tmp_path), strategy)
    assert_same_bits(load_like(model(1), tmp_path), model(1))
    options = dict.fromkeys({"cache_metadata"} & set(inspect.signature(LOAD_STRATEGIES[0]).parameters), True)
    assert_same_bits(load_like(model(1), tmp_path, FastLoadStrategy(**options)), model(1))


@pytest.mark.parametrize(("writer", "reader"), zip(WRITERS, READERS, strict=True))
def test_stocks_writer_and_reader_arguments_are_taken(tmp_path, writer, reader):
    options = {"path": tmp_path, "sync_files": False, "thread_count": 2, "single_file_per_rank": False}
    dcp.save(model(1), storage_writer=writer(**options))
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        dcp.save(model(2), storage_writer=writer(**options, overwrite=False))
    assert_same_bits(
        dcp_load(model(1), reader(path=tmp_path, _extension_registry=ExtensionRegistry())), model(1)
    )


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (FastSaveStrategy, "backend", "zarr"),
        (FastSaveStrategy, "version", 2),
        (FastSaveStrategy, "separation_hint", "optimizer"),
        (FastSaveStrategy, "keep_only_main_replica", False),
        (FastWriter, "_extensions", [StreamTransformExtension]),
        (FastWriter, "serialization_format", SerializationFormat.SAFETENSORS),
    ],
)
def test_an_argument_that_would_change_the_files_is_refused_by_name(kind, name, value):
    with pytest.raises(ConfigError, match=f"can't honour {name}="):
        kind(**{name: value}, **{"path": "d"} if kind is FastWriter else {})


@pytest.mark.parametrize("kind", ["tensor", "object"])
def test_handlers_for_a_missing_key_catch_ours_too(tmp_path, kind):
    stock_save(whole(model(1)), tmp_path)

    def wanted():
        return whole({"absent": torch.ones(2)}) if kind == "tensor" else {"o": per_rank("absent", None)}

    with pytest.raises(BaseException, match="absent") as stocks:
        load(wanted(), tmp_path)
    for collective in (True, False):
        with pytest.raises(stocks.type, match="absent") as ours:
            load(wanted(), tmp_path, FastLoadStrategy(collective=collective))
        ((cause, _),) = ours.value.failures.values()
        assert "absent" in str(cause) and str(pickle.loads(pickle.dumps(ours.value))) == str(ours.value)
    assert isinstance(ours.value, KeyError if kind == "tensor" else compat.CheckpointingException)


@pytest.mark.parametrize(
    "name", ["n" * 235 + ".ckpt", os.fsdecode(b"caf\xe9.ckpt")], ids=["long", "not UTF-8"]
)
def test_any_name_that_the_filesystem_takes_works(tmp_path, name, capsys):
    (run := tmp_path / name).mkdir()
    torch.save(model(1), open(run / name, "wb"))  # noqa: SIM115
    save_file(model(2), run / name)
    with open(run / name, "rb") as file:
        assert_same_bits(torch.load(file), model(2))
    (run / name).unlink()

    stock_save(whole(model(1)), run / name)
    save_and_time(whole(model(2)), run / name, step=1)
    for strategy in LOAD_STRATEGIES:
        assert_same_bits(load_like(model(2), run / name, strategy()), model(2))
    assert json.loads((run / "fast_ckpt_log.jsonl").read_text())["path"] == str(run / name)
    assert "saved step 1" in capsys.readouterr().out


def fail_on_the_last_rank(rank, kind, path, order):
    class Planner(dcp.DefaultSavePlanner):
        def finish_plan(self, plan):
            if rank == 0 and order == "fails first":
                dist.barrier(side)
            return super().finish_plan(plan)

        def resolve_data(self, item):
            if rank == 1:
                if order == "fails first":
                    dist.barrier(side)
                while order == "fails last" and not faults.data_files(path):
                    pass
                raise OSError(errno.EIO, "broken")
            return super().resolve_data(item)

    side = dist.new_group()
    with pytest.raises(dcp.CheckpointException, match="broken"):
        dcp.save({f"rank{rank}": torch.ones(9)}, storage_writer=kind(path), planner=Planner())


@pytest.mark.parametrize("order", ["fails first", "fails last"])
def test_when_another_rank_fails_both_raise_and_ours_leaves_no_file(tmp_path, order):
    for kind in WRITERS:
        (path := tmp_path / kind.__name__).mkdir()
        on_ranks(fail_on_the_last_rank, 2, kind, path, order)
        assert not (path / ".metadata").exists()
    assert os.listdir(path) == []


def versioned(version):
    return {**whole(model(version)), "version": version}


@pytest.mark.parametrize("loader", [compat.stock_load, load_checked])
def test_a_checkpoint_that_is_replaced_under_a_load_is_never_mixed(tmp_path, loader):
    """Stock mixes them. Ours is interrupted after the common state is read, and before the shards are."""

    def mixes(strategy, loader):
        save_and_time(versioned(1), tmp_path / "d", step=1)

        class Interrupted(strategy):
            def load(self, *args, **kwargs):
                save_and_time(versioned(2), tmp_path / "d", step=2)
                return super().load(*args, **kwargs)

        with without_gpu():
            loaded = loader(whole(blank_like(model(0))), str(tmp_path / "d"), Interrupted())
        return not torch.equal(loaded["big"], model(loaded["version"])["big"])

    assert mixes(compat.StockLoadStrategy, compat.stock_load)
    with pytest.raises(LoadError, match="replaced while it was being loaded"):
        mixes(FastLoadStrategy, loader)


def see_two_saves(rank, root):
    os.chdir(root / str(rank))
    with pytest.raises(LoadError, match="replaced"):
        load_like(model(0), "d", FastLoadStrategy(collective=True))
    with pytest.raises(dcp.CheckpointException, match="different checkpoints"):
        dcp_load(model(0), FastReader("d"))


def test_ranks_that_meet_different_saves_load_neither(tmp_path):
    for version in range(2):
        save_and_time(versioned(version), tmp_path / f"{version}/d", step=1)
    on_ranks(see_two_saves, 2, tmp_path)
