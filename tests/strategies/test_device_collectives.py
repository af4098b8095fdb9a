"""Waiting for a collective as on NCCL, where a wait with a timeout aborts training's own communicator."""

import os
import time
from unittest import mock

import pytest
import torch.distributed as dist

from megatron_plugin import save_and_time
from megatron_plugin.distributed import ranks
from megatron_plugin.errors import SaveError
from tests.support.ranks import on_ranks
from tests.support.sharded import model, small_blocks, split


class NcclWork:
    def __init__(self, work):
        self.is_completed, self._wait = work.is_completed, work.wait

    def wait(self, *timeout):
        assert not timeout and self.is_completed(), "this would abort, or hide a hang in the next CUDA call"
        return self._wait()


def as_on_nccl():
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda *args, **kwargs: NcclWork(all_reduce(*args, **kwargs))
    ranks._is_on_device, ranks._GRACE_S, ranks._ROLL_CALL_S = lambda tensor: True, 0, 0.3


def one_never_comes(rank, path):
    as_on_nccl()
    strategy = small_blocks(timeout=3)
    save_and_time(split(model(1)), path, step=1, strategy=strategy)
    if rank != 1:
        time.sleep(rank)  # late, and not to be blamed
        with pytest.raises(SaveError, match=r"no answer from rank 1 \("):
            save_and_time(split(model(2)), path, step=2, strategy=strategy)


def test_a_missing_rank_is_named_and_a_late_one_is_not_and_nothing_is_aborted(tmp_path):
    on_ranks(one_never_comes, 3, tmp_path / "d")


def one_is_slow(rank):
    as_on_nccl()
    ranks._PATIENCE_S = 0.6
    with mock.patch("megatron_plugin.util.notices.logger") as logger:
        ranks.Ranks().on_each(lambda: time.sleep(2 * rank), doing="hashing")
    return str(logger.warning.call_args_list)


def test_a_step_without_a_timeout_names_the_rank_that_it_waits_for_and_goes_on():
    assert "hashing is still waiting: no answer from rank 1" in on_ranks(one_is_slow, 2)[0]


def one_dies_and_one_is_late(rank, on_device):
    if on_device:
        as_on_nccl()
    ranks._ROLL_CALL_S, ranks._LATEST_ARRIVAL_S = 0.3, 100
    together = ranks.Ranks()
    dist.barrier()
    if rank == 1:
        time.sleep(1)  # until the others have left the barrier
        os._exit(1)
    time.sleep(1.5 * rank)
    with pytest.raises(SaveError) as caught:
        together.agree(None, doing="writing", timeout=5)
    return str(caught.value)


@pytest.mark.parametrize("on_device", [False, True], ids=["gloo", "as on NCCL"])
def test_when_a_death_breaks_a_collective_at_once_a_late_rank_is_not_blamed(on_device):
    first, _, late = on_ranks(one_dies_and_one_is_late, 3, on_device, dying=[1])
    assert "no answer from rank 1 (" in first and "no answer from rank 1 (" in late
