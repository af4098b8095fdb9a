"""The switch under frameworks that lack a name which we need, or whose calls have new arguments."""

import importlib
import runpy
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing

from megatron_plugin import FastCkptError, FastSaveStrategy, install
from megatron_plugin.mcore import compat
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.sharded import model, whole, without_gpu
from tests.support.tensors import assert_same_bits
from tests.switch.test_variable import python

CORE_NAMES = {
    "serialization": "save load load_common_state_dict determine_global_metadata "
    "validate_integrity_and_strict_load",
    "validation": "determine_global_metadata validate_sharding_integrity validate_integrity_and_strict_load "
    "StrictHandling",
    "strategies.torch": "checkpoint _get_filesystem_reader mcore_to_pyt_state_dict MCoreSavePlanner "
    "MCoreLoadPlanner TorchDistSaveShardedStrategy TorchDistLoadShardedStrategy",
    "mapping": "ShardedBase ShardedTensor ShardedObject ShardedTensorFactory LocalNonpersistentObject "
    "is_main_replica",
}
# Every module that the switch patches as it is imported.
WATCHED = [
    "megatron.training",
    "megatron.core.dist_checkpointing.serialization",
    "megatron.bridge.training.checkpointing",
    "torch.distributed.checkpoint.state_dict_saver",
    "torch.distributed.checkpoint.state_dict_loader",
    "lightning.pytorch.trainer.call",
    "lightning.pytorch.trainer.trainer",
    "nemo.utils.exp_manager",
    "nemo.lightning.resume",
    "transformers.trainer",
    "deepspeed.runtime.engine",
    "verl.utils.checkpoint.fsdp_checkpoint_manager",
    "wandb.sdk.wandb_init",
]


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module, names in CORE_NAMES.items() for name in names.split()]
)
def test_each_name_of_megatron_core_is_checked_before_any_save(monkeypatch, module, name):
    monkeypatch.delattr(importlib.import_module(f"megatron.core.dist_checkpointing.{module}"), name)
    with pytest.raises(FastCkptError, match=f"does not fit megatron-core.*{name}"):
        runpy.run_path(compat.__file__, run_name=f"{compat.__package__}.again")


def test_frameworks_with_another_layout_still_import(tmp_path):
    for name in WATCHED:
        (package := tmp_path.joinpath(*name.split("."))).mkdir(parents=True)
        for directory in (package, *package.relative_to(tmp_path).parents[:-1]):
            (tmp_path / directory / "__init__.py").touch()
    code = f"import {', '.join(WATCHED)}; print('imported')"
    for variables in ({}, {"FAST_CKPT": "1", "FAST_CKPT_FOLLOW": "run"}):
        done = python(tmp_path, code, **variables)
        assert (done.returncode, done.stdout) == (0, "imported\n"), done.stderr
    assert "does not fit" in done.stderr and "Traceback" not in done.stderr


def start_afresh_and_collect_warnings():
    """The ranks' server has imported the plugin, and so checked a Megatron that lacked nothing."""
    for name in [name for name in sys.modules if name.startswith("megatron_plugin")]:
        del sys.modules[name]
    importlib.import_module("megatron_plugin").install()
    return collect_warnings()


def collect_warnings():
    warnings = []
    logger = importlib.import_module("megatron_plugin.util.notices").logger
    logger.addFilter(lambda line: line.levelname == "WARNING" and warnings.append(line.getMessage()))
    return warnings


def without_a_name_that_only_our_load_needs(rank, path):
    del dist_checkpointing.validation.validate_integrity_and_strict_load
    warnings = start_afresh_and_collect_warnings()
    with without_gpu():
        dist_checkpointing.save(whole(model(1)), str(path))
        assert_same_bits(dist_checkpointing.load(whole(model(2)), str(path)), model(1))
    return warnings


def test_a_megatron_core_whose_load_does_not_fit_saves_and_loads_by_itself(tmp_path):
    ((warning,),) = on_ranks(without_a_name_that_only_our_load_needs, 1, tmp_path)
    assert "has no validate_integrity_and_strict_load" in warning and "Core's own code" in warning


def without_a_name_of_torch(rank, path, name):
    module, _, name = name.rpartition(".")
    delattr(importlib.import_module(module), name)
    warnings, state = start_afresh_and_collect_warnings(), {"a": torch.zeros(3)}
    dcp.save({"a": torch.ones(3)}, checkpoint_id=path)
    dcp.load(state, checkpoint_id=path)
    assert state["a"].tolist() == [1, 1, 1]
    return warnings


@pytest.mark.parametrize(
    "name", ["torch._foreach_copy_", "torch.distributed.distributed_c10d._get_default_store"]
)
def test_a_torch_without_a_private_name_saves_and_loads_by_itself(tmp_path, name):
    ((warning,),) = on_ranks(without_a_name_of_torch, 1, tmp_path / "step-1", name)
    assert name.rpartition(".")[2] in warning and "DCP's own code" in warning


def with_new_arguments(rank, run):
    """A later release's functions, which take one more argument and note it."""
    received = []

    def megatron_save(
        sharded_state_dict, checkpoint_dir, sharded_strategy=None, async_sharded_save=False, note=None
    ):
        received.append(note)

    def dcp_save(state_dict, *, checkpoint_id=None, storage_writer=None, note=None):
        received.append(note)

    dist_checkpointing.serialization.save, dcp.state_dict_saver.save = megatron_save, dcp_save
    install()
    warnings = collect_warnings()
    dist_checkpointing.serialization.save(whole(model(1)), str(run / "megatron"), note="for Megatron")
    dcp.state_dict_saver.save({"a": torch.ones(3)}, checkpoint_id=run / "dcp", note="for torch")
    dcp.state_dict_saver.save({"a": torch.ones(3)}, checkpoint_id=run / "plain")
    return received, warnings


def test_a_save_with_an_unknown_argument_is_passed_on_to_the_framework(tmp_path):
    ((received, warnings),) = on_ranks(with_new_arguments, 1, tmp_path)
    assert received == ["for Megatron", "for torch"]
    assert ["argument note" in warning for warning in warnings] == [True, True]
    faults.assert_our_writer_ran(tmp_path / "plain")


def with_a_new_argument_and_our_strategy(rank, run):
    """The trainers' adapters come to the same checkpointer as `save_and_time` does."""
    received, save, warnings = [], compat.stock_save, collect_warnings()

    def later_save(state, directory, strategy, note=None):
        received.append(note)
        return save(state, directory, compat.StockSaveStrategy("torch_dist", 1))

    compat.stock_save, checkpointer = later_save, FastSaveStrategy()._checkpointer
    with without_gpu():
        for step in (1, 2):
            checkpointer.save(whole(model(step)), str(run / f"step-{step}"), note=step)
        assert_same_bits(compat.stock_load(whole(model(0)), str(run / "step-2")), model(2))
    return received, warnings


def test_our_checkpointer_leaves_a_save_with_an_unknown_argument_to_megatron(tmp_path):
    ((received, (warning,)),) = on_ranks(with_a_new_argument_and_our_strategy, 1, tmp_path)
    assert received == [1, 2] and "argument note" in warning
