"""Budgets follow the ranks that share a host name, whatever the launcher's variables say."""

import os
import socket
from unittest import mock

import torch
import torch.distributed as dist

from megatron_plugin import FastCkptConfig
from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.engine import budget
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.saving.checkpointer import Checkpointer
from megatron_plugin.saving.reserving import reserve_for
from megatron_plugin.stores.base import Storage
from tests.support.ranks import on_ranks

MIB = 1 << 20


def under_ray(rank):
    """Three ranks on one host and one on another, started from a Slurm step with one task per node."""
    os.environ.pop("LOCAL_WORLD_SIZE", None)
    os.environ["SLURM_NTASKS_PER_NODE"] = "1"
    mock.patch.object(socket, "gethostname", lambda: "b" if rank == 3 else "a").start()
    mock.patch.object(budget, "free_memory", lambda: 192 * MIB).start()
    mock.patch.object(budget, "cpu_share", lambda: (64, budget.local_ranks())).start()


def reserve(rank):
    under_ray(rank)
    checkpointer = Checkpointer(FastCkptConfig(block_size="1MiB", log_file=os.devnull))
    reserve_for(checkpointer, [torch.nn.Linear(1, 1)], 1 << 30, asynchronous=True)
    resources = checkpointer.resources
    assert len(resources.pool) * MIB <= resources.staging_limit
    return resources.staging_limit // MIB


def test_ranks_share_their_nodes_memory_before_any_is_reserved():
    assert on_ranks(reserve, 4) == [32, 32, 32, 96]


def count_late(rank):
    from megatron_plugin.engine.node_ranks import count_ranks_on_node

    under_ray(rank)
    automatic = IoResources(FastCkptConfig(block_size="1MiB"))
    chosen = IoResources(FastCkptConfig(block_size="1MiB", staging_limit="96MiB"))
    pair, seen = dist.new_subgroups(2)[0], []
    for group in (pair, None, pair):
        automatic.slots(1000, pinned=False)
        automatic.workers(Storage.LOCAL)
        count_ranks_on_node(Ranks(group), doing="saving")
        assert automatic.workers(Storage.LOCAL).threads == budget.threads(automatic.config, Storage.LOCAL)
        assert len(automatic.pool) <= len(automatic.slots(1000, pinned=False))
        seen.append(len(automatic.pool))
    assert chosen.staging_limit == 96 * MIB
    return seen


def test_earlier_budgets_shrink_and_a_subgroup_never_lowers_the_count():
    assert on_ranks(count_late, 4) == [[48, 32, 32], [48, 32, 32], [96, 32, 32], [96, 96, 96]]
